"""The backups' folder by itself: what a kill, a damage, its storage or another job can do."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvdtape._comm.communicator import alone
from hvdtape._comm.route import Route
from hvdtape._fit.state import ModelState
from hvdtape._recovery.backups import claim, storage
from hvdtape._recovery.backups.files import BackupFiles
from hvdtape._recovery.backups.record import sealed
from hvdtape._recovery.backups.storage import BackupError, Folder
from hvdtape._recovery.backups.weights_file import Saved, WeightsFile
from hvdtape._training.state import packing
from tests.recovery.damage import DAMAGES, FILES, contents, newest
from tests.support import jobs
from tests.support.models import Scalar

STORED = Path(__file__).parent / "stored"


def write(files, epoch):
    weights = WeightsFile(Saved(Scalar(float(epoch))), [])
    try:
        files.write(weights.write, {"seed.0": np.array(epoch)}, {"epoch": epoch})
    finally:
        files.release()


def find(files, scratch):
    return files.find(Path(scratch), ModelState(Scalar(), Route(alone())))


def found_epoch(files):
    """Of the backup that would be used, all of whose files must be of that epoch."""
    with tempfile.TemporaryDirectory() as scratch:
        if (backup := find(files, scratch)) is None:
            return None
        (model := Scalar()).load_weights(backup.weights)
    assert model.w.numpy() == backup.values(None)["seed.0"] == backup.record["epoch"]
    return backup.record["epoch"]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_each_damage_of_each_file(tmp_path, name, damage, double):
    folder, older = tmp_path / "backup", tmp_path / "older"
    files = BackupFiles(str(folder), double)
    write(BackupFiles(str(older)), 0)
    for epoch in (1, 2):
        write(files, epoch)
    DAMAGES[damage](damaged := newest(folder, name), newest(older, name))
    before, named = contents(folder), damaged.name.partition(".")[0]
    with contextlib.nullcontext() if double else pytest.raises(BackupError, match=named):
        assert found_epoch(files) == 1
    assert contents(folder) == before
    if double:  # The damaged one must not take the good one's place.
        write(files, 3)
        assert found_epoch(files) == 3
        newest(folder, name).unlink()
        assert found_epoch(files) == 1


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(monkeypatch, number):
    """Before the request of that number, or halfway through it if it writes. Yields a list that
    says whether there were so many."""
    count, killed = itertools.count(), []

    def counted(operation, halfway):
        def run(target, argument):
            # The claims of earlier rounds go on being renewed, at times of their own.
            is_renewal = threading.current_thread().name == "hvdtape-claim"
            if not is_renewal and (killed or next(count) == number):
                if halfway and not killed:
                    operation(target, argument[: len(argument) // 2])
                killed.append(True)
                raise Killed
            return operation(target, argument)

        return run

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in ((Folder, "touch"), (Folder, "remove"), (storage._Stream, "write")):
            patch.setattr(owner, name, counted(getattr(owner, name), name == "write"))
        yield killed


@pytest.fixture(params=["disk", "ram"])
def new_folder(request, tmp_path):
    """`ram://` cannot rename a folder, as a bucket cannot."""
    return lambda: f"{tmp_path if request.param == 'disk' else 'ram://backups'}/{uuid.uuid4().hex}"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("before", [None, 1])
def test_a_kill_at_any_moment_leaves_a_backup_and_room_for_the_next(
    new_folder, monkeypatch, double, before
):
    """An elastic job's new rank 0 writes the next one without having looked for the last."""
    epochs = []
    for number in itertools.count():
        folder = new_folder()
        if before:
            write(BackupFiles(folder, double), before)
        with killed_at(monkeypatch, number) as killed:
            write(BackupFiles(folder, double), 2)
        epochs.append(found_epoch(BackupFiles(folder, double)))
        write(BackupFiles(folder, double), 3)
        assert found_epoch(BackupFiles(folder, double)) == 3
        assert len(Folder(folder).names()) <= 3 * (1 + double)
        if not killed:
            break
    assert [epoch for epoch, _ in itertools.groupby(epochs)] == [before, 2]


@pytest.mark.parametrize("has_older_format", [False, True])
def test_a_kill_while_backups_are_deleted_leaves_the_newest_or_none(
    tmp_path, monkeypatch, has_older_format
):
    for number in itertools.count():
        folder = tmp_path / str(number)
        shutil.copytree(STORED / "stock", folder) if has_older_format else folder.mkdir()
        files = BackupFiles(str(folder), keeps_previous=True)
        for epoch in (1, 2)[has_older_format:]:
            write(files, epoch)
        (folder / "log.csv").touch()
        with killed_at(monkeypatch, number) as killed:
            files.delete()
        assert found_epoch(BackupFiles(str(folder))) in (2, None)
        if not killed:
            break
    assert [path.name for path in folder.iterdir()] == ["log.csv"]


