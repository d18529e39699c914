"""A world of one, in which every collective returns its input."""

import contextlib

import tensorflow as tf

from hvdtape._comm.backends.backend import Backend
from hvdtape._comm.transport import Transport
from hvdtape._compat.ops import ReduceOp
from hvdtape._native.ledger import Ledger


class AloneBackend(Backend):
    def __init__(self) -> None:
        super().__init__(_Echo(), Ledger())

    def direct_transport(self) -> Transport:
        return _Compilable(self.engine)


class _Compilable(Transport):
    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def flush(self) -> None:
        pass


class _Echo:
    rank, size = 0, 1
    sums_float16, prefers_allreduce = True, False
    max_bytes: int | None = None

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        return tensor if divisor == 1 else tensor / divisor

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        return tensor

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        return tensor

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        return tensor
