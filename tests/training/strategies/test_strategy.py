"""Replica r of the whole job has the local gradient 2r + 1."""

import contextlib
import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.strategy import distribute_values
from hvdtape._comm.job import current
from tests.comm import contract
from tests.support.models import (
    AddsLoss,
    Scalar,
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    language_model,
    mlp,
    padded_text,
    regression,
    with_step,
)

RANK, RANKS = (hvd.rank(), hvd.size()) if hvd.is_initialized() else (0, 1)
WORKER = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
QUIET = {"verbose": 0, "shuffle": False}
LossScale = keras.optimizers.LossScaleOptimizer


def replicas(strategy):
    return strategy.num_replicas_in_sync * RANKS


def default_result(strategy):
    """Summed across replicas, and averaged across a launcher's ranks."""
    return replicas(strategy) ** 2 / RANKS


def own():
    context = tf.distribute.get_replica_context()
    replica = context.replica_id_in_sync_group + RANK * context.num_replicas_in_sync
    return 2 * tf.cast(replica, tf.float32) + 1


def stepper(strategy, step):
    return tf.function(lambda *args: strategy.run(step, args))


def setup(strategy, wrap=lambda optimizer: optimizer, start=0.0, keras_options=None, **options):
    with strategy.scope():
        optimizer = wrap(keras.optimizers.SGD(1.0, **keras_options or {}))
        return keras.Variable(np.float32(start)), hvd.DistributedOptimizer(optimizer, **options)


def assert_everywhere(variable, expected, rtol=1e-6):
    hvd.assert_in_sync([variable])
    assert_close(variable.numpy(), expected, rtol)


@pytest.mark.core
@pytest.mark.parametrize("op", [None, "sum", "average"])
def test_a_hook_reduces_once(strategy, op):
    w, optimizer = setup(strategy, op=op)
    before = hvd.stats().reductions
    stepper(strategy, lambda: optimizer.apply([own()], [w]))()
    assert hvd.stats().reductions - before == 1
    count = replicas(strategy)
    assert_everywhere(w, -{None: default_result(strategy), "sum": count**2, "average": count}[op])


@pytest.mark.parametrize("by_hand", [True, False])
def test_keras_does_not_sum_reduced_gradients_again(strategy, by_hand):
    w, optimizer = setup(strategy)

    def step():
        with (tf.GradientTape if by_hand else hvd.DistributedGradientTape)() as tape:
            loss = w * own()
        gradient = tape.gradient(loss, w)
        reduced = hvd.allreduce(gradient, op="sum") / RANKS if by_hand else gradient * 1
        optimizer.apply_gradients([(reduced, w)], skip_gradients_aggregation=True)

    stepper(strategy, step)()
    assert_everywhere(w, -default_result(strategy))


@pytest.mark.parametrize(
    ("compression", "rtol"), [pytest.param("fp16", 1e-3, marks=pytest.mark.core), ("int8", 3e-2)]
)
def test_a_tiny_gradient_survives_compression(strategy, compression, rtol):
    w, optimizer = setup(strategy, LossScale, compression=compression)
    stepper(strategy, lambda: optimizer.apply([optimizer.scale_loss(1e-8 * own())], [w]))()
    assert_everywhere(w, -1e-8 * default_result(strategy), rtol)


def test_sparse_gradients(strategy):
    table, optimizer = setup(strategy, start=np.zeros((3, 2)), compression="fp16")

    def step():
        with tf.GradientTape() as tape:
            loss = own() * tf.gather(table.value, [0, 0, 1])
        optimizer.apply(tape.gradient(loss, [table]), [table])

    stepper(strategy, step)()
    assert_everywhere(table, -default_result(strategy) * np.array([[2, 2], [1, 1], [0, 0]]))


