"""A run that is stopped and resumed from its backup ends as the unbroken run does."""

import contextlib
import gc
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.recovery import released_backups
from tests.recovery.damage import record_of
from tests.support import jobs
from tests.support.models import (
    KERAS,
    assert_close,
    assert_same_weights,
    compiled,
    dense,
    mlp,
    regression,
    with_step,
)
from tests.support.moments import At, Counting, Crash, InValidation, Signalling, crash, terminate
from tests.support.world import RANK, SIZE, slow, two_ranks, updates_of

QUIET = {"verbose": 0, "shuffle": False, "batch_size": 2}
stock = keras.callbacks


@pytest.mark.slow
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
        metadata = record_of(tmp_path / "backup")
        assert (metadata["epoch"], metadata["batch"]) == ((1, 2) if fault.moment[1] else (3, 0))
    assert_same_weights(train(backup(), seed=5), train())
    assert not (tmp_path / "backup").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dataset", "dataset of unknown length", "arrays"])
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
    resumed = train(backup)
    # Alone and with no backup, Keras itself would shuffle the arrays.
    assert_same_weights(resumed, train(backup) if (SIZE, kind) == (1, "arrays") else train())


@pytest.mark.parametrize("verify", [True, False])
def test_an_older_backup_with_another_number_of_steps_is_refused_or_starts_again(tmp_path, verify):
    model = hvd.distribute(compiled(mlp(), run_eagerly=True), verify=verify)
    model.save_weights(tmp_path / "latest.weights.h5")
    np.savez(tmp_path / "hvdtape_state.npz")
    record = {"hvdtape_format": 2, "epoch": 0, "batch": 2, "ranks": SIZE, "steps": 7}
    (tmp_path / "training_metadata.json").write_text(json.dumps(record))
    refusal = pytest.raises(ValueError, match="epoch 1 starts again")
    with refusal if verify else contextlib.nullcontext():
        model.fit(*regression(6, RANK), callbacks=[stock.BackupAndRestore(str(tmp_path))], **QUIET)
    assert updates_of(model.optimizer) == (0 if verify else 3)


@pytest.mark.slow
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
        metadata = record_of(tmp_path / "backup")
        assert metadata["batch"] == 2 + (SIZE > 1)
    assert_same_weights(train(id, backup), train(id))


@pytest.mark.slow
def test_a_resumed_epoch_logs_all_of_its_batches(tmp_path):
    def train(*more):
        model = hvd.distribute(compiled(mlp(), metrics=["mae"]))
        callbacks = [stock.BackupAndRestore(str(tmp_path / "backup"), save_freq=2), *more]
        return model.fit(*regression(8, RANK), epochs=2, callbacks=callbacks, **QUIET).history

    with pytest.raises(Crash):
        train(At(crash, 0, 2))
    gc.collect()
    assert_close(train(), train())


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


def resumed_and_unbroken(folder, train, fault, **options):
    """`train(callbacks, seed)` makes a new model each time, as a new process would."""

    def backup():
        return stock.BackupAndRestore(str(folder / "backup"), **options)

    with pytest.raises((Crash, SystemExit)):
        train([backup(), fault], seed=0)
    return train([backup()], seed=5), train([], seed=0)


def eager(model, optimizer=None, **options):
    return hvd.distribute(compiled(model, optimizer, run_eagerly=True, **options))


class Forgetful(keras.layers.Layer):
    """Its file has no `gain`, and loading that resets `shift`."""

    def build(self, shape):
        self.shift, self.gain = self.add_weight((), "zeros"), self.add_weight((), "ones")

    def call(self, x):
        return x * self.gain + self.shift

    def save_own_variables(self, store):
        store["0"] = self.shift

    def load_own_variables(self, store):
        self.shift.assign(0.0)


class Remembering(keras.layers.Layer):
    """As a stateful RNN does, it carries something from one of its rank's batches to the next."""

    def build(self, shape):
        self.last = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        result = x + self.last
        self.last.assign(keras.ops.mean(x))
        return result


