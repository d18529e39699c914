"""A custom loop counts every row once, reduces every gradient once, and keeps the ranks equal."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
import hvdtape.tensorflow.keras as horovod
from tests.support.models import Scalar, assert_close, batches, compiled, mlp, regression
from tests.support.one_weight import QUIET, column, mean_error, prepared, rows, silence
from tests.support.world import (
    OWN,
    RANK,
    gradient,
    mismatch,
    process_set,
    sgd,
    two_ranks,
    weight,
)

pytestmark = two_ranks


def stepper(wrap=lambda step: step, hooked=False, **options):
    w, optimizer = weight(), keras.optimizers.SGD(0.25)
    optimizer = hvd.DistributedOptimizer(optimizer, **options) if hooked else optimizer

    @wrap
    def step(x, y):
        with tf.GradientTape() if hooked else hvd.DistributedGradientTape(**options) as tape:
            loss = mean_error(y, w * x)
        optimizer.apply(tape.gradient(loss, [w]), [w])
        return loss

    return w, optimizer, step


@pytest.mark.contract
@pytest.mark.parametrize(
    ("labels", "size", "expected"),
    [(([0, 0], [6]), 2, 1), (([0, 6], [0]), 1, 3), (([6], []), 1, 3)],
)
def test_lockstep_counts_every_row_once(xla_when_slow, labels, size, expected):
    w, _, step = stepper(xla_when_slow, hooked=size == 2)
    for x, y in hvd.lockstep(batches(*rows(*labels), size=size)):
        step(x, y)
    assert_close(w.numpy(), expected)
    assert float(hvd.allreduce(OWN)) == 2, "The weights end with the loop."


@pytest.mark.parametrize("kind", ["numbers", "fixed batches", "dropped"])
def test_lockstep_with_other_elements(kind):
    (w, _, step), (x, y) = stepper(), rows([0, 6], [0])
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(1, drop_remainder=True)
    data = [(1.0, label) for label in y.ravel().tolist()] if kind == "numbers" else data
    for batch in hvd.lockstep(data, drop_remainder=kind == "dropped"):
        step(*batch)
    assert w.numpy() == (0 if kind == "dropped" else 3)


def test_an_idle_turn_leaves_no_trace_in_metrics_or_moving_statistics():
    norm, labels, losses = (
        keras.layers.BatchNormalization(),
        keras.metrics.Mean(),
        keras.metrics.Mean(),
    )
    norm.build([None, 1])
    for _, y in hvd.lockstep(batches(*rows([0, 6], [3]), size=1)):
        labels.update_state(y)
        losses.update_state(tf.reduce_mean(norm(y, training=True) + y))
    assert_close([hvd.metric_result(labels), hvd.metric_result(losses)], [3, 3])
    assert np.isfinite(norm.get_weights()).all()


def test_a_loop_over_files_equals_one_process(shared_folder):
    if RANK == 0:
        (shared_folder / "labels.txt").write_text("6\n")
    hvd.barrier()
    w, _, step = stepper()
    records = hvd.shard_files(shared_folder / "labels.txt", tf.data.TextLineDataset)
    for y in hvd.lockstep(records.batch(4).map(tf.strings.to_number)):
        step(1.0, y)
    assert_close(w.numpy(), 3)


@pytest.mark.contract
@pytest.mark.parametrize(("join", "expected"), [(hvd.join, 3), (lambda: horovod_join(), 1.5)])
def test_join(xla_when_slow, join, expected):
    w, _, step = stepper(xla_when_slow)
    for x, y in batches(*rows([0, 6], [0]), size=1):
        step(x, y)
    hvd.broadcast_variables([w], int(join()))
    assert_close(w.numpy(), expected)


def horovod_join():
    import hvdtape.tensorflow

    return hvdtape.tensorflow.join()


def test_an_average_of_integers_leaves_out_a_rank_that_has_joined(mode):
    if RANK == 0:
        found = mode(lambda: hvd.grouped_allreduce([7, tf.constant(2**62 + 1, tf.int64)]))()
        assert list(map(int, found)) == [7, 2**62 + 1]
    hvd.join()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("when", [0, 3])
def test_a_rate_that_one_rank_changes_stops_the_job_before_the_weights_part(
    xla_when_slow, hooked, when
):
    w, optimizer, step = stepper(xla_when_slow, hooked)
    with mismatch("learning rate|differ between ranks"):
        for index in range(5):
            if (index, RANK) == (when, 0):
                optimizer.learning_rate = 0.125
            step(*rows([1], [3]))
    assert index == max(when, 1)
    if when:
        hvd.assert_in_sync([w])


def test_rates_that_change_alike_or_are_broadcast_are_no_fault(mode):
    w, optimizer, step = stepper(mode)
    for index in range(6):
        if index in (2, 3) or RANK == 0:
            optimizer.learning_rate.assign(0.25 / 2 ** max(index - 1, 0))
        if index > 3:
            hvd.broadcast_variables(optimizer.variables)
        step(*rows([1], [3]))
    hvd.assert_in_sync([w])
    with mismatch("different learning rates"):
        optimizer.learning_rate = OWN
        step(*rows([1], [3]))


@pytest.mark.parametrize("broadcasts", [False, True])
def test_weights_must_be_equal_after_the_first_step(mode, broadcasts):
    w, _, step = stepper(mode)
    w.assign(OWN)
    step(*rows([1], [3]))
    if broadcasts:
        hvd.broadcast_variables([w])
    with silence() if broadcasts else mismatch("After 1 updates .* differ between ranks"):
        step(*rows([1], [3]))


def test_changed_gradients_are_not_summed_again(mode):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)

    def step(**switch):
        total = gradient(hvd.DistributedGradientTape(op=hvd.Sum), w, OWN)
        optimizer.apply([total / 2], [w], **switch)

    with pytest.raises(ValueError, match="would sum a changed copy again"):
        mode(step)()
    mode(step)(skip_gradients_aggregation=True)
    assert w.numpy() == -2


def test_op_is_the_second_argument():
    assert hvd.allreduce(RANK + 1.0, hvd.Sum) == hvd.grouped_allreduce([RANK + 1.0], "sum")[0] == 3
    with pytest.raises(ValueError, match="op=False cannot be used"):
        hvd.allreduce(1.0, False)
    with pytest.raises(ValueError, match="Pass True or False"):
        horovod.allreduce(1.0, None, hvd.Sum)


def test_metric_result_after_evaluate():
    class Count(keras.metrics.Sum):
        def update_state(self, y, prediction, sample_weight=None):
            super().update_state(tf.ones_like(y))

    model, data = prepared(metrics=[count := Count()], run_eagerly=True), rows([0, 1], [2, 3])
    model.evaluate(*data, verbose=0)
    assert hvd.metric_result(count) == count.result() == 4
    count.update_state(*data)
    assert hvd.metric_result(count) == 8
    count.reset_state()
    count.update_state(*data)
    assert hvd.metric_result(count) == 4


def halving():
    return keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)


def test_a_schedule_counts_batches_as_in_keras():
    model = prepared(optimizer=keras.optimizers.SGD(halving(), gradient_accumulation_steps=2))
    with silence():
        model.fit(*rows([1, 2] * 2, [3, 2] * 2), batch_size=1, **QUIET)
    assert_close(model.w.numpy(), 1 + 0.125)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"run_eagerly": True}, {}, {"jit_compile": True}])
@pytest.mark.parametrize(("sharded", "frequency"), [(False, None), (False, 2), (True, 2)])
def test_a_moving_average_counts_batches_as_in_keras(options, sharded, frequency):
    def train(data, size, wrap):
        optimizer = keras.optimizers.AdamW(
            halving(),
            gradient_accumulation_steps=3,
            use_ema=True,
            ema_momentum=0.5,
            ema_overwrite_frequency=frequency,
        )
        model = wrap(compiled(mlp(), optimizer, **options))
        model.fit(*data, size, **QUIET)
        return model.get_weights()

    data = regression(20)
    found = train(hvd.shard(data), 1, lambda m: hvd.distribute(m, shard_optimizer_state=sharded))
    assert_close(found, train(data, 2, lambda model: model), 1e-4)


@pytest.mark.parametrize(("module", "iterations"), [(horovod, 4), (hvd, 2)])
def test_what_iterations_counts_with_backward_passes_per_step(mode, module, iterations):
    w, optimizer = (
        weight(),
        module.DistributedOptimizer(keras.optimizers.SGD(halving()), backward_passes_per_step=2),
    )
    step = mode(lambda: optimizer.apply([tf.constant(OWN)], [w]))
    for _ in range(4):
        step()
    assert int(optimizer.iterations) == iterations
    assert_close(w.numpy(), -4 * (0.25 + 0.0625 if module is horovod else 0.5 + 0.25))


def test_the_average_of_logs_goes_by_rows():
    optimizer = horovod.DistributedOptimizer(keras.optimizers.SGD(0.0))
    model, data = compiled(Scalar(), optimizer, run_eagerly=True), rows([0, 0], [6])
    callbacks = [horovod.callbacks.MetricAverageCallback()]
    history = model.fit(*data, validation_data=data, callbacks=callbacks, **QUIET).history
    assert_close(history, {"loss": [12], "val_loss": [12]})


def test_repeated_ids_on_one_rank_give_the_dense_result(any_mode):
    def train(optimizer, convert):
        table = weight(column([1, 2, 3]))

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, [2, 0, 2]) * column([1, 2, 3]))
            optimizer.apply([convert(tape.gradient(loss, table))], [table])

        any_mode(step)()
        return table.numpy()

    with process_set([0]) as first, process_set([1]) as second:
        hooked = hvd.DistributedOptimizer(
            keras.optimizers.Adagrad(1.0), process_set=[first, second][RANK]
        )
        found = train(hooked, lambda sparse: sparse)
    assert_close(found, train(keras.optimizers.Adagrad(1.0), tf.convert_to_tensor))


@pytest.mark.parametrize(
    "collective", [hvd.allreduce, hvd.broadcast, lambda x: hvd.allgather(x)[:2]]
)
def test_a_collective_in_a_loop_under_xla_keeps_its_shape(collective):
    def step(x):
        total = tf.zeros_like(x)
        for index in tf.range(3):
            total += collective(x * tf.cast(index, tf.float32))
        return total

    x, compiled_step = tf.fill([2, 3], OWN), hvd.function(step, jit_compile=True)
    assert_close(compiled_step(x), step(x))
    assert compiled_step.get_concrete_function(x).output_shapes == [2, 3]


@pytest.mark.parametrize("option", ["shard_optimizer_state", "sparse_as_dense", "verify"])
def test_a_switch_takes_no_text(option):
    with pytest.raises(ValueError, match=f"{option}='no' cannot be used"):
        hvd.distribute(compiled(Scalar()), **{option: "no"})


def test_a_second_init_does_not_ignore_its_communicator():
    hvd.init(comm=[0, 1])
    with pytest.raises(ValueError, match="has run with other ranks"):
        hvd.init(comm=[RANK])
