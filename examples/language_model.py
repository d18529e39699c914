"""A character model on padded lines: horovodrun -np 2 python examples/language_model.py

It trains twice, in `fit` and in a custom loop. The lines differ in length, so the ranks' batches
hold different numbers of tokens. Both ways still give the loss that one process gets.
"""

import argparse
import pydoc_data.topics

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lines", type=int, default=1024)
parser.add_argument("--batch", type=int, default=32, help="lines per step, over all ranks")
arguments = parser.parse_args()

hvd.init()
# The text is Python's language reference, which comes with Python. Byte 0 pads the lines.
lines = "\n".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore").splitlines()
lines = [list(line.strip()) for line in lines if len(line.strip()) > 1][: arguments.lines]
tokens = keras.utils.pad_sequences(lines, 49, padding="post", truncating="post")
targets = tokens[:, 1:]
inputs = np.where(targets > 0, tokens[:, :-1], 0)
data = tf.data.Dataset.from_tensor_slices(hvd.shard((inputs, targets)))
data = data.batch(arguments.batch // hvd.size())
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    text = keras.Input((None,), dtype="int32")
    hidden = keras.layers.Embedding(128, 32, mask_zero=True)(text)
    attended = keras.layers.MultiHeadAttention(2, 16)(hidden, hidden, use_causal_mask=True)
    hidden = keras.layers.LayerNormalization()(keras.layers.Add()([hidden, attended]))
    return keras.Model(text, keras.layers.Dense(128)(hidden))


def report(when: str, model: keras.Model) -> None:
    mean = keras.metrics.Mean()
    for x, y in data:
        losses = keras.ops.sparse_categorical_crossentropy(y, model(x), from_logits=True)
        mean.update_state(losses, sample_weight=y > 0)
    loss = hvd.metric_result(mean)  # Over the tokens of all ranks.
    if hvd.rank() == 0:
        print(f"loss per token {when}: {loss:.4f}", flush=True)


# `fit` counts each rank's unmasked tokens by itself.
model = make_model()
report("at the start", model)
model.compile(keras.optimizers.SGD(0.3), cross_entropy)
hvd.distribute(model).fit(data, verbose=0, shuffle=False)
report("after fit", model)

# In a custom loop, `weight` says how many this rank's mean is over.
model, optimizer = hvd.distribute(make_model()), keras.optimizers.SGD(0.3)


def gradients_of(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    with hvd.DistributedGradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
    return tape.gradient(loss, model.trainable_variables, weight=tf.math.count_nonzero(y))


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> None:
    optimizer.apply(gradients_of(x, y), model.trainable_variables)


hvd.verify(gradients_of, data)  # It raises unless they are one process's.
for x, y in hvd.lockstep(data):
    train_step(x, y)
report("after the loop", model)