def test_accumulation_with_ema_and_loss_scaling(strategy):
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.5}
    w, optimizer = setup(strategy, LossScale, keras_options=options)
    step = stepper(strategy, lambda k: optimizer.apply([optimizer.scale_loss(k * own())], [w]))
    before, unit = hvd.stats().reductions, default_result(strategy)
    for factor, expected in ((1, 0), (3, -2), (5, -2), (7, -8)):
        step(tf.constant(float(factor)))
        assert_everywhere(w, expected * unit)
    assert hvd.stats().reductions - before == 2
    optimizer.finalize_variable_values([w])
    assert_everywhere(w, -5 * unit)


def test_accumulating_by_hand_with_cond(strategy):
    w, optimizer = setup(strategy)
    with strategy.scope():
        total = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, trainable=False
        )

    def update():
        optimizer.apply_gradients([(total.read_value(), w)])
        total.assign(0.0)
        return own()

    def step(index):
        total.assign_add(own())
        return hvd.cond(index % 2 == 1, update, lambda: -own()) / own()

    run = stepper(strategy, step)
    for index, (expected, sign) in enumerate([(0, -1), (-2, 1), (-2, -1), (-4, 1)]):
        assert set(map(float, strategy.experimental_local_results(run(tf.constant(index))))) == {
            sign
        }
        assert_everywhere(w, expected * default_result(strategy))


def test_clipping_acts_on_the_reduced_gradient(strategy):
    w, optimizer = setup(strategy, start=[0, 0], keras_options={"global_clipnorm": 1.0})
    local = lambda: tf.cast([own() == 1, own() == 3], tf.float32) * [6, 8]  # noqa: E731
    stepper(strategy, lambda: optimizer.apply([local()], [w]))()
    assert_everywhere(w, np.array([-0.6, -0.8]))


def test_an_overflow_on_the_last_replica_is_skipped_by_all(strategy):
    w, optimizer = setup(strategy, lambda inner: LossScale(inner, 1024.0))
    last = 2 * replicas(strategy) - 1
    stepper(strategy, lambda: optimizer.apply([1 / (own() - last)], [w]))()
    assert_everywhere(w, 0)
    assert_everywhere(optimizer.dynamic_scale, 512)


@pytest.mark.core
def test_collectives_inside_the_replicas(strategy):
    def step():
        return hvd.allgather(own()), hvd.allreduce(own(), op="max"), hvd.broadcast(own(), 0)

    count = replicas(strategy)
    for result in strategy.experimental_local_results(stepper(strategy, step)()):
        assert_close(result, (2.0 * np.arange(count) + 1, 2 * count - 1, 1))


