import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close, assert_same_weights, mlp, regression
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    gradient,
    sgd,
    slow,
    updates_of,
    weight,
)

LossScale = keras.optimizers.LossScaleOptimizer


def applier(mode, optimizer, variables):
    """Returns a function that applies these local gradients, scaled as the optimizer expects."""
    step = mode(lambda *local: optimizer.apply([optimizer.scale_loss(g) for g in local], variables))
    return lambda *local: step(*(tf.constant(g, tf.float32) for g in local))


@pytest.mark.parametrize(("op", "expected"), [(None, MEAN), (hvd.Sum, TOTAL)])
def test_apply_and_apply_gradients_reduce(mode, op, expected):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), op=op)
    applier(mode, optimizer, [w])(OWN)
    assert_close(w.numpy(), -expected)
    mode(lambda: optimizer.apply_gradients([(tf.constant(OWN), w)]))()
    assert_close(w.numpy(), -2 * expected)


@pytest.mark.parametrize(
    ("default", "switch"),
    [
        (True, {}),
        (False, {"skip_gradients_aggregation": True}),
        (False, {"experimental_aggregate_gradients": False}),
    ],
)
def test_the_switch_sends_nothing(mode, default, switch):
    w = weight()
    optimizer = hvd.DistributedOptimizer(sgd(), skip_gradients_aggregation=default)
    before = hvd.stats()
    mode(lambda: optimizer.apply_gradients([(gradient(tf.GradientTape(), w, OWN), w)], **switch))()
    assert hvd.stats() == before
    assert_close(w.numpy(), -OWN)


@pytest.mark.parametrize("skip", [False, True])
def test_tape_and_hook_together_reduce_once(any_mode, skip):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)

    @any_mode
    def step():
        reduced = gradient(hvd.DistributedGradientTape(op=hvd.Sum), w, OWN)
        optimizer.apply([reduced], [w], skip_gradients_aggregation=skip)

    step()
    assert_close(w.numpy(), -TOTAL)


def test_aggregate_gradients_is_not_repeated(mode):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)
    mode(lambda: optimizer.apply_gradients(optimizer.aggregate_gradients([(OWN, w)])))()
    assert_close(w.numpy(), -TOTAL)


def test_by_hand_with_fp16_on_the_wire(mode):
    w = weight([0.0] * 6144)
    optimizer = hvd.DistributedOptimizer(LossScale(sgd(), initial_scale=2.0**20))

    @mode
    def step():
        scaled = optimizer.scale_loss(tf.fill([6144], OWN * 1e-8))
        reduced = tf.cast(hvd.allreduce(tf.cast(scaled, tf.float16)), tf.float32)
        optimizer.apply_gradients([(reduced, w)], skip_gradients_aggregation=True)

    before = hvd.stats().bytes_sent
    step()
    assert_close(w.numpy()[0], -MEAN * 1e-8, 1e-3)
    assert hvd.stats().bytes_sent - before == pytest.approx(6144 * 4 * (SIZE - 1) / SIZE, rel=0.01)


def test_local_variables(mode):
    shared, registered, from_tape = weight(), weight(), weight()
    optimizer = hvd.DistributedOptimizer(sgd())
    optimizer.register_local_var(registered)

    @mode
    def step():
        tape = hvd.DistributedGradientTape()
        tape.register_local_source(from_tape)
        local = gradient(tape, from_tape, OWN)
        optimizer.apply(
            [tf.constant(OWN), tf.constant(OWN), local], [shared, registered, from_tape]
        )

    step()
    assert_close([v.numpy() for v in (shared, registered, from_tape)], [-MEAN, -OWN, -OWN])


@pytest.mark.parametrize("compression", ["none", "fp16", "int8"])
def test_an_overflow_on_one_rank_is_skipped_by_all(xla_when_slow, compression):
    w = weight()
    optimizer = hvd.DistributedOptimizer(LossScale(sgd(), 1024.0), compression=compression)
    apply = applier(xla_when_slow, optimizer, [w])
    apply(np.inf if LAST else OWN)
    assert (w.numpy(), optimizer.dynamic_scale.numpy()) == (0, 512)
    apply(OWN)
    assert_close(w.numpy(), -MEAN, 3e-2 if compression == "int8" else 1e-6)


def test_an_overflow_in_a_local_variable_is_skipped_by_all(mode):
    w, local = weight(), weight()
    optimizer = hvd.DistributedOptimizer(LossScale(sgd(), 1024.0))
    optimizer.register_local_var(local)
    applier(mode, optimizer, [w, local])(OWN, np.inf if LAST else 1)
    assert (w.numpy(), local.numpy(), optimizer.dynamic_scale.numpy()) == (0, 0, 512)


