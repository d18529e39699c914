import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close
from tests.support.world import LAST, MEAN, OWN, RANK, SIZE, TOTAL, weight


@pytest.mark.contract
def test_the_world_is_the_one_that_was_launched():
    assert int(os.environ["TEST_RANKS"]) == SIZE
    assert hvd.allgather_object(hvd.local_rank()) == list(range(SIZE))
    assert (hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (SIZE, 0, 1)
    assert hvd.is_homogeneous()
    engine = os.environ.get("TEST_ENGINE", "single")
    assert hvd.backend() == {"mpi4py": "mpi"}.get(engine, engine.split("-")[0])
    assert hvd.gloo_enabled() == (engine == "horovod-gloo")
    assert hvd.mpi_enabled() == hvd.mpi_threads_supported() == ("mpi" in engine)
    assert hvd.gloo_built()
    assert hvd.mpi_built()
    assert hvd.cuda_built() == bool(hvd.nccl_built())


@pytest.mark.contract
def test_each_op(any_mode):
    @any_mode
    def step(x):
        return [hvd.allreduce(x, op=op) for op in (hvd.Average, hvd.Sum, "min", hvd.Max)]

    assert_close(step(tf.constant(OWN)), [MEAN, TOTAL, 1, 2 * SIZE - 1])


def test_allreduce_keeps_dtypes_and_takes_empty_and_scalar_tensors(mode):
    dtypes = ["float16", "bfloat16", "float32", "float64", "int8", "int32", "int64"]
    values = [tf.cast(tf.fill(shape, OWN), d) for d in dtypes for shape in ([], [0, 3], [2, 3])]
    for value, mean in zip(values, mode(hvd.grouped_allreduce)(values), strict=True):
        assert mean.dtype == value.dtype
        assert_close(mean, np.full(value.shape, MEAN))


def test_a_sum_of_float16_does_not_overflow_on_the_way():
    assert_close(hvd.allreduce(tf.constant([40000.0], tf.float16))[0], 40000, 1e-3)


def test_scale_factors():
    result = hvd.allreduce(OWN, op="sum", prescale_factor=0.5, postscale_factor=6.0, name="x")
    assert_close(result, 3 * TOTAL)


@pytest.mark.contract
def test_shapes_known_only_at_run_time_or_only_to_some_ranks():
    spec = tf.TensorSpec([None, 2] if LAST else [3, 2])

    @tf.function(input_signature=[spec])
    def step(x):
        return hvd.allreduce(x), hvd.allreduce(x, compression="fp16")

    assert_close(step(tf.fill([3, 2], OWN)), [np.full((3, 2), MEAN)] * 2)


def test_allreduce_of_slices(mode):
    slices = tf.IndexedSlices(tf.fill([2, 1], OWN), tf.constant([0, 0]), tf.constant([2, 1]))
    result = mode(lambda: hvd.allreduce(slices))()
    assert isinstance(result, tf.IndexedSlices)
    assert_close(tf.convert_to_tensor(result), np.array([[2 * MEAN], [0]]))


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "int64"])
def test_allgather_of_uneven_rows_and_broadcast(mode, dtype):
    def rows(rank, count):
        return tf.cast(tf.fill([count, 2], rank), dtype)

    step = mode(lambda a, b: (hvd.allgather(a), hvd.broadcast(b, SIZE - 1)))
    gathered, sent = step(rows(RANK, RANK), rows(RANK, 2))
    assert_close(gathered, tf.concat([rows(r, r) for r in range(SIZE)], 0), 0)
    assert_close(sent, rows(SIZE - 1, 2), 0)


def test_gradients_are_those_of_the_sum_of_all_losses(any_mode):
    @any_mode
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [hvd.allreduce(x), hvd.allreduce(x, op="sum"), hvd.broadcast(x, 0)]
            results.append(hvd.allgather(x) * tf.range(1.0, SIZE + 1))
            losses = [tf.reduce_sum(result) * OWN for result in results]
        return [tape.gradient(loss, x)[0] for loss in losses]

    assert_close(step(tf.ones([1])), [MEAN, TOTAL, TOTAL * (RANK == 0), TOTAL * (RANK + 1)])


