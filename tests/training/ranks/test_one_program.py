"""A compiled step is one program, whatever it holds, and gives one process's result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.programs import Launch
from tests.support.models import assert_close, assert_same_weights, compiled, dense, regression
from tests.support.profiles import events_of, programs_of
from tests.support.world import (
    BACKEND,
    LAST,
    MEAN,
    ON_NCCL,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    as_one_program,
    communicator,
    mismatch,
    on_mpi,
    process_set,
    sgd,
    slow,
    three_ranks,
    weight,
)

pytestmark = [pytest.mark.contract, as_one_program]
xla = hvd.function(jit_compile=True, autograph=False)
in_control_flow = pytest.mark.skipif(
    not getattr(BACKEND, "agrees_in_program", False), reason="Horovod carries the headers"
)


def normalized(norm):
    layers = [layer for seed in range(3) for layer in (dense(4, seed, activation="tanh"), norm())]
    return compiled(keras.Sequential([keras.Input((4,)), *layers, dense(1, 3)]))


def training_step(model, **options):
    optimizer = hvd.DistributedOptimizer(model.optimizer, bucket_bytes=64, **options)
    optimizer.build(model.trainable_variables)

    @xla
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step


@pytest.mark.parametrize(("compression", "tolerance"), [slow("none", 1e-5), ("fp16", 1e-3)])
def test_buckets_that_take_turns_with_batch_norm_give_one_process(compression, tolerance):
    model, reference = map(
        normalized, (hvd.SyncBatchNormalization, keras.layers.BatchNormalization)
    )
    step, data = training_step(model, compression=compression), regression(4 * SIZE)
    for _ in range(2):  # The second compares the ranks' weights.
        step(*hvd.shard(data))
    ledger = communicator().ledger
    begun = ledger.read().calls_begun
    assert programs_of(lambda: step(*hvd.shard(data))) == 1
    assert ledger.read().calls_begun == begun + 1
    for _ in range(3):
        reference.train_on_batch(*data)
    assert_same_weights(model, reference, tolerance)


@pytest.mark.parametrize("compression", ["fp16", slow("int8")])
def test_a_rank_that_has_joined_takes_the_same_turns(compression):
    step = training_step(normalized(hvd.SyncBatchNormalization), compression=compression)
    for _ in range(1 if LAST else 2):
        step(*hvd.shard(regression(4 * SIZE)))
    assert int(hvd.join()) == SIZE - 2
    assert_close(hvd.allreduce(OWN), MEAN)


def test_a_window_follows_its_counter_whoever_changes_that():
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=3))
    optimizer.build([w])
    step, seen = xla(lambda: optimizer.apply([tf.constant(OWN)], [w])), []
    for number in range(9):
        if number == 4:
            optimizer.variables[0].assign_add(1)
        if number == 6:
            optimizer.apply([tf.constant(OWN)], [w])
        step()
        seen.append(-3 * float(w) / MEAN)
    assert_close(seen, [0, 0, 3, 3, 5, 5, 8, 8, 8])


def test_two_optimizers_and_an_inner_function_are_one_program():
    first, second = (weight(np.zeros(1 << 21, "float32")) for _ in range(2))
    optimizers = [hvd.DistributedOptimizer(sgd()) for _ in range(2)]
    twice = tf.function(lambda x: hvd.allreduce(x * OWN))

    @xla
    def step(x):
        optimizers[0].apply([tf.fill(first.shape, twice(twice(x)))], [first])
        optimizers[1].apply([first * OWN], [second])

    assert programs_of(lambda: step(tf.constant(1.0))) == 1
    assert_close([first[-1], second[-1]], [-(MEAN**2), MEAN**3])


@pytest.mark.parametrize("sharded", [False, slow(True)])
def test_accumulation_loss_scaling_and_a_weight_are_one_program(sharded):
    def make():
        inner = keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2)
        return [weight(np.ones(300, "float32")), weight()], keras.optimizers.LossScaleOptimizer(
            inner
        )

    (variables, optimizer), (expected, stock) = make(), make()
    hvd.DistributedOptimizer(optimizer, shard_optimizer_state=sharded).build(variables)

    @xla
    def step(slope, rows):  # The second variable never has a gradient.
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(variables[0] ** 2) * slope)
        optimizer.apply(tape.gradient(loss, variables), variables, weight=rows)

    slopes, rows = 2.0 * np.arange(SIZE) + 1, np.arange(SIZE) + 1.0
    own = tf.constant(OWN), tf.constant(RANK + 1.0)
    assert programs_of(lambda: [step(*own) for _ in range(4)]) == 4
    for _ in range(4):
        slope = stock.scale_loss(2 * np.average(slopes, weights=rows))
        stock.apply([expected[0] * tf.cast(slope, "float32")], expected[:1])
    assert_close([v.numpy() for v in variables], [v.numpy() for v in expected], 1e-5)


def test_a_branch_that_rests_on_the_step_and_a_loop_that_accumulates():
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), backward_passes_per_step=SIZE)
    optimizer.build([w])

    def train(total):
        optimizer.apply([tf.constant(OWN)], [w])
        return [total + hvd.allreduce(OWN)]

    @xla
    def step(x):
        mean = hvd.allreduce(x)
        total = hvd.cond(mean > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x)
        return tf.while_loop(lambda total: total < 3 * TOTAL, train, [total])[0]

    assert_close([step(tf.constant(OWN)), w.numpy()], [3 * TOTAL, -2 * TOTAL])
    if BACKEND.agrees_in_program:
        assert programs_of(lambda: step(tf.constant(OWN))) == 1


@in_control_flow
def test_ranks_whose_loops_differ_change_nothing_and_can_go_on():
    table = tf.Variable(tf.ones([300, 2]))
    table.scatter_add(tf.IndexedSlices(tf.zeros([1, 2]), [0]))  # From now on, a read copies it.

    def add(turn):
        table.assign_add(hvd.allreduce(tf.fill([300, 2], OWN)))
        return [turn + 1]

    @xla
    def step(turns):
        tf.while_loop(lambda turn: turn < turns, add, [0.0])
        return hvd.allreduce(turns)

    with mismatch(r"rank 0 has float32\[\], rank \d has float32\[300, 2\]"):
        step(tf.constant(2.0 + LAST))
    assert (table.numpy() == 1).all()
    step(tf.constant(2.0))
    assert_close(table.numpy(), np.full((300, 2), 1 + 2 * MEAN))


@in_control_flow
@pytest.mark.parametrize("compression", ["none", slow("fp16")])
def test_a_rank_that_has_joined_follows_a_loop(compression):
    def add(turn, total):
        return turn + 1, total + hvd.allreduce(OWN, compression=compression)

    if not LAST:
        step = xla(lambda turns: tf.while_loop(lambda turn, _: turn < turns, add, [0.0, 0.0])[1])
        assert_close(step(tf.constant(3.0)), 3 * (MEAN - 1), 1e-3)
    hvd.join()


def test_the_check_for_drift_counts_the_updates_in_a_loop():
    w, optimizer = weight(name="drifting"), hvd.DistributedOptimizer(sgd())
    optimizer.build([w])

    def train(turn):
        optimizer.apply([tf.constant(OWN)], [w])
        return [turn + 1]

    step = xla(lambda turns: tf.while_loop(lambda turn: turn < turns, train, [0.0]))
    step(tf.constant(1.0)), step(tf.constant(1.0))
    w.assign_add(float(RANK))
    step(tf.constant(99.0))
    with mismatch("After 101 updates these variables differ between ranks: .*drifting"):
        step(tf.constant(1.0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "bool"])
def test_a_broadcast_in_a_program_keeps_every_bit(dtype):
    def of(rank):
        return tf.cast((np.arange(5) + rank) % 3 * 1.3, dtype)

    step, found = xla(lambda x: tf.identity(hvd.broadcast(x, SIZE - 1))), []
    assert programs_of(lambda: found.append(step(of(RANK)))) == 1
    np.testing.assert_array_equal(found[0], of(SIZE - 1))


@pytest.mark.skipif(ON_NCCL, reason="a GPU's host does not wait for the step")
def test_a_bad_weight_gives_no_gradient_and_raises_at_the_end_of_its_step():
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd())
    step = xla(lambda rows: optimizer.apply([tf.constant(OWN)], [w], weight=rows))
    with pytest.raises(tf.errors.InvalidArgumentError, match="`weight` that is negative"):
        step(tf.constant(-1.0 if LAST else 1.0))
    step(tf.constant(1.0))
    assert_close(w.numpy(), -MEAN)


@on_mpi
def test_buckets_leave_while_the_backward_pass_goes_on():
    layers = [dense(64, seed, activation="tanh", use_bias=False) for seed in range(6)]
    step = training_step(compiled(keras.Sequential([keras.Input((64,)), *layers])))
    batch = [tf.ones([64, 64])] * 2
    step(*batch)
    events = [name for name in events_of(lambda: step(*batch)) if not name.startswith("end:")]
    kinds = "".join("c" if "custom-call" in name else "f" * ("fusion" in name) for name in events)
    # A layer's activation is undone between two waves. Two calls come before the first wave.
    assert all(kinds.split("c")[3:7])


def test_a_mismatch_in_a_programs_last_call_changes_nothing_that_comes_before():
    w = weight()

    @xla
    def step():
        w.assign_add(hvd.allreduce(OWN))
        return hvd.allreduce(tf.ones([2 + LAST]))

    with mismatch(r"rank 0 has float32\[2\], rank \d has float32\[3\]"):
        step()
    assert float(w) == 0


def test_ranks_may_differ_in_compiling_one_call_and_are_told_if_they_do_in_more():
    def step(count):
        values = [tf.fill([300], OWN * number) for number in (1, 2)]
        return [hvd.grouped_allreduce(values, compression="fp16")[1][0] for _ in range(count)]

    run = step if LAST else xla(step)
    assert_close(run(1), [2 * MEAN], 1e-3)
    with mismatch("rank 0 makes 2 in one program, rank . makes 1.*compile it on all or none"):
        run(2)


@three_ranks
@pytest.mark.process_sets
def test_a_program_with_calls_in_a_set_and_in_the_whole_job():
    with process_set([0, 1]) as pair:

        @xla
        def step(x):
            x = hvd.allreduce(x, op=hvd.Sum, process_set=pair) if RANK < 2 else x
            x = hvd.allreduce(x, op=hvd.Sum)
            return hvd.broadcast(x * OWN, 1, process_set=pair) if RANK < 2 else 3 * x

        assert_close(step(tf.constant(OWN)), 3 * (TOTAL + 4))


def test_a_launch_from_python_gives_what_the_graph_would(monkeypatch):
    launches, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda *given: launches.append(1) or run(*given))

    class Scaled:
        @xla
        def step(self, parts, factor, _=None):
            return {
                "sum": hvd.allreduce(parts["b"] - parts["a"][0], hvd.Sum) * factor,
                "none": None,
            }

    scaled = Scaled()
    for number in range(4):
        for factor, length in ((1, 2), (2.0, 2), (2.0, 3)):
            b, a = tf.fill([length], OWN * number), np.ones(length, "float32")
            found = scaled.step({"b": b, "a": [a]}, factor)
            assert found["none"] is None
            assert_close(found["sum"], np.full(length, (TOTAL * number - SIZE) * factor))
    assert bool(launches) == BACKEND.launches_from_python


def test_a_mismatch_in_a_launch_from_python_changes_nothing():
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(weight_decay=0.5))
    step = xla(lambda: optimizer.apply([tf.constant(OWN)], [w]))
    for _ in range(4):
        step()
    before = w.numpy()
    with mismatch("rank 0 has gradients, rank . has barrier"):
        hvd.barrier() if LAST else step()
    assert (w.numpy(), communicator().ledger.read().waiting_in) == (before, None)


def test_an_input_signature_still_converts_and_refuses():
    signature = [tf.TensorSpec([2], tf.float32)]
    step = hvd.function(lambda x: hvd.allreduce(x), jit_compile=True, input_signature=signature)
    for _ in range(3):
        assert step(np.full(2, OWN, "float64")).dtype == tf.float32
        assert_close(step([OWN, OWN]), [MEAN, MEAN])
        with pytest.raises((TypeError, ValueError)):
            step(tf.ones([3]))