def test_a_loss_scale_optimizer_knows_the_variables_that_it_was_built_for():
    w, optimizer = weight(), hvd.DistributedOptimizer(LossScale(sgd()))
    optimizer.build([w])
    applier(tf.function, optimizer, None)(OWN)
    assert_close(w.numpy(), -MEAN)


def test_the_loss_scale_never_reaches_zero():
    w, optimizer = weight(), hvd.DistributedOptimizer(LossScale(sgd()))
    apply = applier(tf.function, optimizer, [w])
    for _ in range(200):
        apply(np.nan if LAST else OWN)
    apply(OWN)
    assert_close(w.numpy(), -MEAN)


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_acts_on_the_reduced_gradient(mode, scaled):
    w, inner = weight([0.0, 0.0]), sgd(global_clipnorm=1.0)
    optimizer = hvd.DistributedOptimizer(LossScale(inner) if scaled else inner)
    applier(mode, optimizer, [w])([6 * (RANK == 0), 8 * LAST])
    assert_close(w.numpy(), np.array([-0.6, -0.8]))


@pytest.mark.parametrize(
    ("own", "options", "factor"),
    [
        ({"gradient_accumulation_steps": 2}, {}, 1),
        ({"gradient_accumulation_steps": 2, "loss_scale_factor": 8.0}, {}, 1),
        ({}, {"backward_passes_per_step": 2}, 2),
        ({}, {"backward_passes_per_step": 2, "average_aggregated_gradients": True}, 1),
    ],
)
def test_a_window_reduces_once(xla_when_slow, own, options, factor):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(**own), **options)
    apply, before = applier(xla_when_slow, optimizer, [w]), hvd.stats().reductions
    apply(4 * RANK + 1)
    assert (w.numpy(), updates_of(optimizer)) == (0, 0)
    apply(4 * RANK + 3)
    assert_close(w.numpy(), -2 * SIZE * factor)
    assert (updates_of(optimizer), hvd.stats().reductions - before) == (1, SIZE > 1)


@pytest.mark.graph_ops
def test_a_window_with_an_overflow_is_dropped_whole(mode):
    w = weight()
    optimizer = hvd.DistributedOptimizer(LossScale(sgd(gradient_accumulation_steps=2), 1024.0))
    apply = applier(mode, optimizer, [w])
    for local in (np.inf if LAST else 1, 100, OWN, OWN):
        apply(local)
    assert_close(w.numpy(), -MEAN)
    assert (updates_of(optimizer), optimizer.dynamic_scale.numpy()) == (1, 512)


def test_a_none_on_a_windows_last_step_keeps_the_sum(mode):
    w, other = weight(), weight()
    optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2))
    mode(lambda: optimizer.apply([tf.constant(OWN), tf.constant(1.0)], [w, other]))()
    mode(lambda: optimizer.apply([None, tf.constant(1.0)], [w, other]))()
    assert_close(w.numpy(), -MEAN / 2)


def test_a_window_refuses_a_mix_of_reduced_and_local_gradients():
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2)
    optimizer.apply([tf.constant(OWN)], [w])
    with pytest.raises(ValueError, match="reduced in some steps"):
        optimizer.apply([tf.constant(OWN)], [w], skip_gradients_aggregation=True)


def test_sparse_gradients_with_accumulation_scaling_and_compression(mode):
    table = weight(np.zeros((1000, 2), "float32"))
    inner = sgd(gradient_accumulation_steps=2)
    optimizer = hvd.DistributedOptimizer(LossScale(inner), compression="fp16")

    @mode
    def step(row):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(OWN * tf.gather(table.value, [row, row]))
        optimizer.apply(tape.gradient(loss, [table]), [table])

    before = hvd.stats().bytes_sent
    step(tf.constant(0))
    step(tf.constant(1))
    assert_close(table.numpy()[:3, 0], np.array([-MEAN, -MEAN, 0]))
    assert hvd.stats().bytes_sent - before < 200


def test_overwritten_variables_take_the_maximum(mode):
    w, peak = weight(), weight()
    peak.overwrite_with_gradient = True
    optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2), compression="fp16")
    apply = applier(mode, optimizer, [w, peak])
    apply(OWN, OWN + 0.0001)
    apply(OWN, 0.5)
    assert_close([w.numpy(), peak.numpy()], [-MEAN, 2 * SIZE - 1 + 0.0001])


