"""A backup that is not whole is never used, and one that cannot be written ends the job."""

import tempfile
import threading
from pathlib import Path

import keras
import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import hvdtape as hvd
from hvdtape._recovery.backups.files import BackupFiles
from hvdtape._recovery.backups.storage import Folder
from tests.recovery.damage import DAMAGES, FILES, contents, newest
from tests.support.models import KERAS, assert_close, compiled, dense, mlp, regression
from tests.support.moments import At, Counting, Crash, InValidation, crash, terminate
from tests.support.world import RANK, logged, many_draws, updates_of

QUIET = {"verbose": 0, "shuffle": False, "batch_size": 2}
stock, optimizers = keras.callbacks, keras.optimizers
LAYERS = {
    "dropout": lambda: keras.layers.Dropout(0.3, seed=1),
    "batch norm": keras.layers.BatchNormalization,
    "LoRA": lambda: dense(6, 3, lora_rank=2),
}
EMA = {"use_ema": True, "ema_momentum": 0.5}
OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.05, 0.9, **EMA),
    "accumulating": lambda: optimizers.AdamW(0.05, gradient_accumulation_steps=2, **EMA),
    "loss scale": lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(0.01, **EMA), 8.0, 2),
    "summing": lambda: hvd.DistributedOptimizer(
        optimizers.SGD(0.05, **EMA), backward_passes_per_step=2
    ),
    "PowerSGD": lambda: hvd.DistributedOptimizer(
        optimizers.SGD(0.05, **EMA), compression=hvd.Compression.powersgd(1, start_step=1)
    ),
}
CALLBACKS = {
    "halving": lambda: stock.LearningRateScheduler(lambda epoch, rate: rate / 2),
    "plateau": lambda: stock.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=10),
    "swap": lambda: stock.SwapEMAWeights(swap_on_epoch=True),
    "own": Counting,
}
if KERAS >= (3, 11):  # Before, it resets its best value by itself.
    CALLBACKS["stop"] = lambda: stock.EarlyStopping(
        patience=2, min_delta=10, restore_best_weights=True
    )
EPOCHS = st.integers(0, 2)
ACTIONS = st.sampled_from([terminate, crash])
JOBS = st.fixed_dictionaries(
    {
        "layer": st.sampled_from(list(LAYERS)),
        "optimizer": st.sampled_from(list(OPTIMIZERS)),
        "callbacks": st.lists(st.sampled_from(list(CALLBACKS)), max_size=3, unique=True),
        "rank 0 alone": st.booleans(),
        "eager": st.booleans(),
        "save_freq": st.sampled_from(["epoch", 1, 2]),
        "double": st.booleans(),
    }
)
FAULTS = st.builds(At, ACTIONS, EPOCHS, st.sampled_from([0, 1, 2, None])) | st.builds(
    InValidation, ACTIONS, EPOCHS
)


def backup_in(folder, double=False, **options):
    callback = stock.BackupAndRestore(str(folder), **options)
    callback.double_checkpoint = double  # Keras 3.5 has no such argument.
    return callback


def train(job, folder, *faults, seed=0):
    keras.utils.set_random_seed(seed)
    model = mlp(seed, middle=LAYERS[job["layer"]]())
    options = {"run_eagerly": job["eager"], "metrics": ["mae"]}
    hvd.distribute(compiled(model, OPTIMIZERS[job["optimizer"]](), **options))
    names = [] if RANK and job["rank 0 alone"] else job["callbacks"]
    backup = backup_in(folder, job["double"], save_freq=job["save_freq"], delete_checkpoint=False)
    callbacks = [*(CALLBACKS[name]() for name in names), backup, *faults]
    data = regression(6, RANK)
    history = model.fit(*data, epochs=4, validation_data=data, callbacks=callbacks, **QUIET)
    logs = [{k: v[i] for k, v in history.history.items()} for i in range(len(history.epoch))]
    state = [updates_of(model.optimizer), [weight.ravel() for weight in model.get_weights()]]
    return state, dict(zip(history.epoch, logs, strict=True))


