import keras
import numpy as np
import pytest

import hvdtape as hvd
from tests.support.models import (
    Scalar,
    assert_close,
    assert_same_weights,
    compiled,
    mlp,
    regression,
)
from tests.support.moments import At, Signalling
from tests.support.world import LAST, OWN, RANK, SIZE, several_ranks, sgd, slow, updates_of

QUIET = {"verbose": 0, "shuffle": False, "batch_size": 2}
stock = keras.callbacks


def stop(model):
    model.stop_training = True


@pytest.mark.parametrize(("batch", "updates"), [(None, 8), (1, 6)])
def test_one_rank_stops_all(batch, updates):
    model = hvd.distribute(compiled(mlp(RANK)))
    callbacks = [At(stop, 1, batch)] * (RANK == 0)
    history = model.fit(*regression(8, RANK), epochs=5, callbacks=callbacks, **QUIET)
    assert (history.epoch, updates_of(model.optimizer)) == ([0, 1], updates)
    hvd.assert_in_sync(model.weights)


def test_a_stop_that_no_callback_announced_comes_one_step_later():
    model = hvd.distribute(compiled(mlp(RANK, Signalling), run_eagerly=True))
    model.action = stop
    history = model.fit(*regression(12, RANK), epochs=2, **QUIET)
    assert (history.epoch, updates_of(model.optimizer)) == ([0], 2 + (SIZE > 1))
    hvd.assert_in_sync(model.weights)


@pytest.mark.parametrize("everywhere", [slow(True), False])
@pytest.mark.slow
def test_plateaus_lead_to_the_one_process_decision(everywhere):
    def callbacks():
        return [
            stock.ReduceLROnPlateau(patience=1, min_delta=10),
            stock.EarlyStopping(patience=3, min_delta=10, restore_best_weights=True),
        ]

    model, reference = hvd.distribute(compiled(mlp(RANK))), compiled(mlp())
    data, options = regression(2 * SIZE), {"epochs": 9, "verbose": 0}
    expected = reference.fit(*data, validation_data=data, callbacks=callbacks(), **options)
    own, given = hvd.shard(data), callbacks() if everywhere or RANK == 0 else []
    found = model.fit(*own, validation_data=own, callbacks=given, **options)
    assert len(expected.epoch) == 4
    assert_close(found.history["val_loss"], expected.history["val_loss"])
    assert_same_weights(model, reference)


def test_a_nan_on_one_rank_terminates_all():
    x, y = regression(8, RANK)
    y[3] = np.nan if LAST else 0
    model = hvd.distribute(compiled(mlp(), keras.optimizers.LossScaleOptimizer(sgd())))
    history = model.fit(x, y, epochs=3, callbacks=[stock.TerminateOnNaN()], **QUIET)
    assert (history.epoch, updates_of(model.optimizer)) == ([0], 1)


def test_one_rank_writes_and_shows_progress(tmp_path, capsys):
    callbacks = [
        stock.ModelCheckpoint(tmp_path / "model.keras"),
        stock.CSVLogger(tmp_path / "log.csv"),
        stock.TensorBoard(tmp_path / "board"),
        stock.BackupAndRestore(str(tmp_path / "backup"), delete_checkpoint=False),
    ]
    hvd.distribute(compiled(mlp())).fit(*regression(4, RANK), callbacks=callbacks)
    assert len(list(tmp_path.iterdir())) == 4 * (RANK == 0)
    assert ("loss" in capsys.readouterr().out) == (RANK == 0)


def test_rank_0_alone_may_validate_or_evaluate_in_a_callback():
    model, data, losses = hvd.distribute(compiled(mlp())), regression(4, RANK), []
    extra = At(lambda model: losses.append(model.evaluate(*data, verbose=0)), 1)
    options = {"validation_data": data, "callbacks": [extra]} if RANK == 0 else {}
    history = model.fit(*data, epochs=2, **options, **QUIET).history
    assert_close(losses, history.get("val_loss", [])[1:])
    assert len(losses) == (RANK == 0)


