"""Ranks that would drift apart, or mix up their tensors, are told so."""

import contextlib

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close, compiled, mlp, regression
from tests.support.moments import At
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    gradient,
    logged,
    mismatch,
    several_ranks,
    sgd,
    slow,
    weight,
)

pytestmark = several_ranks


def stepper(way, w):
    optimizer = sgd() if way == "tape" else hvd.DistributedOptimizer(sgd())
    skip = {"skip_gradients_aggregation": True}

    def step():
        own = tf.constant(OWN)
        if way == "hook":
            optimizer.apply([own], [w])
        elif way == "by hand":
            optimizer.apply([hvd.allreduce(own) * 1], [w], **skip)
        else:
            total = gradient(hvd.DistributedGradientTape(), w, own)
            optimizer.apply([total], [w], **(skip if way == "tape and skip" else {}))

    return optimizer, step


@pytest.mark.parametrize(
    ("way", "wrap"),
    [
        ("hook", tf.function),
        ("tape", hvd.function(jit_compile=True)),
        ("by hand", tf.function),
        slow("tape and skip", tf.function),
        *(slow(way, lambda step: step) for way in ("hook", "tape", "by hand")),
    ],
)
def test_a_weight_that_one_rank_changes_stops_the_job_at_the_next_check(way, wrap):
    _, step = stepper(way, w := weight(name="drifting"))
    step, done = wrap(step), 0
    with mismatch(r"After 101 updates .* differ between ranks: .*drifting"):
        for done in range(300):
            if (done, RANK) == (20, 0):
                w.assign_add(1.0)
            step()
    assert done == 101
    assert_close(w.numpy(), -MEAN * 101 + (RANK == 0), 1e-5)


@pytest.mark.parametrize("way", ["hook", "tape", "tape and skip", "by hand"])
def test_a_forgotten_broadcast_stops_the_second_step(way):
    _, step = stepper(way, weight(OWN, name="forgotten"))
    step()
    with mismatch("After 1 updates .*'forgotten'"):
        step()


def test_horovods_scripts_may_make_several_updates_before_their_broadcast():
    import hvdtape.tensorflow as horovod

    w, optimizer = weight(OWN), horovod.DistributedOptimizer(sgd())
    for index in range(12):
        optimizer.apply([tf.constant(OWN)], [w])
        if index == 4:
            horovod.broadcast_variables([w], 0)
    assert_close(w.numpy(), 1 - 12 * MEAN)


def test_each_head_of_one_trunk_is_checked(any_mode):
    trunk, heads = weight(), [weight(), weight(OWN, name="second_head")]

    def step(head):
        pair = [trunk, heads[head]]
        with hvd.DistributedGradientTape() as tape:
            loss = OWN * trunk + heads[head]
        for variable, total in zip(pair, tape.gradient(loss, pair), strict=True):
            variable.assign_sub(total)

    step = any_mode(step)
    step(0), step(1), step(0)
    with mismatch("differ between ranks: 'second_head'"):
        step(1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("roundings", [1, 2000])
def test_fit_undoes_a_rounding_and_stops_at_more(dtype, roundings):
    def nudge(model):
        kernel.assign(kernel * (1 + LAST * roundings * float(ml_dtypes.finfo(dtype).eps)))

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype=dtype)])
    kernel = hvd.distribute(compiled(model, run_eagerly=True)).layers[0].kernel
    expected = mismatch(r"differ between ranks: .*kernel' by \d.*Change them alike")
    with expected if roundings > 1 else contextlib.nullcontext():
        model.fit(np.ones((2, 1)), np.ones(2), epochs=2, callbacks=[At(nudge, 0, 0)], verbose=0)
        assert model.history.epoch == [0, 1]
        hvd.assert_in_sync(model.weights)


def test_gradients_that_are_local_on_purpose_stay_allowed(mode):
    shared, registered, averaged = weight(), weight(OWN), weight([0.0] * 2)
    first = hvd.DistributedOptimizer(sgd())
    first.register_local_var(registered)
    second = hvd.DistributedOptimizer(sgd(), skip_gradients_aggregation=True)

    @mode
    def step():
        first.apply([tf.constant(OWN)] * 2, [shared, registered])
        hvd.allreduce(OWN)  # As for a log.
        second.apply([tf.fill([2], OWN)], [averaged])

    with logged() as messages:
        for index in range(13):
            step()
            if index % 4 == 3:
                averaged.assign(hvd.allreduce(averaged))
        for _ in range(12 * LAST):
            second.apply([tf.ones([2])], [averaged])
    assert messages == []


@pytest.mark.parametrize("named", [True, False])
def test_variables_in_another_order(mode, named):
    variables = [weight(name=name) if named else tf.Variable(0.0) for name in "ab"]

    def step():
        with hvd.DistributedGradientTape() as tape:
            loss = variables[0] + 10 * variables[1]
        return tape.gradient(loss, variables[:: -1 if LAST else 1])

    with mismatch("order of the tensors of gradients" + ".*'a.*'b" * named):
        mode(step)()


@pytest.mark.parametrize("odd", ["names", "creation"])
def test_names_or_creation_alone_may_differ(mode, odd):
    order = "ba" if LAST else "ab"
    made = {name: weight(name=name) for name in order}
    variables = [made[name] for name in (order if odd == "names" else "ab")]

    def step():
        with hvd.DistributedGradientTape() as tape:
            loss = OWN * (variables[0] + 10 * variables[1])
        return tape.gradient(loss, variables)

    assert_close(mode(step)(), [MEAN, 10 * MEAN])


@pytest.mark.parametrize("collective", [hvd.allreduce, slow(hvd.allgather), slow(hvd.broadcast)])
@pytest.mark.parametrize("names", [("loss", "accuracy"), ("part_1", "part_2")])
def test_two_calls_whose_names_are_swapped(mode, collective, names):
    with mismatch(f"{names[0]}.*{names[1]}|{names[1]}.*{names[0]}"):
        mode(lambda: [collective(OWN, name=n) for n in names[:: -1 if LAST else 1]])()


def test_different_metrics_and_executions():
    data = regression(4, RANK)
    model = compiled(mlp(), metrics=["mae" if LAST else "mse"], run_eagerly=True)
    with mismatch("metrics=.*mse.*metrics=.*mae"):
        hvd.distribute(model).evaluate(*data, verbose=0)
    model = hvd.distribute(compiled(mlp(), steps_per_execution=1 + LAST))
    with pytest.raises(ValueError, match=r"steps_per_execution=\[1, .*2\]"):
        model.fit(*data, batch_size=1, verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_a_name_may_hold_the_rank():
    """Last, because after it the ranks' names so far are never the same again."""
    assert_close(hvd.allreduce(OWN, name=f"loss_of_rank_{RANK}"), MEAN)
