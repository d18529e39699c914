"""Seeded property tests of the plans for buckets."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtape._ops.reduction.packing import pack, unpack
from hvdtape._ops.reduction.plan import Item, plan_buckets, plan_waves
from tests.support.properties import quick

items = st.lists(
    st.tuples(st.integers(0, 300), st.sampled_from([1, 16])).map(
        lambda i: Item(i[0], 4, i[1], i[1])
    ),
    max_size=12,
).map(tuple)


@quick
@given(items, st.integers(1, 2000), st.sampled_from([256, 1 << 20]))
def test_a_plan_keeps_its_limits_and_packing_loses_nothing(items, bucket_bytes, max_bytes):
    buckets = plan_buckets(items, bucket_bytes, max_bytes)
    tensors = [tf.range(float(item.size)) + 1000 * index for index, item in enumerate(items)]
    vectors = [pack(bucket, tensors, tf.float32) for bucket in buckets]
    for bucket, vector in zip(buckets, vectors, strict=True):
        assert len(vector) * 4 <= (max_bytes if len(bucket.pieces) == 1 else bucket_bytes)
        offset = 0
        for piece in bucket.pieces:
            assert items[piece.tensor].family == bucket.family
            assert offset % items[piece.tensor].alignment == 0
            offset += piece.size + piece.padding
    blanks = [tf.zeros_like(tensor) for tensor in tensors]
    for found, tensor in zip(unpack(buckets, vectors, blanks), tensors, strict=True):
        np.testing.assert_array_equal(found, tensor)


@quick
@given(st.lists(st.integers(1, 10**9), max_size=60), st.integers(1, 10**8))
def test_waves_are_few_and_keep_the_order_of_the_buckets(sizes, bucket_bytes):
    waves = plan_waves(sizes, bucket_bytes, most=8)
    assert [index for wave in waves for index in wave] == list(range(len(sizes)))
    assert len(waves) <= 8
    assert all(sum(sizes[index] for index in wave) >= bucket_bytes for wave in waves[:-1])


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 20_000))
@settings(derandomize=True, deadline=None)
def test_a_bucket_that_closes_with_its_wave_spans_less_than_one(sizes, wave_bytes):
    items = [Item(size, 4, "float32") for size in sizes]
    buckets = plan_buckets(items, 16_000, wave_bytes=wave_bytes)
    assert sorted(p.tensor for bucket in buckets for p in bucket.pieces) == [*range(len(sizes))]
    for first, *_, last in (bucket.pieces for bucket in buckets if len(bucket.pieces) > 1):
        assert 4 * sum(sizes[last.tensor : first.tensor]) < wave_bytes