def test_horovods_callbacks_resume_momentum_that_rank_0_alone_has(tmp_path):
    def fit(model, data, *callbacks, **options):
        model.fit(*data, callbacks=list(callbacks), verbose=0, **options)
        return model

    def schedule():
        return hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, momentum_correction=True)

    data, path = regression(2 * SIZE), tmp_path / "model.keras"
    reference = fit(compiled(mlp(), keras.optimizers.SGD(0.05, 0.9), run_eagerly=True), data)
    reference.save(path)
    hooked = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9))
    model = compiled(mlp(RANK), hooked) if RANK else hvd.load_model(path)
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    fit(model, hvd.shard(data), broadcast, schedule(), initial_epoch=2, epochs=3)
    reference.optimizer.learning_rate = 0.025
    for velocity in reference.optimizer.momentums:
        velocity.assign(velocity / 2)
    assert_same_weights(model, fit(reference, data))


def test_a_best_model_with_a_wrong_ending_is_refused_before_the_first_step(tmp_path):
    model, best = compiled(mlp()), hvd.callbacks.BestModelCheckpoint(filepath=tmp_path / "best.txt")
    with pytest.raises(ValueError, match="must end in"):
        model.fit(*regression(2), callbacks=[best], verbose=0)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_a_horovod_script_equals_one_process(tmp_path, jit_compile):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model = compiled(mlp(SIZE - 1 - RANK), optimizer, jit_compile=jit_compile)
    best = hvd.callbacks.BestModelCheckpoint()
    best.filepath = tmp_path / "best.keras"
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(SIZE - 1),
        hvd.callbacks.MetricAverageCallback(),
        *[best] * (RANK == 0),
    ]
    data, reference, options = regression(2 * SIZE), compiled(mlp()), {"epochs": 2, "verbose": 0}
    own = hvd.shard(data)
    found = model.fit(*own, validation_data=own, callbacks=callbacks, **options)
    assert_close(found.history, reference.fit(*data, validation_data=data, **options).history)
    assert_same_weights(model, reference)
    if RANK == 0:  # As such scripts do, on one rank alone.
        assert_close(model.evaluate(*data, verbose=0), reference.evaluate(*data, verbose=0))
        assert_same_weights(keras.saving.load_model(best.filepath), reference)


@pytest.mark.parametrize("correction", [True, slow(False)])
def test_warmup_and_schedule(correction):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, 0.5))
    model = compiled(Scalar(), optimizer, loss=lambda _, prediction: prediction)
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(1.0, 1, correction),
        hvd.callbacks.LearningRateScheduleCallback(1.0, 0.1, 1, momentum_correction=correction),
    ]
    ones = np.ones((2 if RANK else 4, 1))  # The others are idle in each epoch's second step.
    history = model.fit(ones, ones, epochs=3, callbacks=callbacks, **QUIET).history
    w, velocity, previous = 0.0, 0.0, 1.0
    for rate in ((1 + (SIZE - 1) / 2) / SIZE, 1, 1, 1, 0.1, 0.1):
        velocity = velocity * 0.5 * (rate / previous if correction else 1) - rate
        w, previous = w + velocity, rate
    assert_close([model.w.numpy(), history["lr"]], [w, [1, 1, 0.1]])


def test_the_broadcast_callback_leaves_local_variables_alone():
    model = Scalar(OWN)
    optimizer = hvd.DistributedOptimizer(sgd())
    optimizer.register_local_var(model.w)
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[model.w])
    compiled(model, optimizer, loss=lambda _, prediction: prediction)
    model.fit(np.full((1, 1), OWN * 3), np.ones((1, 1)), callbacks=[callback], **QUIET)
    assert_close(model.w.numpy(), -2 * OWN)


@pytest.mark.slow
@several_ranks
@pytest.mark.parametrize(("holder", "on_epoch"), [slow(0, False), (SIZE - 1, True)])
def test_ema_weights_that_one_rank_swaps_are_validated_by_all(holder, on_epoch):
    def made():
        optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        return compiled(mlp(), optimizer, run_eagerly=True)

    model, reference, data = hvd.distribute(made()), made(), regression(2 * SIZE)
    own, options = hvd.shard(data), {"epochs": 3, "verbose": 0}
    swap = [stock.SwapEMAWeights(on_epoch)]
    expected = reference.fit(*data, validation_data=data, callbacks=swap, **options)
    swap = [stock.SwapEMAWeights(on_epoch)] * (holder == RANK)
    found = model.fit(*own, validation_data=own, callbacks=swap, **options)
    assert_close(found.history, expected.history, 1e-5)
    assert_same_weights(model, reference, 1e-5)
