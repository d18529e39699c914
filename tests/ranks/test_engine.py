"""The engine protocol, with none of the layers above it."""

import numpy as np
import pytest
import tensorflow as tf

from hvdtape._base.ops import Max, Min, Product, Sum
from tests.models import assert_close
from tests.ranks.world import OWN, RANK, SIZE, TOTAL, communicator, several_ranks

pytestmark = [pytest.mark.contract, several_ranks]
MOVED = ["uint8", "int64", "float16", "float32", "float64"]


@pytest.fixture
def engine():
    return communicator().headers.engine


def any_bits(rank, rows, dtype):
    """NaNs with payloads and subnormal numbers are among them."""
    data = np.random.default_rng(rank).bytes(rows * 64 * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(rows, 64)


def assert_same_bits(found, expected):
    assert (found.shape, found.numpy().tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
def test_allreduce(engine, dtype):
    own = tf.cast([OWN, -OWN], dtype)
    top = 2 * SIZE - 1
    for op, expected in ((Sum, [TOTAL, -TOTAL]), (Min, [1, -top]), (Max, [top, -1])):
        result = engine.allreduce(own, f"test_{op.value}", op, 1)
        assert result.dtype == dtype
        assert_close(result, expected, 0)
    product = np.prod(2 * np.arange(SIZE) + 1)
    assert_close(engine.allreduce(own[:1], "test_product", Product, 1), [product], 0)
    if own.dtype.is_floating:
        assert_close(engine.allreduce(own, "test_divided", Sum, 3), [TOTAL / 3, -TOTAL / 3])


@pytest.mark.parametrize("dtype", MOVED)
def test_the_others_leave_every_bit_as_it_is(engine, dtype):
    gathered = engine.allgather(tf.constant(any_bits(RANK, RANK, dtype)), "test_allgather")
    assert_same_bits(gathered, np.concatenate([any_bits(r, r, dtype) for r in range(SIZE)]))
    own = tf.constant(any_bits(RANK, SIZE, dtype))
    parts = np.stack([any_bits(rank, SIZE, dtype)[RANK] for rank in range(SIZE)])
    assert_same_bits(engine.alltoall(own, "test_alltoall"), parts)
    assert_same_bits(engine.broadcast(own, "test_broadcast", 1), any_bits(1, SIZE, dtype))
