"""The native library's collectives, in shared memory or over MPI. They match by their order."""

import tensorflow as tf

from hvdtape._compat.ops import ReduceOp
from hvdtape._compat.placement import HOST
from hvdtape._native import ops
from hvdtape._native.group import NativeGroup


class NativeEngine:
    sums_float16 = prefers_allreduce = False
    max_bytes: int | None = None

    def __init__(self, group: NativeGroup, ledger: int) -> None:
        self.rank, self.size = group.rank, group.size
        self.group, self._ledger = group, ledger

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        with tf.device(HOST):
            return self.allreduce_op(tensor, op, divisor).run(0)[1]

    def allreduce_op(self, tensor: tf.Tensor, op: ReduceOp, divisor: int) -> ops.NativeOp:
        reduction = ops.KernelOptions("exact", tensor.dtype, op, divisor)
        settings = reduction.settings(self._ledger, self.group.number)
        return ops.NativeOp.overwriting("Allreduce", settings, tf.constant(1.0), tensors=[tensor])

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        with tf.device(HOST):
            values = self._exchange("Allgather", tensor)
            if tensor.shape[1:].num_elements():
                return tf.reshape(values, tf.constant([-1, *tensor.shape[1:]], tf.int64))
            # Rows of size zero cannot be counted from the values.
            shape = tf.shape(tensor, tf.int64)
            rows = tf.reduce_sum(self._exchange("Allgather", shape[:1]), keepdims=True)
            return tf.reshape(values, tf.concat([rows, shape[1:]], 0))

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        with tf.device(HOST):
            if splits is not None:
                return self._exchange("Alltoall", tensor, splits * tensor.dtype.size)
            equal = tf.fill([self.size], tf.size(tensor, tf.int64) // self.size)
            return tf.reshape(self.alltoall(tensor, key, equal), tf.shape(tensor, tf.int64))

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        with tf.device(HOST):
            own = tensor if self.rank == root else tf.zeros([0], tensor.dtype)
            return tf.reshape(self._exchange("Allgather", own), tf.shape(tensor, tf.int64))

    def _exchange(self, op: str, tensor: tf.Tensor, *lengths: tf.Tensor) -> tf.Tensor:
        vector = tf.TensorSpec([None], tensor.dtype)
        return ops.run(op, 0, [self._ledger, self.group.number], [tensor, *lengths], [vector])[1]
