"""Reduces dense tensors: on one host in place, and otherwise in buckets, as a pipeline."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._base.ops import ReduceOp, Sum
from hvdtape._codecs import Compression
from hvdtape._codecs.codec import Codec, Layout, Payload, Transfer
from hvdtape._communicator.weights import Weight
from hvdtape._communicator.wire import Wire
from hvdtape._native.ops import Reduction
from hvdtape._reduction.between_hosts import is_worthwhile, reduce_between_hosts
from hvdtape._reduction.pacing import WAVES_AHEAD, defer, deferrable_ops
from hvdtape._reduction.packing import cast, pack, unpack
from hvdtape._reduction.plan import Bucket, Item, plan_buckets, plan_waves

_LEAST_WAVE_BYTES = 16 << 20
_MOST_WAVES = 32


class _Family(NamedTuple):
    codec: Codec
    layout: Layout
    op: ReduceOp

    def reduction(self, wire: Wire, divisor: int, number: int) -> Reduction | None:
        """For the native library, if it can do the codec's work."""
        if not (self.codec.encoding and wire.locality.in_host_memory):
            return None
        salt = number * wire.size + int(wire.engine.rank)
        divisor = divisor if self.op is Sum else 1
        return Reduction(self.codec.encoding, self.layout.dtype, self.op, divisor, salt)

    def factor(self, weight: Weight | None) -> tf.Tensor | None:
        return weight.factor if weight and self.op is Sum else None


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
    families = list(map(_family, codecs, (tensor.dtype for tensor in tensors), ops))
    if wire.locality.is_one_host and all(family.codec.encoding for family in families):
        return _reduce_in_place(wire, tensors, families, divisor, weight)

    def alone(index: int, tensor: tf.Tensor, family: _Family) -> tf.Tensor:
        vector = tf.cast(tf.reshape(tensor, [-1]), family.layout.dtype)
        payload = Payload(vector, tf.shape(tensor), index, family.op, weight, divisor)
        total = _finish(family.codec.reduce(wire, payload))
        return tf.cast(tf.reshape(total, payload.shape), tensor.dtype)

    def transfer(index: int, bucket: Bucket[_Family]) -> Transfer:
        family, shape = bucket.family, tensors[bucket.pieces[0].tensor].shape
        vector = pack(bucket, tensors, family.layout.dtype)
        native = family.reduction(wire, divisor, index)
        if native and is_worthwhile(wire, native, vector):
            return reduce_between_hosts(wire, native, vector, family.factor(weight))
        return family.codec.reduce(wire, Payload(vector, shape, index, family.op, weight, divisor))

    if not all(tensor.shape.is_fully_defined() for tensor in tensors):  # No plan can hold these.
        return list(map(alone, range(len(tensors)), tensors, families))
    items = [
        Item(t.shape.num_elements(), f.layout.dtype.size, f, f.layout.alignment, f.layout.whole)
        for t, f in zip(tensors, families, strict=True)
    ]
    max_bytes = min((f.layout.max_bytes for f in families), default=bucket_bytes)
    buckets = plan_buckets(items, bucket_bytes, max_bytes)
    waves = plan_waves([bucket.size_bytes for bucket in buckets], bucket_bytes)
    with wire.sending_early():
        transfers: dict[int, Transfer] = {}
        vectors: dict[int, tf.Tensor] = {}

        def advance(wave: list[int]) -> None:
            for index in wave:
                if index not in transfers:
                    transfers[index] = transfer(index, buckets[index])
                try:
                    next(transfers[index])
                except StopIteration as end:
                    vectors[index] = end.value
            if len(waves) > 1:
                wire.cut()

        # A second message is one wave behind, so the device never waits for the first's answer.
        for wave, previous in zip([*waves, []], [[], *waves], strict=True):
            advance(wave)
            advance(previous)
        totals = [vectors[i] if i in vectors else _finish(t) for i, t in transfers.items()]
    return unpack(buckets, [wire.confirm(total) for total in totals], tensors)


def _reduce_in_place(
    wire: Wire,
    tensors: Sequence[tf.Tensor],
    families: Sequence[_Family],
    divisor: int,
    weight: Weight | None,
) -> list[tf.Tensor]:
    """In waves, last tensors first, so that a step can apply and free those before it has all."""
    sizes = [(t.shape.num_elements() or 0) * t.dtype.size for t in reversed(tensors)]
    totals, numbers = list(tensors), itertools.count()
    backwards = plan_waves(sizes, _LEAST_WAVE_BYTES, _MOST_WAVES)
    waves = [sorted(len(tensors) - 1 - back for back in wave) for wave in backwards]
    producers = deferrable_ops(tensors) if len(waves) > WAVES_AHEAD else []
    for index, places in enumerate(waves):
        if index >= WAVES_AHEAD:
            earlier = totals[waves[index - WAVES_AHEAD][0]]
            defer([producers[place] for place in places], until=earlier)
        ready = [tensors[place] for place in places]
        for family in dict.fromkeys(families[place] for place in places):
            reduction = family.reduction(wire, divisor, next(numbers))
            assert reduction
            chosen = [place for place in places if families[place] == family]
            own = [cast(tensors[place], reduction.dtype) for place in chosen]
            reduced = wire.reduce_in_place(own, reduction, family.factor(weight), ready)
            for place, total in zip(chosen, reduced, strict=True):
                totals[place] = cast(total, tensors[place].dtype)
    return totals


def _family(codec: Codec, dtype: tf.DType, op: ReduceOp) -> _Family:
    layout = codec.layout(dtype) if op is Sum else None
    if layout is None:
        return _Family(Compression.none, Compression.none.layout(dtype), op)
    return _Family(codec, layout, op)


def _finish(transfer: Transfer) -> tf.Tensor:
    try:
        while True:
            next(transfer)
    except StopIteration as end:
        return end.value
