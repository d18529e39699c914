"""The folder of `BackupAndRestore`, in which a kill at any moment leaves one whole backup.

The files are written into `writing/`, and flushed. Renaming that folder to `written/` commits them.
They then move up, to where stock Keras looks for them, and those that were there may become `.bkp`.
"""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import tensorflow as tf

from hvdtape._base.log import logger
from hvdtape._base.types import Json
from hvdtape._state import packing
from hvdtape._state.backup_format import (
    FORMAT,
    METADATA,
    NAMES,
    PREVIOUS,
    STATE,
    WEIGHTS,
    BackupError,
    Checker,
    Damage,
    WholeBackup,
    checksum,
    sealed,
)
from hvdtape._state.snapshot import Snapshot
from hvdtape._state.weights_file import WeightsFile

gfile = tf.io.gfile

_DELETING = "deleting"
_FULL = ("No space left on device", "Disk quota exceeded")


class BackupFiles:
    def __init__(
        self,
        folder: str,
        keeps_previous: bool = False,
        require_turn: Callable[[], None] = lambda: None,
    ) -> None:
        """`require_turn` does not return if another process has taken the folder over."""
        self.folder = folder
        self._keeps_previous = keeps_previous
        self._require_turn = require_turn
        self._is_local = "://" not in folder
        self._newest_is_damaged = False

    def find(self, scratch: Path) -> WholeBackup | None:
        """The newest whole backup, or None if there never was one. It changes nothing."""
        versions = [self._versions(name) for name in (METADATA, WEIGHTS, STATE)]
        if self._has(_DELETING) or not any(map(gfile.exists, itertools.chain(*versions))):
            return None
        checker, damage = Checker(scratch, self._is_local), None
        for record, weights, state in itertools.product(*versions):
            try:
                found = checker.check(record, weights, state, is_newest=damage is None)
            except Damage as error:
                damage = damage or error
                continue
            if damage:
                self._newest_is_damaged = True
                epoch = found.metadata["epoch"] + 1
                logger.warning("%s So an earlier backup is used, from epoch %d.", damage, epoch)
            return found
        raise BackupError(
            f"{damage} No other backup is whole, and nothing was changed. Put back a good copy, or "
            f"delete {self.folder} to train from the start. With double_checkpoint=True, "
            "BackupAndRestore keeps an earlier backup to fall back on."
        )

    def require_writable(self) -> None:
        with self._explaining_failure():
            self._make_empty("writing")
            self._create(METADATA, lambda file: file.write(b"{}"))
            gfile.rmtree(self._path("writing"))

    def write(self, weights: WeightsFile, values: Snapshot, metadata: Json) -> None:
        with self._explaining_failure():
            self._finish_what_was_cut_off()
            self._make_empty("writing")
            files = {
                WEIGHTS: self._create(WEIGHTS, weights.write),
                STATE: self._create(STATE, lambda file: packing.write(file, values)),
            }
            text = json.dumps(sealed({**metadata, "hvdtape_format": FORMAT, "sha256": files}))
            self._create(METADATA, lambda file: file.write(text.encode()))
            self._flush("writing")
            self._require_turn()
            gfile.rename(self._path("writing"), self._path("written"))
            self._flush()
            self._publish()

    def delete(self) -> None:
        """The mark keeps what a kill would leave from being taken for a damaged backup."""
        if gfile.exists(self.folder):
            gfile.makedirs(self._path(_DELETING))
            self._remove_backups()
            gfile.rmtree(self.folder)

    def _versions(self, name: str) -> list[str]:
        """Newest first."""
        committed = [self._path("written", name)] * self._has("written", name)
        return [*committed, self._path(name), self._path(name + PREVIOUS)]

    def _finish_what_was_cut_off(self) -> None:
        self._require_turn()
        if self._has(_DELETING):
            self._remove_backups()
            gfile.rmtree(self._path(_DELETING))
        elif self._has("written") and self._newest_is_damaged:
            gfile.rmtree(self._path("written"))
        elif self._has("written"):
            self._publish()

    def _publish(self) -> None:
        for name in (name for name in NAMES if self._has("written", name)):
            self._require_turn()
            if self._keeps_previous and not self._newest_is_damaged and self._has(name):
                gfile.rename(self._path(name), self._path(name + PREVIOUS), overwrite=True)
            gfile.rename(self._path("written", name), self._path(name), overwrite=True)
        self._flush()
        if self._has("written"):  # An object store has no empty folders.
            gfile.rmtree(self._path("written"))
        self._newest_is_damaged = False

    def _remove_backups(self) -> None:
        for path in (path for name in NAMES for path in self._versions(name)):
            if gfile.exists(path):
                gfile.remove(path)

    def _create(self, name: str, write: Callable[[IO[bytes]], object]) -> str:
        """Returns the checksum. HDF5 must seek, so a remote file is made here first."""
        self._require_turn()
        path = self._path("writing", name)
        with Path(path).open("w+b") if self._is_local else tempfile.NamedTemporaryFile() as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if not self._is_local:
                gfile.copy(file.name, path)
            return checksum(Path(file.name))

    def _flush(self, *names: str) -> None:
        if self._is_local:
            descriptor = os.open(self._path(*names), os.O_RDONLY)
            with contextlib.suppress(OSError):  # Not every file system can flush a folder.
                os.fsync(descriptor)
            os.close(descriptor)

    def _make_empty(self, name: str) -> None:
        if self._has(name):
            gfile.rmtree(self._path(name))
        gfile.makedirs(self._path(name))

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            with contextlib.suppress(tf.errors.OpError):
                gfile.rmtree(self._path("writing"))
            is_full = any(words in str(error) for words in _FULL)
            remedy = "The disk is full: make room" if is_full else "Make it writable"
            raise BackupError(
                f"No backup can be written to {self.folder}. {remedy}, or give BackupAndRestore "
                f"another folder. An earlier backup there is unharmed. The cause: {error}"
            ) from error

    def _has(self, *names: str) -> bool:
        return bool(gfile.exists(self._path(*names)))

    def _path(self, *names: str) -> str:
        return str(gfile.join(self.folder, *names))
