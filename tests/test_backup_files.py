"""The backup's folder by itself: what a kill, a damage or a fork can do to it."""

import contextlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvdtape._state import backup_files, packing
from hvdtape._state.backup_files import BackupFiles
from hvdtape._state.backup_format import BackupError, sealed
from hvdtape._state.weights_file import WeightsFile
from tests.damage import DAMAGES, FILES, contents
from tests.models import Scalar


def write(files, epoch):
    files.write(
        WeightsFile(Scalar(float(epoch)), []), {"seed.0": np.array(epoch)}, {"epoch": epoch}
    )


def found_epoch(files):
    """Of the backup that would be used, all of whose files must be of that epoch."""
    with tempfile.TemporaryDirectory() as scratch:
        if (backup := files.find(Path(scratch))) is None:
            return None
        (model := Scalar()).load_weights(backup.weights)
    assert model.w.numpy() == backup.values["seed.0"] == backup.metadata["epoch"]
    return backup.metadata["epoch"]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_each_damage_of_each_file(tmp_path, name, damage, double):
    folder, older = tmp_path / "backup", tmp_path / "older"
    files = BackupFiles(str(folder), double)
    write(BackupFiles(str(older)), 0)
    for epoch in (1, 2):
        write(files, epoch)
    DAMAGES[damage](folder / name, older / name)
    before = contents(folder)
    with contextlib.nullcontext() if double else pytest.raises(BackupError, match=name):
        assert found_epoch(files) == 1
    assert contents(folder) == before
    if double:  # The damaged one must not take the good one's place.
        write(files, 3)
        assert found_epoch(files) == 3
        (folder / name).unlink()
        assert found_epoch(files) == 1


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_before(monkeypatch, number):
    """Before the file operation of that number, if there are so many."""
    count = itertools.count()

    def counted(operation):
        def run(*args, **kwargs):
            if next(count) == number:
                raise Killed
            return operation(*args, **kwargs)

        return run

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "rmtree", "remove", "makedirs"):
            patch.setattr(backup_files.gfile, name, counted(getattr(tf.io.gfile, name)))
        patch.setattr(backup_files.os, "fsync", counted(lambda descriptor: None))
        yield


@pytest.mark.parametrize("double", [False, True])
def test_a_kill_at_any_moment_leaves_a_backup_and_room_for_the_next(tmp_path, monkeypatch, double):
    """An elastic job's new rank 0 writes the next one without having looked for the last."""
    epochs = []
    for number in range(16):
        folder = str(tmp_path / str(number))
        write(BackupFiles(folder, double), 1)
        with killed_before(monkeypatch, number):
            write(BackupFiles(folder, double), 2)
        epochs.append(found_epoch(BackupFiles(folder, double)))
        write(BackupFiles(folder, double), 3)
        assert found_epoch(BackupFiles(folder, double)) == 3
        if double:
            Path(folder, FILES[0]).unlink()
            assert found_epoch(BackupFiles(folder, double)) == epochs[-1]
    # Three files and their folder are flushed before it counts. The last kills come too late.
    assert epochs == [1] * 6 + [2] * 10


@pytest.mark.parametrize("number", range(1, 6))
def test_a_kill_while_a_finished_backup_is_deleted_leaves_none(tmp_path, monkeypatch, number):
    files = BackupFiles(str(tmp_path / "backup"))
    write(files, 1)
    with killed_before(monkeypatch, number):
        files.delete()
    assert found_epoch(files) is None
    write(files, 2)
    assert found_epoch(files) == 2


def test_a_folder_on_another_file_system(tmp_path):
    files = BackupFiles(f"file://{tmp_path}", keeps_previous=True)
    for epoch in (1, 2):
        write(files, epoch)
    assert found_epoch(files) == 2
    (tmp_path / FILES[0]).unlink()
    assert found_epoch(files) == 1


@pytest.mark.parametrize("seal", [dict, sealed])
def test_a_backup_from_a_newer_release_is_refused_and_kept(tmp_path, seal):
    metadata = tmp_path / "training_metadata.json"
    metadata.write_text(json.dumps(seal({"epoch": 1, "hvdtape_format": 4})))
    with pytest.raises(ValueError, match="Upgrade hvdtape"):
        found_epoch(BackupFiles(str(tmp_path)))
    assert metadata.exists()


@pytest.mark.parametrize("damage", ["missing", "cut short"])
@pytest.mark.parametrize("name", FILES)
def test_an_older_format_is_checked_as_far_as_it_can_be(tmp_path, name, damage):
    folder = shutil.copytree(Path(__file__).parent / "backups" / "format_2", tmp_path / "backup")
    DAMAGES[damage](folder / name, None)
    with pytest.raises(BackupError, match=name):
        BackupFiles(str(folder)).find(tmp_path)


def test_the_weights_file_is_the_one_that_keras_writes(tmp_path):
    def datasets(path):
        found = {}
        with h5py.File(path) as file:
            file.visititems(lambda name, item: found.update({name: item}))
            items = (item for item in found.items() if isinstance(item[1], h5py.Dataset))
            return {
                name: (item[()].tobytes(), item.shape, dict(item.attrs)) for name, item in items
            }

    layers = [keras.layers.Dense(3, lora_rank=2), keras.layers.Dense(1, dtype="bfloat16")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    model.optimizer.build(model.trainable_variables)
    weights = WeightsFile(model, [model.optimizer, model.optimizer.inner_optimizer])
    model.save_weights(tmp_path / "stock.weights.h5")
    layers[0].bias.assign([1, 2, 3])  # Too late for either file.
    with (tmp_path / "ours.weights.h5").open("w+b") as file:
        weights.write(file)
    assert datasets(tmp_path / "ours.weights.h5") == datasets(tmp_path / "stock.weights.h5")
    assert [weights.holds(weight) for weight in model.weights] == [
        False,
        True,
        False,
        False,
        True,
        True,
    ]
    assert all(map(weights.holds, model.optimizer.variables))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
STATES = st.recursive(
    SCALARS | arrays(st.sampled_from([np.float32, np.int64]), st.sampled_from([(), (0,), (2, 1)])),
    lambda parts: st.lists(parts) | st.tuples(parts, parts) | st.dictionaries(SCALARS, parts),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(STATES)
def test_a_callbacks_state_comes_back_as_it_was(state):
    assert repr(packing.unpack(packing.pack({"key": state}))["key"]) == repr(state)
    assert repr(packing.copy_of(state)) == repr(state)