def test_a_result_that_only_one_rank_uses(any_mode):
    @any_mode
    def step(x):
        results = [hvd.allreduce(x), hvd.allreduce(x, compression="fp16"), hvd.broadcast(x, 0)]
        results += [hvd.allgather(x)[0], hvd.cond(x > 0, lambda: hvd.allreduce(x), lambda: x)]
        return results if RANK == 0 else [x + 1]

    assert_close(step(tf.constant(OWN)), [MEAN, MEAN, 1, 1, MEAN] if RANK == 0 else [OWN + 1])


def test_collectives_in_a_conditional_and_a_loop(any_mode):
    @any_mode
    def step(x, steps):
        def body(index, total):
            value = hvd.cond(index % 2 == 0, lambda: hvd.allreduce(x * 2), lambda: x * 0)
            return index + 1, total + value

        return tf.while_loop(lambda index, _: index < steps, body, [0, 0.0])[1]

    assert_close(step(tf.constant(OWN), tf.constant(5)), 6 * MEAN)


@pytest.mark.contract
def test_objects_and_barrier(mode):
    assert hvd.broadcast_object({"rank": RANK}, SIZE - 1) == {"rank": SIZE - 1}
    assert hvd.allgather_object("x" * RANK) == ["x" * rank for rank in range(SIZE)]
    before = hvd.stats().collectives
    mode(hvd.barrier)()
    assert hvd.stats().collectives - before == (SIZE > 1)


def test_broadcast_variables_leaves_seeds_alone(mode):
    seed = keras.random.SeedGenerator(RANK).state
    variables = [weight([OWN] * 3), tf.Variable(RANK), weight(OWN, dtype="bfloat16")]
    mode(lambda: hvd.broadcast_variables([*variables, seed], SIZE - 1))()
    top = 2 * SIZE - 1
    assert_close([v.numpy() for v in variables], [np.full(3, top), SIZE - 1, top])
    assert seed.numpy()[0] == RANK


def test_shard_and_lockstep():
    own = list(range(RANK, 2 * SIZE + 1, SIZE))
    assert list(hvd.shard(tf.data.Dataset.range(2 * SIZE + 1)).as_numpy_iterator()) == own
    assert hvd.shard(({"x": np.arange(2 * SIZE + 1)},))[0]["x"].tolist() == own
    assert list(hvd.lockstep(range(3 + RANK), drop_remainder=True)) == [0, 1, 2]


def test_hvd_function_on_a_method_with_a_signature_and_a_new_variable():
    class Counter:
        total = None

        @hvd.function(jit_compile=True, input_signature=[tf.TensorSpec([None])])
        def add(self, x):
            if self.total is None:
                self.total = tf.Variable(0.0)
            if tf.size(x) > 1:
                self.total.assign_add(hvd.allreduce(tf.reduce_sum(x)))
            return {"total": self.total.read_value(), "nothing": None}

    counter = Counter()
    results = [counter.add(tf.fill([size], OWN)) for size in (2, 1, 3)]
    assert results[0]["nothing"] is None
    assert_close([result["total"] for result in results], [2 * MEAN, 2 * MEAN, 5 * MEAN])


def test_gathering_and_broadcasting_shapes_that_a_trace_does_not_know(any_mode):
    @any_mode
    def step(x, width):
        x = x[:, :width]
        return hvd.allgather(x), hvd.broadcast(x, SIZE - 1)

    own = tf.fill([1, 3], OWN)
    expected = np.tile(2.0 * np.arange(SIZE)[:, None] + 1, 2)
    assert_close(step(own, tf.reduce_sum(tf.Variable([1, 1]))), (expected, expected[-1:]))


def test_gradients_through_collectives_in_a_conditional():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x > 0, lambda: hvd.allreduce(x * x, op=hvd.Sum), lambda: x)
        return tape.gradient(y, x)

    assert_close(slope(tf.constant(OWN)), 2 * OWN * SIZE)


def test_unrelated_collectives_keep_their_order_in_a_traced_backward_pass():
    traced = tf.function(lambda xs: [hvd.allreduce(x, op=hvd.Sum) for x in xs])
    xs = [tf.ones([size]) for size in (100_000, 1, 3000, 2)]
    for _ in range(20):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = traced(xs)
        assert_close(tape.gradient(ys, xs), [SIZE * x for x in xs])
