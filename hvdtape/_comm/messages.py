"""One collective of an engine, as a value that can be sent to another rank."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from hvdtape._comm import chunks
from hvdtape._comm.engines.protocol import Engine, ScattersSums
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json

Collective = Literal[
    "allreduce", "reducescatter", "allgather", "alltoall", "broadcast", "allgatherv", "alltoallv"
]


class Message(NamedTuple):
    collective: Collective
    key: str
    op: ReduceOp = Sum
    divisor: int = 1
    root: int = 0
    on_host: bool = False
    splits: Sequence[int] = ()
    """The rows for each member in an alltoall, or from each in an allgather, if they are known."""

    def send(self, engine: Engine, tensor: tf.Tensor, *counts: tf.Tensor) -> tf.Tensor:
        """Runs the collective. Those that end in "v" also take the row counts that `chunks`
        needs."""
        match self.collective:
            case "allreduce":
                return engine.allreduce(tensor, self.key, self.op, self.divisor)
            case "reducescatter" if isinstance(engine, ScattersSums):
                return engine.reducescatter(tensor, self.key)
            case "reducescatter":
                return tf.add_n(tf.split(engine.alltoall(tensor, self.key), engine.size))
            case "allgather":
                return engine.allgather(tensor, self.key)
            case "alltoall":
                with tf.device(HOST):
                    splits = tf.constant(self.splits, tf.int64) if self.splits else None
                return engine.alltoall(tensor, self.key, splits)
            case "broadcast":
                return engine.broadcast(tensor, self.key, self.root)
            case "allgatherv":
                return chunks.allgather(engine, tensor, self.key, *counts)
            case "alltoallv":
                return chunks.alltoall(engine, tensor, self.key, *counts)


class EarlyMessage(NamedTuple):
    """A message that is sent before the ranks have agreed on its call."""

    message: Message
    dtype: str
    shape: list[int]
    device: str

    @classmethod
    def from_json(cls, fields: Json) -> "EarlyMessage":
        (collective, key, op, *options), *rest = fields
        return cls(Message(collective, key, ReduceOp(op), *options), *rest)

    def answer(self, engine: Engine) -> None:
        """Completes another rank's message with zeros, since Horovod cannot cancel one."""
        with tf.device(self.device):
            self.message.send(engine, tf.zeros(self.shape, self.dtype))
