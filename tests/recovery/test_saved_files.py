import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.recovery import released_backups
from tests.recovery.damage import DAMAGES
from tests.support import jobs
from tests.support.models import assert_same_weights, compiled, mlp, regression

QUIET = {"verbose": 0, "shuffle": False, "batch_size": 2}
OPEN_WITHOUT_HVDTAPE = """
import glob, sys
sys.modules["hvdtape"] = sys.modules["horovod"] = None
import keras, numpy as np, tensorflow as tf
folder = sys.argv[1]
expected = list(np.load(f"{folder}/expected.npz").values())
model = keras.saving.load_model(f"{folder}/model.keras")
variables = model.weights + model.optimizer.variables
for load in (
    lambda: None,
    lambda: model.load_weights(f"{folder}/model.weights.h5"),
    lambda: model.load_weights(*glob.glob(f"{folder}/backup/*.weights.h5")),
    lambda: tf.train.Checkpoint(model=model).read(f"{folder}/checkpoint"),
):
    load()
    for variable, value in zip(variables, expected, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
        variable.assign(np.zeros_like(value))
exported = tf.saved_model.load(f"{folder}/export")
assert exported.serve(tf.ones([1, 4])).shape == (1, 1)
"""


@pytest.fixture(autouse=True)
def world_of_one():
    hvd.init()


def backup(folder, **options):
    return keras.callbacks.BackupAndRestore(str(folder), delete_checkpoint=False, **options)


def test_every_kind_of_file_opens_without_hvdtape(tmp_path):
    adam = keras.optimizers.Adam(gradient_accumulation_steps=2)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(adam))
    model = hvd.distribute(compiled(mlp(middle=hvd.SyncBatchNormalization()), optimizer))
    model.fit(*regression(6), callbacks=[backup(tmp_path / "backup")], **QUIET)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    model.export(str(tmp_path / "export"))
    tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
    np.savez(tmp_path / "expected.npz", *(v.numpy() for v in model.weights + optimizer.variables))
    jobs.succeed(None, 1, "-c", OPEN_WITHOUT_HVDTAPE, tmp_path)


def train(epochs, *callbacks, distribute=hvd.distribute):
    model = distribute(compiled(mlp(), keras.optimizers.SGD(0.1, 0.9)))
    model.fit(*regression(4), epochs=epochs, callbacks=list(callbacks), **QUIET)
    return model


def test_hvdtape_goes_on_from_a_backup_that_this_keras_writes(tmp_path):
    train(1, backup(tmp_path), distribute=lambda model: model)
    resumed = train(2, backup(tmp_path))
    assert resumed.history.epoch == [1]
    assert_same_weights(resumed, train(2))


def test_a_backup_on_storage_that_cannot_rename():
    train(1, backup("ram://fit/backup"))
    resumed = train(2, keras.callbacks.BackupAndRestore("ram://fit/backup"))
    assert resumed.history.epoch == [1]
    assert_same_weights(resumed, train(2))
    assert not tf.io.gfile.exists("ram://fit/backup")


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_state_tree_has_the_paths_of_stock_keras(scales_loss):
    def trained(distribute, epochs):
        keras.backend.clear_session(free_memory=False)
        optimizer = keras.optimizers.SGD(0.1, 0.9)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scales_loss else optimizer
        model = distribute(compiled(mlp(), optimizer))
        model.fit(*regression(4), epochs=epochs, **QUIET)
        return model

    ours, stock = trained(hvd.distribute, 2), trained(lambda model: model, 1)
    assert [v.path for v in ours.optimizer.variables] == [v.path for v in stock.optimizer.variables]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_stored_backup_of_stock_keras_resumes(tmp_path, is_damaged):
    folder = shutil.copytree(jobs.ROOT / "tests/recovery/stored" / "stock", tmp_path / "backup")
    if is_damaged:
        DAMAGES["cut short"](folder / "latest.weights.h5", None)
    train = released_backups.train_in_stock_keras
    resumed = train(backup(folder), seed=5, distribute=hvd.distribute)
    assert resumed.history.epoch == [1, 2][not is_damaged :]
    assert_same_weights(resumed, train(), 1e-5)


def test_a_backup_of_format_1_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    shutil.copytree(jobs.ROOT / "tests/recovery/stored" / "format_1", tmp_path / "backup")
    # With other targets in the steps that are done, only the backup can give the right weights.
    resumed = released_backups.train(backup(tmp_path / "backup"), spoiled_rows=6)
    assert_same_weights(resumed, released_backups.train())
