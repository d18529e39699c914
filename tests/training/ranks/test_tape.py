import gc
import itertools

import numpy as np
import psutil
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close
from tests.support.world import (
    MEAN,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    gradient,
    mismatch,
    several_ranks,
    weight,
)


@pytest.mark.parametrize(("op", "expected"), [(None, MEAN), ("average", MEAN), (hvd.Sum, TOTAL)])
def test_a_lone_variable_gives_a_lone_tensor(mode, op, expected):
    w = weight()
    result = mode(lambda: gradient(hvd.DistributedGradientTape(op=op), w, OWN))()
    assert isinstance(result, tf.Tensor)
    assert_close(result, expected)


def test_structure_names_and_tensors(mode):
    v, u, x = weight(name="kernel"), tf.Variable(0.0, name="kernel"), tf.constant(1.0)

    @mode
    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = OWN * (v + 10 * u + x)
        tape = hvd.DistributedGradientTape(tape)
        return tape.gradient(loss, {"a": v, "b": [u, x]}, output_gradients=tf.constant(2.0))

    result, expected = step(), {"a": 2 * MEAN, "b": [20 * MEAN, 2 * OWN]}
    tf.nest.assert_same_structure(result, expected)
    assert_close(result, expected)


def test_an_unused_variable_and_no_variable(mode):
    w, unused = weight(), weight([1.0, 1.0])

    @mode
    def step():
        with hvd.DistributedGradientTape(persistent=True) as tape:
            loss = w * OWN
        zero = tape.gradient(loss, unused, unconnected_gradients="zero")
        return tape.gradient(loss, [w, unused]), zero, tape.gradient(loss, [])

    (used, none), zero, nothing = step()
    assert (none, nothing) == (None, [])
    assert_close([used, zero], [MEAN, np.zeros(2)])


def only_rank_0_uses(w, **options):
    other = weight()

    def step():
        with hvd.DistributedGradientTape() as tape:
            loss = other * 1 + (4 * w if RANK == 0 else 0)
        return tape.gradient(loss, [other, w], **options)[1]

    return step


def test_a_gradient_that_some_ranks_lack_counts_as_zero():
    assert_close(only_rank_0_uses(weight())(), 4 / SIZE)
    assert_close(tf.function(only_rank_0_uses(weight(), unconnected_gradients="zero"))(), 4 / SIZE)


@several_ranks
def test_a_graph_names_the_gradient_that_some_ranks_lack():
    with mismatch(r"lonely.*unconnected_gradients"):
        tf.function(only_rank_0_uses(weight(name="lonely")))()


@pytest.mark.slow
def test_two_calls_of_a_persistent_tape_never_mix(mode):
    a, b = weight([0.0] * 3), weight([0.0] * 3)

    @mode
    def step(i):
        with hvd.DistributedGradientTape(persistent=True) as tape:
            first, second = tf.reduce_sum(a * OWN * i), tf.reduce_sum(b * -OWN)
        return tape.gradient(first, a)[0], tape.gradient(second, b)[0]

    for i in range(100):
        assert_close(step(tf.constant(float(i))), (MEAN * i, -MEAN))


def test_nested_tapes(mode):
    w = weight(2.0)

    @mode
    def step():
        with hvd.DistributedGradientTape() as outer:
            with hvd.DistributedGradientTape() as inner:
                loss = OWN * w**2
            penalty = inner.gradient(loss, w) ** 2
        return outer.gradient(penalty, w)

    assert_close(step(), 8 * MEAN**2 * 2)


def test_local_sources_and_jacobians_stay_local(mode):
    shared, local = weight(), weight()

    @mode
    def step():
        with hvd.DistributedGradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch([shared, local])
            loss = OWN * (shared + local)
        tape.register_local_source(local)
        return [*tape.gradient(loss, [shared, local]), tape.jacobian(loss, shared)]

    assert_close(step(), [MEAN, OWN, OWN])


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8"])
def test_sparse_rows_stay_sparse(mode, compression):
    table = tf.Variable(tf.zeros([3, 1]))

    @mode
    def step():
        with hvd.DistributedGradientTape(compression=compression) as tape:
            loss = tf.gather(table, [0, 0, 1]) if RANK == 0 else 4 * tf.gather(table, [2])
        return tape.gradient(loss, table)

    result = step()
    assert isinstance(result, tf.IndexedSlices)
    expected = np.array([[2], [1], [4 * (SIZE - 1)]]) / SIZE
    assert_close(tf.convert_to_tensor(result), expected, 2e-2 if compression == "int8" else 1e-6)


