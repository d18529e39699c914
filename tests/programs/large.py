"""Reduces more than 2 GiB, in one tensor and in all."""

import tensorflow as tf

import hvdtape as hvd

hvd.init()
COUNT = 2**29 + 1001
for sizes, compression in (([COUNT], "none"), ([COUNT], "fp16"), ([COUNT // 9 + 1] * 9, "none")):
    variables = [tf.Variable(tf.zeros([size])) for size in sizes]
    with hvd.DistributedGradientTape(compression=compression) as tape:
        losses = [(2 * hvd.rank() + 1) * tf.reduce_sum(v) for v in variables]
    for gradient in tape.gradient(losses, variables):
        assert float(tf.reduce_min(gradient)) == float(tf.reduce_max(gradient)) == hvd.size()
    del variables, tape, losses, gradient
print("all right")
