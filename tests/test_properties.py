"""Seeded property tests of the codecs, op names and notes, and of plans for buckets and shards."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvdtape import Compression
from hvdtape._comm.calls import Call
from hvdtape._comm.notes import Notes, of_arrays
from hvdtape._data.deal import END, Run, hand
from hvdtape._fit.metrics.values import merge
from hvdtape._ops.codecs import half
from hvdtape._ops.reduction.packing import pack, unpack
from hvdtape._ops.reduction.plan import Item, plan_buckets, plan_waves
from hvdtape._training.sharded.plan import VariableSpec, plan_rounds
from tests.models import assert_close

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)
rows = arrays(np.float32, (3, 16), elements=st.floats(-1, 1, width=32))
exponents = arrays(np.int64, (3, 1), elements=st.integers(-30, 37))
CODECS = [(Compression.fp16, 2**-11), (Compression.bf16, 2**-8), (Compression.int8, 1 / 124)]


def round_trip(codec, values, seed=0):
    return codec.decode(codec.encode(tf.constant(values), tf.constant(seed, tf.uint32))).numpy()


@pytest.mark.parametrize(("codec", "bound"), CODECS, ids=repr)
@quick
@given(rows, exponents, st.integers(0, 2**32 - 1))
def test_the_error_is_small_next_to_each_rows_own_peak(codec, bound, values, exponents, seed):
    values = (values * 10.0**exponents).astype("float32")
    error = np.abs(round_trip(codec, values, seed).astype("float64") - values)
    # Near float32's smallest numbers, processors flush to zero.
    assert (error <= bound * np.abs(values).max(axis=1, keepdims=True) + 3e-38).all()


@pytest.mark.parametrize("codec", [codec for codec, _ in CODECS], ids=repr)
@quick
@given(rows, st.integers(0, 15), st.sampled_from([np.inf, -np.inf, np.nan]))
def test_inf_and_nan_pass_and_leave_other_rows_alone(codec, values, column, special):
    clean = round_trip(codec, values)
    values = values.copy()
    values[1, column] = special
    spoiled = round_trip(codec, values)
    np.testing.assert_array_equal(spoiled[1, column], special)
    np.testing.assert_array_equal(spoiled[::2], clean[::2])


@pytest.mark.parametrize("ranks", [8, 16, 24, 64, 1024])
@pytest.mark.parametrize("agree", [True, False])
def test_a_ring_that_sums_in_float16_keeps_the_stated_bound(ranks, agree):
    random = np.random.default_rng(0).uniform(1, 2, (1 if agree else ranks, 1024))
    values = np.broadcast_to(random.astype("float32"), (ranks, 1024))
    peaks = half._peaks(tf.constant(values.max(axis=0)))
    terms = half._shrink(ranks, tf.tile(peaks, [ranks, 1]), tf.constant(values.ravel())).numpy()
    total = functools.reduce(np.add, terms.reshape(ranks, -1, 256))
    error = np.ravel(half._expand(ranks, ranks, peaks, total)) - values.mean(0, dtype="float64")
    bound = half.error_of_float16_sum(ranks)
    assert np.linalg.norm(error) <= bound * np.linalg.norm(values, axis=1).mean()


def notes_of(texts):
    lengths = np.array(list(map(len, texts)))
    return Notes(np.frombuffer(b"".join(texts), np.uint8), np.cumsum(lengths) - lengths, lengths)


@quick
@given(st.lists(st.sampled_from([b"", b"\0", b"a", b"a\0", b"\0a", b"ab"]), min_size=1))
def test_distinct_notes_are_found_under_their_first_member(texts):
    assert list(notes_of(texts)) == texts
    assert notes_of(texts).distinct() == {texts.index(text): text for text in texts}


replica_counts = st.lists(st.integers(0, 3), min_size=1, max_size=2)


@quick
@given(st.lists(st.tuples(st.integers(1, 2), replica_counts), min_size=1, max_size=9))
def test_logs_are_combined_as_a_loop_over_the_ranks_would(ranks):
    def combined(value_of, method):
        texts = [
            of_arrays([np.array([step, *ns]), *(value_of(r, i, n) for i, n in enumerate(ns))])
            for r, (step, ns) in enumerate(ranks)
        ]
        return merge(notes_of(texts).stacks(), slice(1, None), method, by_process=True).numpy()

    last = max(step for step, _ in ranks)
    latest = {rank: counts for rank, (step, counts) in enumerate(ranks) if step == last}
    active = [(r, i, n) for r, counts in latest.items() for i, n in enumerate(counts) if n]
    assume(active)
    rows = [10 * rank + replica for rank, replica, count in active for _ in range(count)]
    assert combined(lambda r, i, n: np.full(n, 10 * r + i), "concat").tolist() == rows
    pairs = np.array([[10.0 * rank + replica, 1] for rank, replica, _ in active])
    shares = np.array([sum(latest[rank]) for rank, _, _ in active])
    weighted = pairs[0] if len(active) == 1 else shares @ pairs / sum(map(sum, latest.values()))
    methods = {"first": pairs[0], "sum": pairs.sum(0), "mean": pairs.mean(0), "auto": weighted}
    for method, expected in methods.items():
        assert_close(combined(lambda r, i, n: np.array([10.0 * r + i, 1]), method), expected)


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


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (np.nan, np.nan),
        ([1.0, np.nan], [1.0, 1.0]),
        (np.array([5.0, np.inf]), np.array([1.0, np.inf])),
        ({"loss": 1.0}, {"mae": 1.0}),
        ({"loss": 1.0}, [1.0]),
        ([[1.0], [2.0, 3.0]], [[1.0, 2.0], [3.0]]),
    ],
)
def test_assert_close_can_fail(found, expected):
    with pytest.raises(AssertionError):
        assert_close(found, expected)


@quick
@given(st.text())
def test_any_name_of_a_call_can_name_an_op(name):
    with tf.Graph().as_default(), tf.name_scope(f"hvdtape_{Call(name).slug}"):
        assert tf.constant(0).op.name.count("/") == 1


@quick
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=40),
    st.integers(1, 70),
    st.floats(0.3, 3),
)
def test_dealing_gives_each_record_to_one_rank_however_wrong_the_guesses(counts, size, error):
    runs = [Run(file, 0, END) for file in range(len(counts))]
    guesses = [max(round(count * error), 1) for count in counts]
    dealt = [
        (file, index)
        for rank in range(size)
        for file, start, stop in hand(runs, guesses, rank, size)
        for index in range(start, min(stop, counts[file]))
    ]
    assert dealt == [(file, index) for file, count in enumerate(counts) for index in range(count)]


@settings(quick, max_examples=25)
@given(
    st.sampled_from([2, 3, 8, 100, 1024]), st.floats(4, 9), st.floats(0, 0.1), st.integers(0, 99)
)
def test_a_rank_gets_and_reads_little_more_than_its_share(size, files_each, spread, seed):
    scales = np.random.default_rng(seed).uniform(-spread, spread, int(np.ceil(size * files_each)))
    counts = (1000 * (1 + scales)).astype(int).tolist()
    runs, share = [Run(file, 0, END) for file in range(len(counts))], sum(counts) / size
    for rank in {0, size - 1, *range(seed % 7, size, 1 + size // 40)}:
        own = hand(runs, counts, rank, size, head_start=1000)
        read = sum(min(stop, counts[file]) for file, _, stop in own)
        assert read - own[0].start <= 1.1 * share
        assert read + 1000 * (rank == 0) <= (1.26 if rank == size - 1 else 1.25) * share + 1


@quick
@given(
    st.lists(st.integers(1, 9) | st.integers(10**3, 10**7), min_size=1, max_size=60),
    st.sampled_from([0, 10**9]),
    st.sampled_from([2, 3, 4, 8, 64]),
    st.booleans(),
)
def test_each_value_has_one_owner_and_no_rank_much_more_than_its_share(sizes, table, ranks, mixed):
    sizes = [*sizes, table, 10**5]
    weights = [VariableSpec(size, "float32", 2 * size, size % 2) for size in sizes]
    weights += [VariableSpec(1000, "float32", 1000, None)] * 3 * mixed
    parts = [part for found in plan_rounds(weights, ranks) for part in found.parts]
    reached, loads = [0] * len(weights), np.zeros(ranks)
    for piece, part in sorted((piece, found) for found in parts for piece in found.pieces):
        assert piece.start == reached[piece.whole]
        assert len({weights[other.whole].family for other in part.pieces}) == 1
        reached[piece.whole] += piece.size
        loads[part.owner] += piece.size * weights[piece.whole].state / weights[piece.whole].size
    assert reached == [weight.size for weight in weights]
    assert loads.max() <= 1.1 * loads.mean()


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 20_000))
@settings(derandomize=True, deadline=None)
def test_a_bucket_that_closes_with_its_wave_spans_less_than_one(sizes, wave_bytes):
    items = [Item(size, 4, "float32") for size in sizes]
    buckets = plan_buckets(items, 16_000, wave_bytes=wave_bytes)
    assert sorted(p.tensor for bucket in buckets for p in bucket.pieces) == [*range(len(sizes))]
    for first, *_, last in (bucket.pieces for bucket in buckets if len(bucket.pieces) > 1):
        assert 4 * sum(sizes[last.tensor : first.tensor]) < wave_bytes