@pytest.mark.parametrize("error", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("name", FILES)
def test_a_failed_read_is_no_damage(tmp_path, monkeypatch, name, error):
    files, stock = BackupFiles(str(tmp_path), keeps_previous=True), Path.open
    for epoch in (1, 2):
        write(files, epoch)

    def failing(path, *args, **kwargs):
        if path.resolve() == newest(tmp_path, name).resolve():
            raise OSError(error, os.strerror(error))
        return stock(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing)
    with pytest.raises(BackupError, match=f"cannot be read.*Try again.*{os.strerror(error)}"):
        found_epoch(files)


def test_a_full_folder_for_temporary_files_is_named(monkeypatch):
    files = BackupFiles(f"ram://backups/{uuid.uuid4().hex}")
    write(files, 1)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "1.weights.h5").symlink_to("/dev/full")
        monkeypatch.setattr(Path, "touch", lambda path: None)
        with pytest.raises(BackupError, match=r"is full.*set TMPDIR"):
            find(files, scratch)


def test_no_other_user_can_read_the_samples_in_a_backup(tmp_path):
    before = os.umask(0o022)
    try:
        write(BackupFiles(f"file://{tmp_path}"), 1)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(newest(tmp_path, name).stat().st_mode) for name in FILES]
    assert modes == [0o644, 0o600, 0o644]


@pytest.fixture
def quick_claims(monkeypatch):
    monkeypatch.setattr(claim, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(claim, "LAPSE_SECONDS", 1.0)


HOLDS = """
import sys, time
from hvdtape._recovery.backups import claim, storage
claim.RENEWAL_SECONDS = 0.02
held = claim.Claim(storage.Folder(sys.argv[1]))
print("held", flush=True)
time.sleep(400)
"""


def test_a_second_job_is_refused_and_a_killed_one_blocks_nothing(tmp_path, monkeypatch):
    files, job = BackupFiles(str(tmp_path)), jobs.Job([sys.executable, "-c", HOLDS, tmp_path])
    try:
        job.wait_for("held")
        with pytest.raises(BackupError, match="Another job is writing"):
            write(files, 1)
    finally:
        job.kill()
    assert job.finish().status == -signal.SIGKILL
    monkeypatch.setattr(claim.time, "sleep", None)  # On one host, there is nothing to wait for.
    write(files, 1)
    assert len(list(tmp_path.iterdir())) == len(FILES)


def test_a_claim_from_another_host_lapses_and_its_owner_then_writes_nothing(
    new_folder, monkeypatch, quick_claims
):
    first, second = (BackupFiles(folder) for folder in [new_folder()] * 2)
    first.claim()
    monkeypatch.setattr(claim, "_host", lambda: "another")
    first._claim._released.set()  # As if it were stopped.
    write(second, 2)
    with pytest.raises(BackupError, match="lost its claim"):
        write(first, 1)
    assert found_epoch(second) == 2


@pytest.mark.parametrize("seal", [dict, sealed])
def test_a_backup_from_a_newer_release_is_refused_and_kept(tmp_path, seal):
    record = tmp_path / "backup-00000001-0.json"
    record.write_text(json.dumps(seal({"epoch": 1, "hvdtape_format": 5})))
    with pytest.raises(ValueError, match="Upgrade hvdtape"):
        found_epoch(BackupFiles(str(tmp_path)))
    assert record.exists()


@pytest.mark.parametrize("damage", ["missing", "cut short"])
@pytest.mark.parametrize("name", [path.name for path in sorted((STORED / "format_2").iterdir())])
@pytest.mark.parametrize("version", [2, 3])
def test_an_older_format_is_checked_as_far_as_it_can_be(tmp_path, version, name, damage):
    folder = shutil.copytree(STORED / f"format_{version}", tmp_path / "backup")
    DAMAGES[damage](folder / name, None)
    with pytest.raises(BackupError, match=name):
        find(BackupFiles(str(folder)), tmp_path)


def test_a_backup_of_format_3_that_a_kill_left_half_moved_is_found(tmp_path):
    folder = shutil.copytree(STORED / "format_3", tmp_path / "backup" / "written").parent
    (folder / "written" / "latest.weights.h5").rename(folder / "latest.weights.h5")
    assert find(BackupFiles(str(folder)), tmp_path).record["batch"] == 3
    write(BackupFiles(str(folder)), 7)
    assert len(list(folder.iterdir())) == len(FILES)


def test_the_weights_file_is_the_one_that_keras_writes(tmp_path):
    def datasets(path):
        found = {}
        with h5py.File(path) as file:
            file.visititems(lambda name, item: found.update({name: item}))
            items = (item for item in found.items() if isinstance(item[1], h5py.Dataset))
            return {
                name: (item[()].tobytes(), item.shape, dict(item.attrs)) for name, item in items
            }

    layers = [keras.layers.Dense(3000, lora_rank=2), keras.layers.Dense(1, dtype="bfloat16")]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    model.optimizer.build(model.trainable_variables)
    weights = WeightsFile(Saved(model), [model.optimizer, model.optimizer.inner_optimizer])
    model.save_weights(tmp_path / "stock.weights.h5")
    layers[0].bias.assign(np.ones(3000))  # Too late for either file.
    Folder(str(tmp_path)).create("ours.weights.h5", weights.write)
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