def test_a_row_that_several_ranks_have_arrives_once():
    """Adam and Adagrad would square each rank's term by itself."""
    table = tf.Variable(tf.zeros([3, 1]))
    with hvd.DistributedGradientTape() as tape:
        loss = OWN * tf.gather(table, [1])
    result = tape.gradient(loss, table)
    assert_close([result.indices, result.values], [[1], [[MEAN]]])


@pytest.mark.contract
def test_sparse_on_one_rank_and_dense_or_missing_on_the_others():
    table = tf.Variable(tf.zeros([2]))
    for others, options in ((1, {}), (0, {}), (1, {"sparse_as_dense": True})):
        with hvd.DistributedGradientTape(**options) as tape:
            rest = table * 1 if others else tf.constant(0.0)
            loss = tf.gather(table, [0]) if RANK == 0 else rest
        result = tf.convert_to_tensor(tape.gradient(loss, table))
        assert_close(result, (np.array([1, 0]) + others * (SIZE - 1)) / SIZE)


def test_fp16_is_safe_at_any_magnitude(any_mode):
    values = [40000, 1e5, 1e-9]
    variables = [weight() for _ in values]

    @any_mode
    def step():
        with hvd.DistributedGradientTape(compression=hvd.Compression.fp16) as tape:
            loss = [v * value * OWN / MEAN for v, value in zip(variables, values, strict=True)]
        return tape.gradient(loss, variables)

    assert_close(step(), values, 1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_gradients_keep_their_dtype(mode, dtype):
    w = weight(dtype=dtype)
    step = mode(lambda c: gradient(hvd.DistributedGradientTape(compression=c), w, OWN))
    for compression in ("none", "fp16"):
        result = step(compression)
        assert result.dtype == dtype
        assert_close(result, MEAN)


class Half:
    @staticmethod
    def compress(tensor):
        return tf.cast(tensor, tf.float16), tensor.dtype

    @staticmethod
    def decompress(tensor, dtype):
        return tf.cast(tensor, dtype)


def test_a_horovod_style_compressor(mode):
    w = weight()
    assert_close(
        mode(lambda: gradient(hvd.DistributedGradientTape(compression=Half), w, OWN))(), MEAN
    )


@pytest.mark.contract
@several_ranks
def test_a_float16_sum_that_equals_the_bits_of_a_term():
    """Stock Gloo drops the addition whose result is 15360 if the first term is 1, or 0x3C00."""
    pairs = itertools.permutations(range(SIZE), 2)
    own = [(small == RANK) + 15360.0 * (large == RANK) for small, large in pairs] * SIZE
    assert_close(hvd.allreduce(own, op=hvd.Sum, compression=Half), [15360] * len(own))


@pytest.mark.parametrize(("compression", "width"), [("none", 4), ("fp16", 2), ("int8", 1)])
def test_stats_count_one_reduction_and_its_bytes(mode, compression, width):
    count = 6 * 256 * 16
    variables = [tf.Variable(tf.zeros([count])) for _ in range(3)]

    @mode
    def step():
        with hvd.DistributedGradientTape(compression=compression, bucket_bytes=1000) as tape:
            loss = [v * OWN for v in variables]
        return tape.gradient(loss, variables)

    before = hvd.stats()
    assert_close(step(), [np.full(count, MEAN)] * 3, 3e-2 if compression == "int8" else 1e-6)
    assert hvd.stats().reductions - before.reductions == (SIZE > 1)
    ring = 3 * count * width * 2 * (SIZE - 1) / SIZE
    assert hvd.stats().bytes_sent - before.bytes_sent == pytest.approx(ring, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [120, 1000])
def test_eager_steps_keep_memory_and_traces_flat(steps):
    w = tf.Variable(tf.zeros([50_000]))

    def after(count):
        for _ in range(count):
            gradient(hvd.DistributedGradientTape(compression="fp16"), w, OWN)
        gc.collect()
        graphs = sum(issubclass(type(item), tf.Graph) for item in gc.get_objects())
        return psutil.Process().memory_info().rss, graphs

    # The check for drift makes its one graph in step 110.
    (memory, graphs), (later_memory, later_graphs) = after(115), after(steps)
    assert later_graphs <= graphs
    assert later_memory - memory < 20e6  # Each gradient that was kept would take 0.2 MB.


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.contract
def test_a_large_tensor_of_an_odd_size(mode, dtype):
    values = np.random.default_rng(0).normal(size=700_001)
    w = tf.Variable(tf.zeros_like(values, dtype))
    result = mode(lambda: gradient(hvd.DistributedGradientTape(), w, values * OWN))()
    assert_close(result, values * MEAN, 1e-6 if dtype == "float32" else 1e-12)
