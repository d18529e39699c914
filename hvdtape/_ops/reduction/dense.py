"""Reduces dense tensors, in buckets."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.payloads import BucketLayout, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.weights import Weight
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._ops.codecs import Compression
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.packing import pack, unpack
from hvdtape._ops.reduction.pipeline import Transfer, run_in_waves
from hvdtape._ops.reduction.plan import Bucket, Item, plan_buckets


class _Family(NamedTuple):
    codec: Codec
    layout: BucketLayout
    op: ReduceOp


def reduce_dense(
    wire: Wire,
    tensors: Sequence[tf.Tensor],
    ops: Sequence[ReduceOp],
    codecs: Sequence[Codec],
    *,
    divisor: int,
    bucket_bytes: int,
    weight: Weight | None,
) -> list[tf.Tensor]:
    """Reduces each tensor by its op. Only sums are weighted, compressed and divided."""
    dtypes = (tensor.dtype for tensor in tensors)
    families = list(map(functools.cache(functools.partial(_family, wire)), codecs, dtypes, ops))

    def start(number: int, family: _Family, values: tf.Tensor, *sizes: int) -> Pending[tf.Tensor]:
        terms = Terms(Sum, weight, divisor, number, sizes) if family.op is Sum else Terms(family.op)
        return wire.reduce(family.codec, values, terms)

    def alone(number: int, family: _Family, tensor: tf.Tensor) -> tf.Tensor:
        values = tensor if family.layout.whole else tf.reshape(tensor, [-1])
        total = start(number, family, tf.cast(values, family.layout.dtype)).done()
        return tf.cast(tf.reshape(total, tf.shape(tensor)), tensor.dtype)

    def transfer(number: int, bucket: Bucket[_Family]) -> Transfer[tf.Tensor]:
        family, layout = bucket.family, bucket.family.layout
        sizes = [piece.size for piece in bucket.pieces]
        return Transfer(
            lambda: start(
                number, family, pack(bucket, tensors, layout.dtype, layout.whole), *sizes
            ),
            [tensors[piece.tensor] for piece in bucket.pieces],
            bucket.size_bytes,
        )

    # A plan of buckets needs static shapes.
    if not all(tensor.shape.is_fully_defined() for tensor in tensors):
        return list(map(alone, range(len(tensors)), families, tensors))
    items = [
        Item(t.shape.num_elements(), f.layout.dtype.size, f, f.layout.alignment, f.layout.whole)
        for t, f in zip(tensors, families, strict=True)
    ]
    max_bytes = min((f.layout.max_bytes for f in families), default=bucket_bytes)
    wave_bytes = math.inf
    if wire.pacing.closes_buckets:
        wave_bytes = wire.pacing.wave_bytes(sum(i.size * i.item_bytes for i in items), bucket_bytes)
    buckets = plan_buckets(items, bucket_bytes, max_bytes, wave_bytes)
    totals = run_in_waves(wire, list(map(transfer, range(len(buckets)), buckets)), bucket_bytes)
    return unpack(buckets, list(map(wire.confirm, totals)), tensors)


def _family(wire: Wire, codec: Codec, dtype: tf.DType, op: ReduceOp) -> _Family:
    codec, layout = fitting(codec if op is Sum else Compression.none, dtype)
    return _Family(codec, layout if wire.packs(codec) else layout._replace(whole=True), op)


def fitting(codec: Codec, dtype: tf.DType) -> tuple[Codec, BucketLayout]:
    """Returns the codec and its layout, or no compression if the codec does not take this dtype."""
    layout = codec.layout(dtype)
    return (codec, layout) if layout else (Compression.none, Compression.none.layout(dtype))
