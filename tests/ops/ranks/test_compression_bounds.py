import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import hvdtape as hvd
from tests.support.models import assert_close
from tests.support.world import (
    FP16_BY_ALLREDUCE,
    FP16_BY_ALLTOALL,
    INT8_IN_TENSORFLOW,
    LAST,
    RANK,
    SIZE,
    several_ranks,
)

pytestmark = pytest.mark.many_ranks
FP16 = ["fp16", FP16_BY_ALLTOALL, FP16_BY_ALLREDUCE]
INT8 = ["int8", INT8_IN_TENSORFLOW]
BOUNDS = {**dict.fromkeys(FP16, 1e-3), "bf16": 8e-3, **dict.fromkeys(INT8, 4e-2)}


def same_bits_everywhere(tensors):
    return len(set(hvd.allgather_object(b"".join(t.numpy().tobytes() for t in tensors)))) == 1


def assert_bounded(results, inputs, bound):
    for result, *parts in zip(results, *map(inputs, range(SIZE)), strict=True):
        parts = np.array(parts, np.float64).reshape(SIZE, -1)
        error = np.linalg.norm(np.ravel(result) - parts.mean(axis=0))
        assert error <= bound * np.linalg.norm(parts, axis=1).mean()
    assert same_bits_everywhere(results)


@pytest.mark.contract
@pytest.mark.parametrize("compression", BOUNDS, ids=str)
def test_the_error_is_bounded_whatever_shares_the_bucket(compression):
    def inputs(rank):
        random = np.random.default_rng(rank)
        return [
            (random.normal(size=size) * 10.0**exponent).astype("float32")
            for exponent in range(-30, 31, 10)
            for size in (1, 7, 3000)
        ]

    results = hvd.grouped_allreduce(inputs(RANK), compression=compression)
    assert_bounded(results, inputs, BOUNDS[compression])


@pytest.mark.parametrize("compression", FP16, ids=str)
def test_ranks_whose_gradients_agree_neither_overflow_nor_leave_the_bound(compression):
    """The partial sums are as large as they can be, and so are their roundings."""

    def inputs(rank):
        common = np.random.default_rng(0).uniform(1, 2, 1000)
        return [(common * (1 - rank / 1000) * size).astype("float32") for size in (1e-30, 1, 1e30)]

    step = tf.function(lambda own: hvd.grouped_allreduce(own, compression=compression))
    assert_bounded(step(inputs(RANK)), inputs, 1e-3)


@several_ranks
def test_the_worst_case_of_a_sum_in_float16():
    """Each tensor is one number next to a rounding boundary, so no errors average out."""

    def inputs(rank):
        places = np.add(np.random.default_rng(rank).integers(0, 4, (100, 1)), [0.499, 0.501, 0.999])
        return 1 + places.reshape(-1, 1).astype("float32") * 2**-10

    results = hvd.grouped_allreduce(list(inputs(RANK)), compression=FP16_BY_ALLREDUCE)
    worst = np.abs(np.array(results) / np.mean([inputs(r) for r in range(SIZE)], axis=0) - 1).max()
    # Two ranks just meet the promise of 1e-3. The lower limit shows that the case is a hard one.
    least, most = (0.97e-3, 1e-3) if SIZE == 2 else (0.97 * 2**-11, (SIZE + 3) / 2 * 2**-11)
    assert least < worst <= most


@several_ranks
def test_a_sum_in_float16_has_room_for_every_ranks_largest_value():
    almost_two = np.float32([np.nextafter(np.float32(2), 0)])
    assert_close(hvd.allreduce(almost_two, compression=FP16_BY_ALLREDUCE), almost_two, 1e-3)


# Seeded, and with no shrinking, so that every rank draws the same examples.
@settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=6),
    st.sampled_from([1, 2000, 1 << 22]),
    st.sampled_from(["none", *BOUNDS]),
)
def test_any_gradients_in_any_buckets_give_the_mean(shapes, bucket_bytes, compression):
    def inputs(rank):
        random = np.random.default_rng(rank)
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]
    with hvd.DistributedGradientTape(compression=compression, bucket_bytes=bucket_bytes) as tape:
        outputs = [variable * own for variable, own in zip(variables, inputs(RANK), strict=True)]
    assert_bounded(tape.gradient(outputs, variables), inputs, BOUNDS.get(compression, 1e-6))


@pytest.mark.contract
@pytest.mark.parametrize("compression", ["none", *BOUNDS], ids=str)
def test_inf_and_nan_reach_every_rank_and_no_other_tensor(compression):
    specials = [np.inf, -np.inf, np.nan, 1.0]
    values = [tf.constant([special if LAST else 1.0, 1.0]) for special in specials]
    results = hvd.grouped_allreduce(values, compression=compression)
    np.testing.assert_allclose([result[0] for result in results], specials, rtol=3e-2)
    assert same_bits_everywhere(results[:2])


@pytest.mark.parametrize("compression", INT8, ids=str)
def test_int8_is_unbiased(compression):
    values = tf.constant([1.0, *[0.0031] * 255])  # Less than half a step: rounding would lose it.
    step = tf.function(lambda: hvd.allreduce(values, compression=compression))
    mean = np.mean([step() for _ in range(200)], axis=0)
    # The noise depends on the calls before, and gives this mean a spread of 2.5%.
    assert mean[1:].mean() == pytest.approx(0.0031, rel=0.13)
    assert np.abs(mean[1:] - 0.0031).max() < 0.002


@pytest.mark.slow
@several_ranks
@pytest.mark.graph_ops
@pytest.mark.parametrize("compression", INT8, ids=str)
@pytest.mark.parametrize("any_mode", ["eager", "graph", "xla"], indirect=True)
def test_the_noise_of_int8_is_new_in_every_call(compression, any_mode):
    values = np.random.default_rng(0).standard_normal(4096, np.float32)
    step = any_mode(lambda own: hvd.allreduce(own, compression=compression))
    errors = np.array([step(tf.constant(values)) for _ in range(100)]) - values
    assert np.linalg.norm(errors.mean(axis=0)) < np.linalg.norm(errors, axis=1).mean() / 8