@pytest.mark.slow
@pytest.mark.parametrize("layer", [lambda: dense(4, 3, lora_rank=4), Forgetful, Remembering])
def test_what_keras_weights_file_loses_is_kept(tmp_path, layer):
    def train(callbacks, seed):
        keras.utils.set_random_seed(seed)
        model = eager(mlp(seed, middle=layer()), keras.optimizers.SGD(0.1, 0.9))
        hvd.distribute(model, verify=layer is not Remembering)
        model.fit(*regression(4, RANK), epochs=2, callbacks=callbacks, **QUIET)
        return model

    assert_same_weights(*resumed_and_unbroken(tmp_path, train, At(terminate, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, None])
def test_a_schedule_acts_once_in_each_epoch(tmp_path, batch):
    def train(callbacks, seed):
        model = eager(mlp(seed))
        halve = stock.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model.fit(*regression(4, RANK), epochs=3, callbacks=[halve, *callbacks], **QUIET)
        return model

    resumed, unbroken = resumed_and_unbroken(tmp_path, train, At(terminate, 1, batch))
    assert_close(resumed.optimizer.learning_rate.numpy(), 0.1 / 8)
    assert_same_weights(resumed, unbroken)


@pytest.mark.slow
def test_a_fit_that_had_decided_to_stop_stays_stopped(tmp_path):
    def train(callbacks, seed, epochs=5):
        model, data = eager(mlp(seed)), regression(2, RANK)
        early = stock.EarlyStopping(patience=1, min_delta=10, restore_best_weights=True)
        model.fit(
            *data, epochs=epochs, validation_data=data, callbacks=[early, *callbacks], **QUIET
        )
        return model

    fault = InValidation(terminate, 1)
    resumed, unbroken = resumed_and_unbroken(tmp_path, train, fault, delete_checkpoint=False)
    assert updates_of(resumed.optimizer) == updates_of(unbroken.optimizer) == 2
    assert_same_weights(resumed, unbroken)
    longer = train([stock.BackupAndRestore(str(tmp_path / "backup"))], seed=0, epochs=6)
    assert longer.history.epoch[0] == 2


@pytest.mark.slow
def test_a_users_callback_keeps_its_state_and_sees_each_batch_once(tmp_path):
    def train(callbacks, seed):
        model, counting = eager(mlp(seed)), Counting()
        watch = stock.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
        log = stock.CSVLogger(tmp_path / f"{bool(callbacks)}.csv")
        given = [counting, watch, log, *callbacks]
        model.fit(*regression(6, RANK), epochs=3, callbacks=given, **QUIET)
        return [counting.state["batches"], counting.state[7][0], model.get_weights()]

    seen = []
    assert_close(*resumed_and_unbroken(tmp_path, train, At(terminate, 1, 1)))
    assert seen == [0, 1, 2] * 6
    if RANK == 0:
        logs = [np.loadtxt(path, str, delimiter=",")[1:, :2] for path in tmp_path.glob("*.csv")]
        assert_close(*(log.astype(float) for log in logs))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"get_training_state": list}, "Odd has only one of"),
        ({"get_training_state": lambda _: {1}, "set_training_state": id}, "Odd.* returned a set"),
    ],
)
def test_a_state_that_cannot_be_kept_is_refused_before_the_first_step(tmp_path, methods, message):
    model = eager(mlp())
    callbacks = [type("Odd", (stock.Callback,), methods)(), stock.BackupAndRestore(str(tmp_path))]
    with pytest.raises(TypeError, match=message):
        model.fit(*regression(2), callbacks=callbacks, **QUIET)
    assert updates_of(model.optimizer) == 0


@pytest.mark.parametrize("left", ["no epoch", "no batch"])
def test_a_resume_that_leaves_no_step_gives_all_ranks_the_state(tmp_path, left):
    def train(seed, rows, *callbacks):
        model = eager(mlp(seed), keras.optimizers.SGD(0.1, 0.9))
        data = (regression(2, RANK + row) for row in range(rows))
        model.fit(data, callbacks=[backup, *callbacks], verbose=0, shuffle=False)
        return model

    backup = stock.BackupAndRestore(str(tmp_path))
    with pytest.raises(SystemExit):
        train(0, 4, At(terminate, 0, 2 if left == "no batch" else None))
    model = train(1 + RANK, 3)
    assert updates_of(model.optimizer) == (3 if left == "no batch" else 4)
    hvd.assert_in_sync([*model.weights, *model.optimizer.variables])


@pytest.mark.slow
def test_local_variables_that_only_a_tape_names_resume_with_their_window(tmp_path):
    def train(callbacks, seed):
        def make_tape():
            return hvd.PartialDistributedGradientTape(local_layers=model.layers[-1])

        model = compiled(mlp(seed, with_step(make_tape)), keras.optimizers.SGD(0.1, 0.9))
        hvd.distribute(model, backward_passes_per_step=2)
        model.fit(*regression(6, RANK), epochs=2, callbacks=callbacks, **QUIET)
        return model

    assert_same_weights(*resumed_and_unbroken(tmp_path, train, At(terminate, 0)))


@two_ranks
@pytest.mark.parametrize("version", [slow(2), 3, 4])
def test_a_stored_backup_of_two_ranks_resumes(tmp_path, version):
    shutil.copytree(jobs.ROOT / "tests/recovery/stored" / f"format_{version}", tmp_path / "backup")
    backup = stock.BackupAndRestore(str(tmp_path / "backup"))
    resumed = released_backups.train_on_two_ranks(backup, seed=5)
    assert_close(resumed, released_backups.train_on_two_ranks(), 1e-4)