@pytest.mark.parametrize("examples", [2, many_draws(10)])
def test_any_run_ends_as_the_unbroken_one_or_is_refused_with_the_files_name(examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # A rank cannot shrink an example alone.
        suppress_health_check=list(HealthCheck),
    )
    @given(JOBS, FAULTS, st.sampled_from([None, *DAMAGES]), st.sampled_from(FILES))
    def check(job, fault, damage, name):
        note(f"{fault.action.__name__} at {fault.moment}")
        with tempfile.TemporaryDirectory() as root:
            folder, other = Path(root, "broken"), Path(root, "unbroken")
            expected, expected_logs = train(job, other)
            with pytest.raises((Crash, SystemExit)):
                train(job, folder, fault)
            has_backup = hvd.broadcast_object(newest(folder) is not None)
            has_another = hvd.broadcast_object(len(list(folder.glob("*.json"))) > 1)
            named = hvd.broadcast_object(has_backup and RANK == 0 and newest(folder).stem)
            if has_backup and damage and RANK == 0:
                DAMAGES[damage](newest(folder, name), newest(other, name))
            before = contents(folder)
            try:
                found, logs = train(job, folder, seed=5 * has_backup)
            except OSError as error:
                assert (bool(damage), has_another) == (True, False), error
                assert named in str(error)
                assert contents(folder) == before
            else:
                assert_close(found, expected, 1e-3)
                assert_close(logs, {epoch: expected_logs[epoch] for epoch in logs}, 1e-4)

    check()


def fit(*callbacks, epochs=2, seed=0):
    model = hvd.distribute(compiled(mlp(seed), run_eagerly=True))
    model.fit(*regression(4, RANK), epochs=epochs, callbacks=list(callbacks), **QUIET)
    return model


def test_with_no_weights_every_rank_raises_and_nothing_is_touched(tmp_path):
    log = tmp_path / "log.csv"
    fit(backup_in(tmp_path, delete_checkpoint=False), stock.CSVLogger(log))
    if RANK == 0:
        newest(tmp_path, "weights.h5").unlink()
    before = contents(tmp_path)
    with pytest.raises(OSError, match=r"weights\.h5 is missing.*Put back a good copy"):
        fit(backup_in(tmp_path), stock.CSVLogger(log), epochs=3)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_double_checkpoint_falls_back_with_a_warning(tmp_path):
    fit(backup_in(tmp_path, double=True, delete_checkpoint=False))
    if RANK == 0:
        DAMAGES["zeroed"](newest(tmp_path, "weights.h5"), None)
    with logged() as messages:
        resumed = fit(backup_in(tmp_path, double=True), epochs=3, seed=5)
    assert resumed.history.epoch == [1, 2]
    assert_close(resumed.get_weights(), fit(epochs=3).get_weights())
    assert ["weights.h5 does not match" in m for m in messages] == [True] * (RANK == 0)


def test_a_backup_of_another_model_is_refused_on_every_rank(tmp_path):
    fit(backup_in(tmp_path, delete_checkpoint=False))
    model = hvd.distribute(compiled(mlp(middle=dense(3, 0)), run_eagerly=True))
    with pytest.raises(ValueError, match="does not fit this model"):
        model.fit(*regression(4), epochs=3, callbacks=[backup_in(tmp_path)], **QUIET)


def test_a_folder_that_cannot_be_written_is_reported_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"No backup can be written to .*file/backup"):
        fit(backup_in(tmp_path / "file" / "backup"), At(crash, 0, 0))


@pytest.mark.parametrize("epochs", [1, 50])
def test_a_full_disk_ends_the_job_on_every_rank(tmp_path, monkeypatch, epochs):
    def on_a_full_disk(folder, name, mode):
        return (
            Path("/dev/full").open("wb") if name.endswith(".h5") else stock_open(folder, name, mode)
        )

    stock_open = Folder._open
    monkeypatch.setattr(Folder, "_open", on_a_full_disk)
    with pytest.raises(OSError, match="The disk is full"):
        fit(backup_in(tmp_path), At(crash, 2), epochs=epochs)


@pytest.mark.slow
def test_training_goes_on_while_the_file_is_written(tmp_path, monkeypatch):
    has_trained, write, waits = threading.Event(), BackupFiles.write, []

    def write_late(*arguments):
        waits.append(has_trained.wait(60))
        write(*arguments)

    def go_on_and_crash(model):
        has_trained.set()
        crash(model)

    monkeypatch.setattr(BackupFiles, "write", write_late)
    with pytest.raises(Crash):
        fit(backup_in(tmp_path), At(go_on_and_crash, 1, 1))
    assert waits == [True] * (RANK == 0)
    assert_close(fit(backup_in(tmp_path), seed=5).get_weights(), fit().get_weights())
