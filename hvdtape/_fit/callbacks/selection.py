"""Decides, with the other ranks, which of the user's callbacks run here."""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import tensorflow as tf

from hvdtape._compat.types import Json, Nest
from hvdtape._fit.callbacks.profile import RankProfile
from hvdtape._fit.state import ModelState

Callbacks = list[keras.callbacks.Callback]
_CHECKPOINTS = [n for n in ("ModelCheckpoint", "OrbaxCheckpoint") if hasattr(keras.callbacks, n)]
_WRITERS = (*_CHECKPOINTS, "CSVLogger", "TensorBoard", "ProgbarLogger", "RemoteMonitor")
_BATCH_HOOKS = ("on_batch_{}", "on_train_batch_{}")


class BackupSettings(NamedTuple):
    folder: str
    save_freq: int | str
    keeps_previous: bool
    deletes: bool

    @classmethod
    def of(cls, stock: keras.callbacks.BackupAndRestore) -> "BackupSettings":
        double = getattr(stock, "double_checkpoint", False)  # Keras 3.5 has no such option.
        return cls(str(stock.backup_dir), stock.save_freq, double, stock.delete_checkpoint)


class JobCallbacks:
    """Every rank's callbacks, as far as they matter to the others."""

    def __init__(
        self, state: ModelState, name: str, callbacks: Nest, facts: Mapping[str, Json]
    ) -> None:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        self._given = tf.nest.flatten(callbacks) if callbacks else []
        self._rank = state.rank
        backup = next(
            (c for c in self._given if isinstance(c, keras.callbacks.BackupAndRestore)), None
        )
        self.notes = state.exchange(
            name,
            {
                **facts,
                "types": [type(callback).__name__ for callback in self._given],
                "changers": [type(c).__name__ for c in self._given if _may_change_variables(c)],
                "writers": [_writer_kind(callback) for callback in self._given],
                "paths": [_path(c) for c in self._given if checkpoint_kind(c)],
                "backup": backup and BackupSettings.of(backup),
                "reads_train_batches": any(_reads_batches(c, *_BATCH_HOOKS) for c in self._given),
                "reads_test_batches": any(
                    _reads_batches(c, "on_test_batch_{}") for c in self._given
                ),
                "swaps": any(isinstance(c, keras.callbacks.SwapEMAWeights) for c in self._given),
                "stops_on_nan": any(
                    isinstance(c, keras.callbacks.TerminateOnNaN) for c in self._given
                ),
                "acts_on_batches": any(_acts_on_batches(callback) for callback in self._given),
            },
        )

    def any(self, fact: str) -> bool:
        return any(note[fact] for note in self.notes)

    def same(self, fact: str) -> bool:
        return all(note[fact] == self.notes[0][fact] for note in self.notes)

    def first_with(self, fact: str) -> int | None:
        return next((rank for rank, note in enumerate(self.notes) if note[fact]), None)

    def is_first_with(self, writer: str) -> bool:
        return not any(writer in note["writers"] for note in self.notes[: self._rank])

    @property
    def has_own_paths(self) -> bool:
        """Whether every rank has as many checkpoint callbacks, and no two share a path."""
        paths = [path for note in self.notes for path in set(note["paths"])]
        return len({len(note["paths"]) for note in self.notes}) == 1 and len(set(paths)) == len(
            paths
        )

    def callbacks(self) -> Callbacks:
        """Returns this rank's callbacks, without the writers that a lower rank also has."""
        droppable = set(_WRITERS).difference(_CHECKPOINTS if self.has_own_paths else ())
        taken = {kind for kind in droppable if not self.is_first_with(kind)}
        own = [
            callback
            for callback in self._given
            if _writer_kind(callback) not in taken
            and not isinstance(callback, keras.callbacks.BackupAndRestore)
        ]
        boards = [c for c in self._given if _writer_kind(c) == "TensorBoard" and c not in own]
        return own + [found for c in boards if (found := RankProfile(c, self._rank)).first]


def checkpoint_kind(callback: keras.callbacks.Callback) -> str | None:
    return kind if (kind := _writer_kind(callback)) in _CHECKPOINTS else None


def _path(checkpoint: keras.callbacks.Callback) -> str:
    return str(getattr(checkpoint, "filepath", None) or checkpoint.directory)


def _writer_kind(callback: keras.callbacks.Callback) -> str | None:
    return next(
        (kind for kind in _WRITERS if isinstance(callback, getattr(keras.callbacks, kind))), None
    )


def _may_change_variables(callback: keras.callbacks.Callback) -> bool:
    harmless = (*_WRITERS, "BackupAndRestore", "EarlyStopping", "History", "TerminateOnNaN")
    return all(type(callback) is not getattr(keras.callbacks, kind) for kind in harmless)


def _overrides(callback: keras.callbacks.Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(keras.callbacks.Callback, hook)


def _reads_batches(callback: keras.callbacks.Callback, *hooks: str) -> bool:
    """Whether it needs the whole job's logs after each batch, which costs a message."""
    kind = type(callback)
    if checkpoint_kind(callback) == kind.__name__:
        return callback.save_freq != "epoch" and hooks == _BATCH_HOOKS
    if kind is keras.callbacks.TensorBoard:
        return callback.update_freq != "epoch"
    # TerminateOnNaN needs only local logs, since one rank's stop ends all.
    if kind in (
        keras.callbacks.ProgbarLogger,
        keras.callbacks.TerminateOnNaN,
        keras.callbacks.BackupAndRestore,
    ):
        return False
    return any(_overrides(callback, hook.format("end")) for hook in hooks)


def _acts_on_batches(callback: keras.callbacks.Callback) -> bool:
    stock = type(callback).__module__.startswith("keras.")
    if stock and not isinstance(callback, keras.callbacks.LambdaCallback):
        return False
    return any(_overrides(callback, h.format(at)) for h in _BATCH_HOOKS for at in ("begin", "end"))
