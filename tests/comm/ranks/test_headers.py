import logging
import threading
import time
import types

import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.monitors import finite
from tests.support.models import assert_close
from tests.support.world import (
    FP16_BY_ALLREDUCE,
    FP16_BY_ALLTOALL,
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    communicator,
    gradient,
    logged,
    mismatch,
    several_ranks,
    sgd,
    weight,
)

pytestmark = several_ranks


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ({"shapes": [(2, 3)]}, {"shapes": [(3, 2)]}, r"float32\[2, 3\].*float32\[3, 2\]"),
        ({"shapes": [(2,), (4,)]}, {"shapes": [(6,)]}, r"float32\[2\].*float32\[6\]"),
        ({"shapes": [(2,)]}, {"shapes": [(2,), (0,)]}, "only 1 tensors"),
        ({}, {"dtype": "float64"}, "float32.*float64"),
        ({}, {"op": "sum"}, "op=average.*op=sum"),
        ({"compression": "fp16"}, {"compression": "bf16"}, "fp16.*bf16"),
        ({"bucket_bytes": 100}, {"bucket_bytes": 200}, "bucket_bytes=100.*bucket_bytes=200"),
        ({}, {"backward_passes_per_step": 2}, "steps=1.*steps=2"),
    ],
)
@pytest.mark.graph_ops
def test_a_difference_shows_both_sides_before_any_update(mode, usual, odd, message):
    options = dict(odd if LAST else usual)
    dtype = options.pop("dtype", "float32")
    variables = [weight(np.zeros(s), dtype=dtype) for s in options.pop("shapes", [(2,)])]
    optimizer = hvd.DistributedOptimizer(sgd(), **options)
    step = mode(lambda: optimizer.apply([tf.ones(v.shape, dtype) for v in variables], variables))
    with mismatch(message):
        step(), step()
    assert not any(variable.numpy().any() for variable in variables)


def test_accumulation_is_compared_when_the_tape_reduces(mode):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), backward_passes_per_step=1 + LAST)
    with mismatch("steps=1.*steps=2"):
        mode(lambda: optimizer.apply([gradient(hvd.DistributedGradientTape(), w, OWN)], [w]))()
    assert w.numpy() == 0


def test_ranks_that_diverge_after_500_good_steps():
    good, bad = weight([0.0] * 4), weight([[0.0] * 2] * 2)
    step = tf.function(lambda v: gradient(hvd.DistributedGradientTape(), v, OWN))
    for _ in range(500):
        step(good.value)
    with mismatch(r"\[4\].*\[2, 2\]"):
        step((bad if LAST else good).value)


@pytest.mark.parametrize(
    "compression",
    [
        pytest.param("none", marks=pytest.mark.contract),
        FP16_BY_ALLREDUCE,
        pytest.param(FP16_BY_ALLTOALL, marks=pytest.mark.contract),
    ],
    ids=str,
)
@pytest.mark.graph_ops
def test_ranks_that_swap_two_steady_steps_change_nothing_and_can_go_on(compression):
    """Both steps have sent their buckets by the time that their headers differ."""

    def make(size):
        variables = [weight([1.0] * size) for _ in range(2)]
        inner = sgd(weight_decay=0.5)
        optimizer = hvd.DistributedOptimizer(inner, compression=compression, bucket_bytes=4)
        local = [tf.fill([size], OWN)] * 2
        return variables[0], tf.function(lambda: optimizer.apply(local, variables))

    (a, step_a), (b, step_b) = make(2), make(3)
    for _ in range(2):  # The second has the first check for drift.
        step_a(), step_b()
    a.assign([1.0] * 2), b.assign([1.0] * 3)
    step_a(), step_b()
    with mismatch(r"tensor 0 of gradients: rank 0 has .*\[2\].*\[3\]"):
        (step_b if LAST else step_a)()
    assert_close([a.numpy()[0], b.numpy()[0]], [0.5 - MEAN] * 2)
    step_a(), step_b()
    assert_close([a.numpy()[0], b.numpy()[0]], [(0.5 - MEAN) / 2 - MEAN] * 2)


