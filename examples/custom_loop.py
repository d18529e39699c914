"""A custom loop with fp16 on the wire: horovodrun -np 2 python examples/custom_loop.py"""

import argparse

import keras
import numpy as np
import task
import tensorflow as tf

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
task.add_arguments(parser)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch", type=int, default=64, help="samples per step, over all ranks")
parser.add_argument("--compression", default="fp16")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(arguments.seed)
(images, labels), (test_images, test_labels) = task.load(arguments.data, arguments.data_dir)
model = hvd.distribute(task.classifier(images.shape[1]))

steps = len(images) // arguments.batch
rate = keras.optimizers.schedules.CosineDecay(2e-3, steps * arguments.epochs)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(rate))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with hvd.DistributedGradientTape(compression=arguments.compression) as tape:
        loss = cross_entropy(y, model(x, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply(gradients, model.trainable_variables, skip_gradients_aggregation=True)
    return loss


random = np.random.default_rng(arguments.seed)  # Every rank draws the same order.
for epoch in range(arguments.epochs):
    order = random.permutation(len(images))[: steps * arguments.batch]
    parts = map(hvd.shard, np.split(order, steps))
    loss = hvd.allreduce(tf.reduce_mean([train_step(images[p], labels[p]) for p in parts]))
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}/{arguments.epochs}: loss {loss:.4f}", flush=True)

hvd.assert_in_sync(model.variables)
if hvd.rank() == 0:
    accuracy = np.mean(np.argmax(model(test_images), axis=1) == test_labels)
    print(f"test accuracy: {accuracy:.2%}")
    print(f"{hvd.size()} ranks agree on every weight; rank 0 sent {hvd.stats().bytes_sent:,} bytes")
