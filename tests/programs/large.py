"""Reduces more than 2 GiB, in one tensor and in all, and then gathers as much on two ranks."""

import tensorflow as tf

import hvdtape as hvd

hvd.init()
COUNT = 2**29 + 1001
for sizes, compression in (([COUNT], "none"), ([COUNT], "fp16"), ([COUNT // 9 + 1] * 9, "none")):
    tensors = [tf.fill([size], 2.0 * hvd.rank() + 1) for size in sizes]
    for mean in hvd.grouped_allreduce(tensors, compression=compression):
        assert float(tf.reduce_min(mean)) == float(tf.reduce_max(mean)) == hvd.size()
    del tensors, mean
own = tf.fill([COUNT // 2 + hvd.rank()], float(hvd.rank()))
for move in (hvd.allgather, lambda rows: hvd.alltoall(rows, [len(rows), 0])[0]):
    if len(found := move(own)):
        assert len(found) == COUNT // 2 * 2 + 1
        assert float(tf.reduce_max(found[: COUNT // 2])) == 0
        assert float(tf.reduce_min(found[COUNT // 2 :])) == 1
    del found
print("all right")
