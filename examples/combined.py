"""A custom loop with mixed precision, accumulation, fp16 on the wire and XLA.

Run: horovodrun -np 2 python examples/combined.py. docs/custom-loops.md builds it step by step.
"""

import keras
import numpy as np
import task
import tensorflow as tf

import hvdtape as hvd

hvd.init()
keras.utils.set_random_seed(0)
train, (test_images, test_labels) = task.load()
dataset = hvd.shard(tf.data.Dataset.from_tensor_slices(train))
dataset = dataset.shuffle(2000).batch(16, drop_remainder=True)

keras.mixed_precision.set_global_policy("mixed_float16")
model = task.classifier(features=64)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

adam = keras.optimizers.Adam(2e-3, global_clipnorm=1.0, gradient_accumulation_steps=2)
optimizer = hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(adam), compression="fp16")
hvd.distribute(model)


@hvd.function(jit_compile=True)
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x, training=True))
        scaled = optimizer.scale_loss(loss)
    optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
    return loss


for epoch in range(20):
    loss = hvd.allreduce(tf.reduce_mean([train_step(x, y) for x, y in hvd.lockstep(dataset)]))
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {loss:.4f}", flush=True)

hvd.assert_in_sync(model.variables)
if hvd.rank() == 0:
    print(f"test accuracy: {np.mean(np.argmax(model(test_images), axis=1) == test_labels):.2%}")
