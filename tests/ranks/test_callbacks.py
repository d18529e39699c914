import gc
import json
import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.models import (
    KERAS,
    Scalar,
    assert_close,
    assert_same_weights,
    compiled,
    mlp,
    regression,
    with_step,
)
from tests.ranks.world import LAST, OWN, RANK, SIZE, logged, sgd, slow, updates_of

QUIET = {"verbose": 0, "shuffle": False, "batch_size": 2}
stock = keras.callbacks


class At(stock.Callback):
    """Runs `action(model)` at the end of one epoch, or of one of its batches."""

    def __init__(self, action, epoch, batch=None):
        super().__init__()
        self.action, self.moment = action, (epoch, batch)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if self.moment == (self.epoch, batch):
            self.action(self.model)

    def on_epoch_end(self, epoch, logs=None):
        self.on_train_batch_end(None)


def stop(model):
    model.stop_training = True


@pytest.mark.parametrize(("batch", "updates"), [(None, 8), (1, 6)])
def test_one_rank_stops_all(batch, updates):
    model = hvd.distribute(compiled(mlp(RANK)))
    callbacks = [At(stop, 1, batch)] * (RANK == 0)
    history = model.fit(*regression(8, RANK), epochs=5, callbacks=callbacks, **QUIET)
    assert (history.epoch, updates_of(model.optimizer)) == ([0, 1], updates)
    hvd.assert_in_sync(model.weights)


class Signalling(keras.Model):
    """Has the last rank do something in its second step, which no callback gives away."""

    def train_step(self, data):
        if LAST and updates_of(self.optimizer) == 1:
            self.action(self)
        return super().train_step(data)


def test_a_stop_that_no_callback_announced_comes_one_step_later():
    model = hvd.distribute(compiled(mlp(RANK, Signalling), run_eagerly=True))
    model.action = stop
    history = model.fit(*regression(12, RANK), epochs=2, **QUIET)
    assert (history.epoch, updates_of(model.optimizer)) == ([0], 2 + (SIZE > 1))
    hvd.assert_in_sync(model.weights)


@pytest.mark.parametrize("everywhere", [slow(True), False])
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


@pytest.mark.skipif(KERAS < (3, 11), reason="EarlyStopping resets its best value by itself")
def test_a_backup_holds_what_the_callbacks_have_learnt(tmp_path):
    def train(*more):
        callbacks = [
            stock.ReduceLROnPlateau("loss", patience=2, min_delta=10),
            stock.EarlyStopping("loss", patience=3, min_delta=10, restore_best_weights=True),
            stock.BackupAndRestore(str(tmp_path / "backup")),
        ]
        model = hvd.distribute(compiled(mlp()))
        history = model.fit(*regression(2, RANK), epochs=9, callbacks=[*callbacks, *more], **QUIET)
        return model, history.epoch[-1], float(model.optimizer.learning_rate)

    with pytest.raises(Crash):
        train(At(crash, epoch=2))
    (model, *found), (reference, *expected) = train(), train()
    assert found == expected
    assert expected[0] == 3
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


class Crash(Exception):
    pass


def crash(_):
    raise Crash