@pytest.mark.parametrize(
    ("kind", "options", "samples"),
    [
        pytest.param(keras.Model, {}, 27, marks=pytest.mark.slow),
        pytest.param(keras.Model, {"steps_per_execution": 3}, 25, marks=pytest.mark.core),
        pytest.param(with_step(), {}, 27, marks=pytest.mark.slow),
        pytest.param(with_step(hvd.DistributedGradientTape), {}, 25, marks=pytest.mark.slow),
    ],
    ids=["default", "three steps and idle replicas", "tape", "distributed tape"],
)
def test_fit_and_evaluate_equal_one_process(strategy, kind, options, samples):
    def make(*args, **options):
        optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        return compiled(mlp(*args), optimizer, metrics=["mae"], **options)

    data, reference = regression(samples), make()
    with strategy.scope():
        model = hvd.distribute(make(RANK, kind, **options))
        part = batches(*hvd.shard(data), size=8 // RANKS)
    whole = batches(*data, size=8)
    found = model.fit(part, validation_data=part, epochs=2, **QUIET).history
    expected = reference.fit(whole, validation_data=whole, epochs=2, **QUIET).history
    assert_same_weights(model, reference)
    assert_close(model.evaluate(part, verbose=0), reference.evaluate(whole, verbose=0))
    if kind is keras.Model:
        assert_close(found, expected)


@pytest.mark.core
@pytest.mark.parametrize(
    "kind", ["arrays", pytest.param("seeded", marks=pytest.mark.slow), "unseeded"]
)
def test_shuffled_data_gives_every_row_once_or_stops(strategy, kind):
    """In one batch, and with labels of which no other choice has the same sum."""
    tf.random.set_seed(None)
    y = 2 ** np.arange(8, dtype="float32")[RANK::RANKS, None]
    x = np.ones_like(y)
    with strategy.scope():
        model = hvd.distribute(compiled(Scalar(), keras.optimizers.SGD(0.5)))
    data = {"x": x, "y": y}
    if kind != "arrays":
        seed = 1 if kind == "seeded" else None
        data = {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(8, seed).batch(8)}
    if kind == "unseeded" and "TF_CONFIG" in os.environ:
        with pytest.raises(ValueError, match="Give each shuffle a seed"):
            model.fit(**data, verbose=0)
    else:
        model.fit(**data, epochs=2, verbose=0)
        assert_everywhere(model.w, 255 / 8)


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.parametrize(
    "reduction",
    [
        "sum_over_batch_size",
        *(pytest.param(r, marks=pytest.mark.slow) for r in ("sum", "mean_with_sample_weight")),
    ],
)
def test_masked_and_added_losses_equal_one_process(strategy, reduction):
    def make(seed, **options):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
        model = language_model(seed, added=AddsLoss.KINDS)
        return compiled(model, keras.optimizers.SGD(0.02), loss=loss, **options)

    data, reference = padded_text([1, 1, 2, 1, 6, 6, 5, 6, 3, 6, 1]), make(0, run_eagerly=True)
    with strategy.scope():
        model, part = hvd.distribute(make(RANK)), batches(*hvd.shard(data), size=8 // RANKS)
    found = model.fit(part, **QUIET).history
    assert_close(found, reference.fit(batches(*data, size=8), **QUIET).history, 1e-5)
    assert_same_weights(model, reference, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.Dice(),
        lambda y, p: tf.reduce_mean((y - p) ** 2),
        lambda y, p: tf.reduce_sum((y - p) ** 2),
        lambda y, p: tf.reduce_logsumexp(tf.matmul(y, p, transpose_b=True), axis=1),
    ],
    ids=["dice", "mean", "sum", "contrastive"],
)
def test_a_loss_that_reduces_the_batch_by_itself(strategy, loss):
    def make(seed, **options):
        return compiled(mlp(seed), keras.optimizers.SGD(0.02), loss=loss, **options)

    data, reference = regression(9), make(0, run_eagerly=True)
    with strategy.scope():
        model, part = hvd.distribute(make(RANK)), batches(*hvd.shard(data), size=8 // RANKS)
    found = model.fit(part, **QUIET).history
    assert_close(found, reference.fit(batches(*data, size=8), **QUIET).history, 1e-4)
    assert_same_weights(model, reference, 1e-4)


@pytest.mark.core
def test_a_gather_for_which_no_replica_has_a_row(strategy):
    gather = tf.function(lambda: strategy.run(lambda: hvd.allgather(tf.zeros([0, 2]))))
    assert strategy.experimental_local_results(gather())[0].shape == (0, 2)


@pytest.mark.parametrize("collective", [hvd.allgather, hvd.broadcast])
def test_gradients_come_back_from_every_replica(strategy, collective):
    def step():
        with tf.GradientTape() as tape:
            tape.watch(rows := tf.ones([1]))
            target = collective(rows) * own()
        return tape.gradient(target, rows)

    first = strategy.experimental_local_results(stepper(strategy, step)())[0]
    has_sent = collective is hvd.allgather or RANK == WORKER == 0
    assert_close(first, [has_sent * replicas(strategy) ** 2])


@pytest.mark.core
@pytest.mark.slow
def test_a_loop_resumes(strategy, tmp_path):
    def train(folder, stop=None):
        w, optimizer = setup(strategy, keras_options={"momentum": 0.5}, backward_passes_per_step=2)
        step = stepper(strategy, lambda x: optimizer.apply([tf.reduce_sum(x) * own()], [w]))
        data = tf.data.Dataset.range(8 * RANK, 8 * RANK + 24, output_type=tf.float32).batch(8)
        backup = hvd.Backup(tmp_path / folder, w, optimizer, every=1)
        for epoch in backup.epochs(2):
            for x in backup.batches(strategy.experimental_distribute_dataset(data)):
                1 / (epoch != stop)
                step(x)
        return w.numpy()

    with pytest.raises(ZeroDivisionError):
        train("broken", stop=1)
    assert_close(train("broken"), train("unbroken"))


def test_a_given_weight_and_a_metrics_result(strategy):
    w, optimizer = setup(strategy)
    with strategy.scope():
        mean = keras.metrics.Mean()

    def step():
        optimizer.apply([own()], [w], weight=own())
        mean.update_state(own(), sample_weight=own())

    stepper(strategy, step)()
    values = 2.0 * np.arange(replicas(strategy)) + 1
    assert_everywhere(w, -np.average(values, weights=values))
    assert_close(hvd.metric_result(mean), np.average(values, weights=values))


@pytest.mark.slow
def test_synchronised_batch_norm(strategy):
    data, reference = regression(16), compiled(mlp(middle=keras.layers.BatchNormalization()))
    with strategy.scope():
        model = hvd.distribute(compiled(mlp(middle=hvd.SyncBatchNormalization())))
        model.fit(batches(*hvd.shard(data), size=8 // RANKS), **QUIET)
    reference.fit(batches(*data, size=8), **QUIET)
    assert_same_weights(model, reference, 1e-5)


@pytest.mark.parametrize(
    ("argument", "attribute"),
    [
        ("auto", None),
        *(pytest.param(m, None, marks=pytest.mark.slow) for m in ("sum", "mean", "first")),
        ("auto", "concat"),
    ],
)
def test_plain_values_follow_the_reduction_method(strategy, argument, attribute):
    class Reporting(Scalar):
        def train_step(self, x):
            return {"loss": tf.reduce_sum(x) / (10 // RANKS)}

    with strategy.scope():
        model = compiled(Reporting(), loss=None)
        if attribute:
            model.distribute_reduction_method = attribute
        hvd.distribute(model, distribute_reduction_method=argument)
    (loss,) = model.fit(np.ones((10 // RANKS, 1), "float32"), batch_size=10, **QUIET).history[
        "loss"
    ]
    parts = {(2, 1): [0.5, 0.5], (4, 1): [0.3, 0.3, 0.3, 0.1], (2, 2): [0.6, 0.4] * 2}
    parts = np.array(parts[strategy.num_replicas_in_sync, RANKS])
    expected = {"auto": 1.0, "sum": RANKS, "mean": parts.mean(), "first": parts[0], "concat": parts}
    assert_close(np.asarray(loss), expected[attribute or argument])


@pytest.mark.core
@pytest.mark.slow
def test_one_process_writes_and_all_resume(strategy, tmp_path):
    def train(epochs, *callbacks):
        with strategy.scope():
            model = hvd.distribute(compiled(mlp(), keras.optimizers.SGD(0.1, 0.9)))
        model.fit(
            batches(*regression(16, RANK), size=8), epochs=epochs, callbacks=callbacks, **QUIET
        )
        return model

    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False)

    train(1, backup(), keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"))
    assert (tmp_path / "model.keras").exists() == (RANK == WORKER == 0)
    assert_same_weights(train(2, backup()), train(2))


@pytest.mark.core
@pytest.mark.slow
def test_an_epoch_resumes_with_its_window_and_each_replicas_metrics(strategy, tmp_path):
    def train(*callbacks):
        with strategy.scope():
            model = compiled(mlp(), keras.optimizers.SGD(0.1, 0.9), metrics=["mae"])
            hvd.distribute(model, backward_passes_per_step=2)
        history = model.fit(batches(*regression(48, RANK), size=8), callbacks=callbacks, **QUIET)
        return history.history, model.get_weights()

    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq=3)
    crash = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (4 - batch))
    with pytest.raises(ZeroDivisionError):
        train(backup, crash)
    assert_close(train(backup), train(), 1e-5)


def test_product_and_adasum_span_the_replicas_and_alltoall_is_refused(strategy):
    def step():
        apart = tf.one_hot(tf.cast(own(), tf.int32) // 2, replicas(strategy))
        return hvd.allreduce(own(), op=hvd.Product), hvd.allreduce(apart, op=hvd.Adasum)

    count = replicas(strategy)
    for result in strategy.experimental_local_results(stepper(strategy, step)()):
        assert_close(result, (np.prod(2 * np.arange(count) + 1), np.ones(count)))
    with pytest.raises(NotImplementedError, match="does not span a strategy"):
        stepper(strategy, lambda: hvd.alltoall(tf.ones([count])))()


def test_xla_across_replicas_is_refused(strategy):
    w, optimizer = setup(strategy)
    step = hvd.function(
        lambda: strategy.run(lambda: optimizer.apply([own()], [w])), jit_compile=True
    )
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        step()


@pytest.mark.core
@pytest.mark.parametrize("check", contract.ALIKE_ON_ALL)
def test_the_contract_of_a_backend(strategy, check):
    def run(body, inputs):
        def on_replica(own):
            replicas = current.route().replicas
            return replicas.run(Call("the contract"), lambda wire, given: body(wire, *given), own)

        members = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        members = list(map(int, strategy.experimental_local_results(members)))
        own = distribute_values(strategy, [list(map(tf.constant, inputs(m))) for m in members])
        results = tf.function(strategy.run, autograph=False)(on_replica, args=(own,))
        return dict(zip(members, strategy.experimental_local_results(results), strict=True))

    check(run, strategy.num_replicas_in_sync)


@pytest.mark.core
@pytest.mark.parametrize(
    "fault", [None, *(pytest.param(f, marks=pytest.mark.slow) for f in ("mean", "clip"))]
)
def test_a_custom_step_is_checked(strategy, fault):
    class Custom(Scalar):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                errors = (data[1] - self(data[0])) ** 2
                divisor = 1 if fault == "mean" else strategy.num_replicas_in_sync
                loss = tf.reduce_mean(errors) / divisor
            gradients = tape.gradient(loss, [self.w])
            gradients = tf.clip_by_global_norm(gradients, 1e6)[0] if fault == "clip" else gradients
            self.optimizer.apply(gradients, [self.w])
            return {}

    with strategy.scope():
        model = hvd.distribute(compiled(Custom(), keras.optimizers.SGD(0.25)))
    y = np.arange(replicas(strategy), dtype="float32")[RANK::RANKS, None]
    with (
        pytest.raises(RuntimeError, match="differs from one") if fault else contextlib.nullcontext()
    ):
        model.fit(np.ones_like(y), y, batch_size=len(y), **QUIET)
    assert_close(model.w.numpy(), 0 if fault else (replicas(strategy) - 1) / 4)


@pytest.mark.parametrize("factor", [None, 0.5])
def test_an_optimizer_with_no_hook_does_not_sum_a_tapes_gradients_again(strategy, factor):
    with strategy.scope():
        w, optimizer = keras.Variable(np.float32(0)), keras.optimizers.SGD(1.0)

    def step():
        with hvd.DistributedGradientTape() as tape:
            loss = w * own()
        total = tape.gradient(loss, w)
        optimizer.apply([total * factor if factor else total], [w])

    with (
        pytest.raises(ValueError, match="would do so again") if factor else contextlib.nullcontext()
    ):
        stepper(strategy, step)()
    assert_close(w.numpy(), 0 if factor else -default_result(strategy))
