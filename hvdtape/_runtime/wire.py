"""The messages of one call: gives each a key, takes any dtype, and counts the bytes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdtape._engines.protocol import Engine
from hvdtape._ops import ReduceOp
from hvdtape._runtime.uncompiled import outside_xla

_WORDS = {1: tf.uint8, 2: tf.float16, 4: tf.float32, 8: tf.float64, 16: tf.float64}
_REDUCIBLE = (tf.int32, tf.int64, tf.float32, tf.float64)


def reducible(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed."""
    if dtype in _REDUCIBLE:
        return dtype
    if dtype.is_floating or dtype.is_integer:
        return tf.float32 if dtype.is_floating else tf.int64
    raise TypeError(f"A tensor of {dtype.name} cannot be reduced. Cast it to a real number type.")


class Wire:
    def __init__(self, engine: Engine, prefix: str, gate: tf.Tensor | None = None) -> None:
        """`gate` is a zero that a graph computes once the ranks have agreed on the call."""
        self.size = engine.size
        self.engine = engine
        self.received: list[tf.Tensor] = []
        self._keys = (f"hvdtape_{prefix}_{index}" for index in itertools.count())
        self._gate = gate
        self._fixed_bytes = 0
        self._varying_bytes: list[tf.Tensor] = []

    @property
    def bytes_sent(self) -> Any:
        return sum(self._varying_bytes, self._fixed_bytes)

    def allreduce(
        self, tensor: tf.Tensor, op: ReduceOp, divisor: int = 1, *, keep_half: bool = False
    ) -> tf.Tensor:
        """Sums in a wide dtype, unless `keep_half` asks for float16 and the engine has it."""
        if tensor.dtype.is_integer and divisor != 1:
            return self.allreduce(tensor, op) // divisor
        half = keep_half and tensor.dtype == tf.float16 and self.engine.sums_float16
        summed = tensor if half else tf.cast(tensor, reducible(tensor.dtype))
        total = self._send(
            lambda value, key: self.engine.allreduce(value, key, op, divisor),
            summed,
            share=2 * (self.size - 1) / self.size,
            after=self.received[-1:] if self.engine.wants_turns else (),
        )
        return tf.cast(total, tensor.dtype)

    def allgather(self, tensor: tf.Tensor, rows: int | None = None) -> tf.Tensor:
        """`rows` is the length of the result, if that is known."""
        return self._move(self.engine.allgather, tensor, self.size - 1, [rows])

    def alltoall(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._move(self.engine.alltoall, tensor, (self.size - 1) / self.size, [])

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return self._move(lambda value, key: self.engine.broadcast(value, key, root), tensor, 1, [])

    def _move(
        self, send: Callable[..., tf.Tensor], tensor: tf.Tensor, share: float, rows: list[Any]
    ) -> tf.Tensor:
        if tensor.dtype == tf.bool:
            return tf.cast(self._move(send, tf.cast(tensor, tf.uint8), share, rows), tf.bool)
        if not tensor.dtype.is_numeric:
            raise TypeError(
                f"A tensor of {tensor.dtype.name} cannot be sent. Use hvd.broadcast_object or "
                "hvd.allgather_object."
            )
        with outside_xla():
            words = tf.bitcast(tensor, _WORDS[tensor.dtype.size])
            shape = tf.TensorShape(rows).concatenate(words.shape[len(rows) :])
            # Two under way keep the link busy while the codec works on a third.
            after = self.received[-2:-1] if self.engine.wants_turns else ()
            return tf.bitcast(self._send(send, words, share, shape, after), tensor.dtype)

    def _send(
        self,
        send: Callable[..., tf.Tensor],
        tensor: tf.Tensor,
        share: float,
        shape: tf.TensorShape | None = None,
        after: Sequence[tf.Tensor] = (),
    ) -> tf.Tensor:
        shape = tensor.shape if shape is None else shape
        with outside_xla():
            self._count(tensor, share * tensor.dtype.size)
            if self._gate is not None:
                # Costs no copy. It holds the message back until the gate opens, and keeps the
                # graph optimizer from folding or merging Horovod's ops, which look pure to it.
                with tf.control_dependencies(after):
                    tensor = tf.expand_dims(tensor, 0)[self._gate]
            result = tf.ensure_shape(send(tensor, next(self._keys)), shape)
        self.received.append(result)
        return result

    def _count(self, tensor: tf.Tensor, bytes_per_element: float) -> None:
        if tensor.shape.is_fully_defined():
            self._fixed_bytes += round(tensor.shape.num_elements() * bytes_per_element)
        else:
            elements = tf.cast(tf.size(tensor, tf.int64), tf.float64)
            self._varying_bytes.append(tf.cast(elements * bytes_per_element, tf.int64))
