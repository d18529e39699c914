"""What is particular to NCCL: one program with one header, and work that nothing awaits."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.mpi import MpiEngine
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat.ops import Sum
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors
from tests.gpu import stand_in
from tests.support.models import assert_close, assert_same_weights, compiled, dense, regression
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    communicator,
    gradient,
    mismatch,
    on_nccl,
    process_set,
    programs_and_the_rest,
    sgd,
    slow,
    three_ranks,
    weight,
)

pytestmark = [pytest.mark.contract, on_nccl]
xla = hvd.function(jit_compile=True, autograph=False)
with_faults = pytest.mark.skipif("TEST_NCCL" not in os.environ, reason="needs the stand-in")


@pytest.fixture
def fail():
    yield stand_in.fail
    stand_in.fail("")


@pytest.fixture
def second():
    """A communicator that a test may ruin."""
    if not hvd.mpi_enabled():
        pytest.skip("The second communicator needs MPI.")
    made = ProcessCommunicator(MpiEngine(), timeout=120)
    yield made
    hvd.barrier()
    made.abandon()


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
    step(*hvd.shard(data))
    assert ledger.read().calls_begun == begun + 1
    for _ in range(3):
        reference.train_on_batch(*data)
    assert programs_and_the_rest(step, *hvd.shard(data)) == (1, [])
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

    step(tf.constant(1.0))
    assert programs_and_the_rest(step, tf.constant(1.0)) == (1, [])
    assert_close([first[-1], second[-1]], [-(MEAN**2), MEAN**3])


def test_a_branch_that_rests_on_the_step_and_a_loop_are_cut_and_right():
    @xla
    def step(x):
        mean = hvd.allreduce(x)
        total = hvd.cond(mean > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x)
        return tf.while_loop(lambda t: t < 3 * TOTAL, lambda t: [t + hvd.allreduce(x)], [total])[0]

    assert_close(step(tf.constant(OWN)), 3 * TOTAL)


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


def test_a_bad_weight_in_a_program_gives_no_gradient_and_raises_once_on_every_rank():
    w, backend = weight(), communicator().backend

    @xla
    def step(count):
        with hvd.DistributedGradientTape() as tape:
            loss = w * OWN
        return tape.gradient(loss, w, weight=count)

    assert float(step(tf.constant(-1.0 if LAST else 1.0))) == 0
    if RANK == 0:  # The others may not know yet.
        backend.settle()
    with mismatch("`weight` that is negative"):
        step(tf.constant(1.0))
    backend.settle()
    assert_close(step(tf.constant(1.0)), MEAN)


@with_faults
def test_a_result_is_read_only_once_it_has_come(fail, any_mode):
    w = weight(np.zeros(1000, "float32"))
    step = any_mode(lambda: gradient(hvd.DistributedGradientTape(compression="fp16"), w, OWN))
    fail("is slow")
    assert_close(step(), np.full(1000, MEAN), 1e-3)


@with_faults
def test_wrong_values_at_the_start_stop_every_rank(second, fail):
    fail("wrong sums" if LAST else "")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"rank {SIZE - 1} wrong.*float16.*HVDTAPE_NCCL=0"):
            second.connect()


@with_faults
def test_after_a_failure_no_program_starts_and_nothing_is_vouched_for(second, fail):
    w = weight()
    step = xla(lambda: w.assign_add(*reduce_tensors(Route(second), [w + OWN], ReduceOptions(Sum))))
    step()
    fail("fails and goes on")
    spoilt = float(step())
    for refused in (second.backend.settle, step):
        with pytest.raises(tf.errors.UnknownError, match="A collective of NCCL failed"):
            refused()
    assert float(w) == spoilt


def test_ranks_that_have_launched_different_numbers_of_collectives_go_no_further(second):
    def send(wire, inputs):
        if LAST:  # As if an error had ended the others' step after its header.
            wire.alltoall(inputs[0], [tf.zeros([SIZE], tf.int64)] * 2).done()
        return []

    second.run(Call("a step"), send, [tf.zeros([0])])
    with mismatch("launched different numbers of collectives"):
        second.exchange(Call("the next"), b"")