def terminate(_):
    if LAST:
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("fault", "error", "save_freq", "window"),
    [
        slow(At(crash, 1, 1), Crash, "epoch", {"backward_passes_per_step": 2}),
        (At(crash, 2, 1), Crash, 2, {}),
        slow(At(terminate, 1, 1), SystemExit, "epoch", {}),
        slow(At(terminate, 2), SystemExit, "epoch", {}),
    ],
    ids=["crash", "crash with batch backups", "sigterm", "sigterm at the end"],
)
def test_resuming_ends_with_the_weights_of_an_unbroken_run(
    tmp_path, fault, error, save_freq, window
):
    def train(*callbacks, seed=0):
        optimizer = keras.optimizers.SGD(
            0.1, 0.9, gradient_accumulation_steps=None if window else 2
        )
        model = compiled(mlp(seed, middle=keras.layers.Dropout(0.3, seed=RANK)), optimizer)
        hvd.distribute(model, **window)
        model.fit(*regression(6, RANK), epochs=3, callbacks=list(callbacks), **QUIET)
        return model

    def backup():  # Each rank has a folder of its own, so only rank 0 can see the files.
        return stock.BackupAndRestore(str(tmp_path / "backup"), save_freq=save_freq)

    with pytest.raises(error):
        train(backup(), fault)
    gc.collect()  # The error's frames hold a tf.data iterator, which is slow to free once old.
    if error is SystemExit and RANK == 0:
        metadata = json.loads((tmp_path / "backup" / "training_metadata.json").read_text())
        assert (metadata["epoch"], metadata["batch"]) == ((1, 2) if fault.moment[1] else (3, 0))
    assert_same_weights(train(backup(), seed=5), train())
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("kind", ["dataset", slow("dataset of unknown length"), slow("arrays")])
def test_a_shuffled_epoch_resumes_in_its_order(tmp_path, kind):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        data, options = regression(6, RANK), {"batch_size": 2}
        if kind != "arrays":
            rows = tf.data.Dataset.from_tensor_slices(data).shuffle(6, seed=1).batch(2)
            data, options = [rows if kind == "dataset" else rows.filter(lambda *_: True)], {}
        model = hvd.distribute(compiled(mlp(), run_eagerly=True))
        model.fit(*data, epochs=3, callbacks=list(callbacks), verbose=0, **options)
        return model

    backup = stock.BackupAndRestore(str(tmp_path / "backup"), save_freq=1)
    with pytest.raises(Crash):
        train(backup, At(crash, 2, 1))
    gc.collect()
    assert_same_weights(train(backup), train())


def test_on_another_number_of_ranks_the_epoch_starts_again(tmp_path):
    def train(*callbacks):
        model = hvd.distribute(compiled(mlp(), run_eagerly=True))
        model.fit(*regression(6, RANK), callbacks=[backup, *callbacks], **QUIET)
        return model

    backup = stock.BackupAndRestore(str(tmp_path), save_freq=1)
    with pytest.raises(Crash):
        train(At(crash, 0, 2))
    gc.collect()
    if RANK == 0:
        file = tmp_path / "training_metadata.json"
        metadata = json.loads(file.read_text())
        assert (metadata["batch"], metadata["ranks"]) == (2, SIZE)
        file.write_text(json.dumps(metadata | {"ranks": SIZE + 1}))
    with logged() as messages:
        assert updates_of(train().optimizer) == 2 + 3
    assert any("epoch 1 starts again" in message for message in messages) == (RANK == 0)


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


def test_a_sigterm_that_travels_a_step_ahead_loses_nothing(tmp_path):
    def train(action, *callbacks):
        model = hvd.distribute(compiled(mlp(kind=Signalling), run_eagerly=True))
        model.action = action
        model.fit(*regression(10, RANK), callbacks=callbacks, **QUIET)
        return model

    backup = stock.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(SystemExit):
        train(terminate, backup)
    gc.collect()
    if RANK == 0:
        metadata = json.loads((tmp_path / "backup" / "training_metadata.json").read_text())
        assert metadata["batch"] == 2 + (SIZE > 1)
    assert_same_weights(train(id, backup), train(id))


def test_a_resumed_epoch_logs_all_of_its_batches(tmp_path):
    def train(*more):
        model = hvd.distribute(compiled(mlp(), metrics=["mae"]))
        callbacks = [stock.BackupAndRestore(str(tmp_path / "backup"), save_freq=2), *more]
        return model.fit(*regression(8, RANK), epochs=2, callbacks=callbacks, **QUIET).history

    with pytest.raises(Crash):
        train(At(crash, 0, 2))
    gc.collect()
    assert_close(train(), train())


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_a_horovod_script_equals_one_process(tmp_path, jit_compile):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), name="x", groups=2)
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
def test_a_backup_holds_a_models_second_optimizer(tmp_path):
    def apply(model, gradients):
        model.second.apply(gradients, model.trainable_variables)

    def train(epochs, *callbacks):
        model = compiled(mlp(kind=with_step(apply=apply)))
        model.second = keras.optimizers.SGD(0.1, 0.9)
        hvd.distribute(model).fit(*regression(4, RANK), epochs=epochs, callbacks=callbacks, **QUIET)
        return model

    backup = stock.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
    train(1, backup)
    assert_same_weights(train(2, backup), train(2))