@pytest.mark.graph_ops
def test_one_rank_may_run_a_call_in_another_way():
    variables = [tf.Variable(tf.zeros([300])) for _ in range(3)]

    def step():
        with hvd.DistributedGradientTape(compression="fp16", bucket_bytes=1000) as tape:
            loss = [v * OWN * 4**index for index, v in enumerate(variables)]
        return [total[0] for total in tape.gradient(loss, variables)]

    for other in (step, hvd.function(step, jit_compile=True)):
        assert_close((other if LAST else tf.function(step))(), [MEAN, 4 * MEAN, 16 * MEAN])


def test_a_graph_of_many_updates_finds_no_drift_where_there_is_none():
    variables, optimizer = [weight(), weight()], hvd.DistributedOptimizer(sgd())

    @tf.function
    def steps():
        for _ in range(4):
            optimizer.apply([tf.constant(OWN)] * 2, variables)

    with logged() as messages:
        steps(), steps(), steps()
    assert messages == []
    assert_close(variables[0].numpy(), -12 * MEAN)


@pytest.mark.graph_ops
def test_one_rank_may_retrace_alone():
    w = weight()
    step = tf.function(lambda x: gradient(hvd.DistributedGradientTape(), w, tf.reduce_mean(x)))
    for length in (1, 2, 3, 1):
        assert_close(step(tf.fill([length if LAST else 1], OWN)), MEAN)


@pytest.mark.contract
def test_different_collectives_and_run_time_shapes(mode):
    with mismatch("allreduce.*broadcast"):
        mode(lambda: (hvd.broadcast if LAST else hvd.allreduce)(tf.ones([2])))()
    with mismatch(r"\[2, 3\].*\[3, 2\]"):
        mode(hvd.allreduce)(tf.ones([3, 2] if LAST else [2, 3]))
    with mismatch("root_rank=0.*root_rank=1"):
        hvd.broadcast_variables([weight()], int(LAST))


def test_assert_in_sync_names_the_variables_and_sends_little(mode):
    same, other = weight([1.0] * 1000, name="same"), weight([1.0, 1 + 2e-7 * LAST], name="other")
    empty, before = tf.Variable(tf.zeros([0, 2])), hvd.stats().bytes_sent
    mode(lambda: hvd.assert_in_sync([same, empty]))()
    assert hvd.stats().bytes_sent - before <= 16 * SIZE
    with mismatch(r"differ between ranks: \\?'other\\?'\."):
        mode(lambda: hvd.assert_in_sync([same, other]))()


def test_one_warning_says_that_every_rank_has_a_nan(monkeypatch):
    # The variables of all earlier tests would earn the check a long rest.
    monkeypatch.setattr(finite, "_REST_PER_SECOND_OF_WORK", 0)
    monkeypatch.setattr(communicator().finite_check, "_next_look", 0)
    with tf.device("/CPU:0"):  # Weights on a device are looked at only between epochs.
        w, optimizer = weight(name="spoiled"), hvd.DistributedOptimizer(sgd())
    with logged() as messages:
        for _ in range(3):
            optimizer.apply([tf.constant(np.nan if LAST else OWN)], [w])
        assert np.isnan(w.numpy())
        deadline = time.monotonic() + 60
        while RANK == 0 and not messages and time.monotonic() < deadline:
            time.sleep(0.1)
    assert sum("'spoiled' holds inf or NaN" in message for message in messages) == (RANK == 0)


def test_a_look_for_nan_that_was_held_up_does_not_put_off_the_next(monkeypatch):
    with tf.device("/CPU:0"):
        w, check = weight(name="late"), finite.FiniteCheck()
    check.watch([w])
    readings, own = iter([0, 0.001, 1, 31, 32, 32.001]), threading.current_thread()

    def monotonic():  # The job's own check reads this clock too.
        return next(readings) if threading.current_thread() is own else time.monotonic()

    monkeypatch.setattr(finite, "time", types.SimpleNamespace(monotonic=monotonic))
    check.poll(), check.poll()
    w.assign(np.nan)
    with logged() as messages:
        check.poll()
    assert any("'late' holds inf or NaN" in message for message in messages)


def test_debug_logging_shows_each_collective(mode):
    with logged(logging.DEBUG) as messages:
        step = mode(lambda: hvd.allreduce(OWN))
        step(), step()
    assert sum(message.startswith("allreduce") for message in messages) == 2
