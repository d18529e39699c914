"""Lets a user's class with Horovod's pair of methods serve as a codec."""

from typing import Protocol, runtime_checkable

import tensorflow as tf

from hvdtape._comm.payloads import BucketLayout, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Sum
from hvdtape._ops.codecs.codec import Codec, Move, divided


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

    def layout(self, dtype: tf.DType) -> BucketLayout:
        return BucketLayout(dtype, whole=True)

    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        packed, context = self._compressor.compress(wire.weigh(values, terms.weight))
        return wire.allreduce(packed, Sum, narrow=True).then(
            lambda total: divided(self._compressor.decompress(total, context), terms.divisor)
        )

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        packed, context = self._compressor.compress(rows)
        return self._compressor.decompress(send(packed).done(), context)
