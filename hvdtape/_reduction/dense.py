"""Reduces dense tensors in buckets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtape._compression import Codec, is_compressor
from hvdtape._ops import ReduceOp, Sum
from hvdtape._reduction import compressed
from hvdtape._reduction.packing import pack, unpack
from hvdtape._reduction.plan import Item, plan_buckets
from hvdtape._runtime.wire import Wire, reducible


class _Family(NamedTuple):
    dtype: tf.DType
    op: ReduceOp
    compressed: bool


def reduce_dense(
    wire: Wire,
    tensors: Sequence[tf.Tensor],
    ops: Sequence[ReduceOp],
    *,
    compression: Any,
    divisor: int,
    bucket_bytes: int,
    weight: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """Reduces each tensor by its op. Only sums are weighted, compressed and divided."""
    if is_compressor(compression) or not all(t.shape.is_fully_defined() for t in tensors):
        return [
            _reduce_alone(wire, tensor, op, compression, divisor, weight)
            for tensor, op in reversed(list(zip(tensors, ops, strict=True)))
        ][::-1]
    items = tuple(_item(t, op, compression) for t, op in zip(tensors, ops, strict=True))
    buckets = plan_buckets(items, bucket_bytes)
    seed: Any = compressed.rounding_seed(wire) if isinstance(compression, Codec) else None
    vectors: list[tf.Tensor] = []
    encoded: dict[int, int] = {}

    def second_half() -> None:
        index = next(reversed(encoded))
        vectors[index] = compressed.gather(wire, compression, vectors[index], seed + index, divisor)

    for index, bucket in enumerate(buckets):
        family = bucket.family
        assert isinstance(family, _Family)
        vector = pack(bucket, tensors, family.dtype)
        if family.op is not Sum:
            vectors.append(wire.allreduce(vector, family.op))
        elif not family.compressed:
            vectors.append(wire.allreduce(weigh(vector, weight), Sum, divisor))
        else:
            vectors.append(
                compressed.scatter(wire, compression, weigh(vector, weight), seed + index)
            )
            # One bucket behind, so that its sum is computed while this one travels.
            if encoded:
                second_half()
            encoded[index] = vector.shape[0]
    if encoded:
        second_half()
    for index, size in encoded.items():
        vectors[index] = compressed.decode(compression, vectors[index], size)
    return unpack(buckets, vectors, tensors)


def weigh(tensor: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor:
    """A weight of zero gives zero, also for the NaN that an empty batch can produce."""
    if weight is None:
        return tensor
    if tensor.dtype.is_integer:
        return tensor * tf.cast(weight > 0, tensor.dtype)
    return tf.math.multiply_no_nan(tensor, tf.cast(weight, tensor.dtype))


def _item(tensor: tf.Tensor, op: ReduceOp, compression: Any) -> Item:
    size = tensor.shape.num_elements()
    if isinstance(compression, Codec) and op is Sum and tensor.dtype.is_floating:
        return Item(size, 4, _Family(tf.float32, op, True), compressed.BLOCK)
    dtype = reducible(tensor.dtype)
    return Item(size, dtype.size, _Family(dtype, op, False))


def _reduce_alone(
    wire: Wire, tensor: tf.Tensor, op: ReduceOp, compression: Any, divisor: int, weight: Any
) -> tf.Tensor:
    """For what no plan can hold: a user's compressor, or a shape known only at run time."""
    if op is Sum and is_compressor(compression):
        packed, context = compression.compress(weigh(tensor, weight))
        total = compression.decompress(wire.allreduce(packed, Sum, keep_half=True), context)
        return total if divisor == 1 else total / divisor
    vector = tf.reshape(tensor, [-1])  # As a rank that knows the shape would send it.
    if op is not Sum:
        total = wire.allreduce(vector, op)
    elif isinstance(compression, Codec) and tensor.dtype.is_floating:
        total = compressed.allreduce_any_size(wire, compression, weigh(vector, weight), divisor)
    else:
        total = wire.allreduce(weigh(vector, weight), Sum, divisor)
    return tf.reshape(total, tf.shape(tensor))
