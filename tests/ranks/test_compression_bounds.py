import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.ranks.world import LAST, RANK, SIZE


def same_bits_everywhere(tensors):
    return len(set(hvd.allgather_object(b"".join(t.numpy().tobytes() for t in tensors)))) == 1


@pytest.mark.parametrize(("compression", "bound"), [("fp16", 1e-3), ("bf16", 8e-3), ("int8", 4e-2)])
def test_the_error_is_bounded_whatever_shares_the_bucket(compression, bound):
    def inputs(rank):
        random = np.random.default_rng(rank)
        return [
            (random.normal(size=size) * 10.0**exponent).astype("float32")
            for exponent in range(-30, 31, 10)
            for size in (1, 7, 3000)
        ]

    results = hvd.grouped_allreduce(inputs(RANK), compression=compression)
    for result, *parts in zip(results, *map(inputs, range(SIZE)), strict=True):
        parts = np.array(parts, np.float64)
        error = np.linalg.norm(result.numpy() - parts.mean(axis=0))
        assert error <= bound * np.linalg.norm(parts, axis=1).mean()
    assert same_bits_everywhere(results)


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
def test_inf_and_nan_reach_every_rank_and_no_other_tensor(compression):
    specials = [np.inf, -np.inf, np.nan, 1.0]
    values = [tf.constant([special if LAST else 1.0, 1.0]) for special in specials]
    results = hvd.grouped_allreduce(values, compression=compression)
    np.testing.assert_allclose([result[0] for result in results], specials, rtol=3e-2)


def test_int8_is_unbiased():
    values = tf.constant([1.0, *[0.0031] * 255])  # Less than half a step: rounding would lose it.
    step = tf.function(lambda: hvd.allreduce(values, compression="int8"))
    mean = np.mean([step() for _ in range(200)], axis=0)
    assert mean[1:].mean() == pytest.approx(0.0031, rel=0.03)
    assert np.abs(mean[1:] - 0.0031).max() < 0.002
