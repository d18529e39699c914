"""Takes a few steps under TensorFlow's profiler, which writes to the folder given."""

import sys

import tensorflow as tf

import hvdtape as hvd

hvd.init()
w = tf.Variable([0.0] * 4)


@tf.function
def step():
    with hvd.DistributedGradientTape() as tape:
        loss = w * hvd.rank()
    return tape.gradient(loss, w)


with tf.profiler.experimental.Profile(f"{sys.argv[1]}/rank{hvd.rank()}"):
    for _ in range(20):
        step()
