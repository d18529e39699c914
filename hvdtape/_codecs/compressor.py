"""Lets a user's class with Horovod's pair of methods serve as a codec."""

from typing import Protocol, runtime_checkable

import tensorflow as tf

from hvdtape._base.ops import Sum
from hvdtape._codecs.codec import Codec, Layout, Move, Payload, Transfer
from hvdtape._communicator.wire import Wire


@runtime_checkable
class Compressor(Protocol):
    def compress(self, tensor: tf.Tensor, /) -> tuple[tf.Tensor, object]: ...

    def decompress(self, tensor: tf.Tensor, context: object, /) -> tf.Tensor: ...


class CompressorCodec(Codec):
    def __init__(self, compressor: Compressor) -> None:
        super().__init__(getattr(compressor, "__name__", type(compressor).__name__))
        self._compressor = compressor

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompressorCodec) and other._compressor is self._compressor

    def __hash__(self) -> int:
        return id(self._compressor)

    def layout(self, dtype: tf.DType) -> Layout:
        return Layout(dtype, whole=True)

    def reduce(self, wire: Wire, payload: Payload) -> Transfer:
        tensor = wire.weigh(tf.reshape(payload.vector, payload.shape), payload.weight)
        packed, context = self._compressor.compress(tensor)
        packed = wire.allreduce(packed, Sum, narrow=True)
        yield
        total = tf.reshape(self._compressor.decompress(packed, context), [-1])
        return total if payload.divisor == 1 else total / payload.divisor

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        packed, context = self._compressor.compress(rows)
        return self._compressor.decompress(send(packed), context)
