"""Seeded property tests of the codecs."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvdtape import Compression
from hvdtape._ops.codecs import half
from tests.support.properties import quick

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