def trainer(model, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step


def test_adamw_with_clipping_ema_a_schedule_and_accumulation_equals_one_process(xla_when_slow):
    def adamw(**options):
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
        optimizer = keras.optimizers.AdamW(
            rate, 0.1, global_clipnorm=0.5, use_ema=True, ema_momentum=0.5, **options
        )
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    model, reference, plain = mlp(), mlp(), adamw(gradient_accumulation_steps=3)
    optimizer = hvd.DistributedOptimizer(adamw(gradient_accumulation_steps=3))
    step = xla_when_slow(trainer(model, optimizer))
    for update in range(3):
        x, y = regression(6 * SIZE, update)
        for rows in np.split(np.arange(len(x)), 3):
            trainer(reference, plain)(x[rows], y[rows])
            step(*hvd.shard((x[rows], y[rows])))
    assert_same_weights(model, reference)
    optimizer.finalize_variable_values(model.trainable_variables)
    plain.finalize_variable_values(reference.trainable_variables)
    assert_same_weights(model, reference)


def every_optimizer():
    wrappers = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    for name, kind in inspect.getmembers(keras.optimizers, inspect.isclass):
        if issubclass(kind, keras.optimizers.Optimizer) and name not in wrappers:
            param = pytest.param if name in ("Adam", "Muon") else slow
            yield param(lambda kind=kind, **options: kind(0.01, **options), id=name)
    if hasattr(keras.optimizers, "MultiOptimizer"):

        def multi(**options):
            parts = keras.optimizers.SGD(0.1, **options), keras.optimizers.Adam(0.01, **options)
            found = keras.optimizers.OptimizerMap(parts[0], {".*bias": parts[1]})
            return keras.optimizers.MultiOptimizer(found)

        yield pytest.param(multi, id="MultiOptimizer")


@pytest.mark.parametrize("make", list(every_optimizer()))
def test_every_optimizer_accumulates_like_one_process(make):
    model, reference, plain = mlp(), mlp(), make()
    step = trainer(model, hvd.DistributedOptimizer(make(gradient_accumulation_steps=2)))
    for update in range(2):
        x, y = regression(4 * SIZE, update)
        trainer(reference, plain)(x, y)
        for part in np.split(hvd.shard(np.arange(len(x))), 2):
            step(x[part], y[part])
    assert_same_weights(model, reference, 1e-5)


def test_a_subclass_sees_reduced_gradients_once(mode):
    class Doubling(keras.optimizers.SGD):
        def apply_gradients(self, pairs):
            return super().apply_gradients([(2 * g, v) for g, v in pairs])

    w, optimizer = weight(), hvd.DistributedOptimizer(Doubling(1.0), op="sum")
    mode(lambda: optimizer.apply_gradients([(tf.constant(OWN), w)]))()
    assert_close(w.numpy(), -2 * TOTAL)


@pytest.mark.parametrize("scales_its_loss", [False, True])
def test_a_mixed_policy_adds_loss_scaling_outside(mixed_float16, scales_its_loss):
    w, inner = weight(), sgd()
    optimizer = hvd.DistributedOptimizer(inner)
    assert isinstance(optimizer, LossScale)
    optimizer.apply([optimizer.scale_loss(OWN) if scales_its_loss else tf.constant(OWN)], [w])
    assert_close(w.numpy(), -MEAN)
    with pytest.raises(ValueError, match="would reduce nothing"):
        inner.apply([tf.constant(OWN)], [w])


@pytest.mark.parametrize("scaling", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_scaled_loss_is_known_across_functions_and_groups(mixed_float16, mode, scaling):
    variables, optimizer = [weight(), weight()], hvd.DistributedOptimizer(sgd())
    optimizer.build(variables)
    scale = scaling(lambda: optimizer.scale_loss(tf.constant(OWN)))
    applies = [mode(lambda g, i=i: optimizer.apply([g], [variables[i]])) for i in range(2)]
    for _ in range(2):
        scaled = scale()
        for apply in applies:
            apply(scaled)
    assert_close([v.numpy() for v in variables], [-2 * MEAN] * 2)


def test_updates_inside_a_loop_and_a_conditional(any_mode):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2))
    optimizer.build([w])

    def update():
        optimizer.apply([tf.constant(OWN)], [w])

    @any_mode
    def steps():
        for index in tf.range(6):
            hvd.cond(index >= 2, update)

    steps()
    assert_close(w.numpy(), -2 * MEAN)
