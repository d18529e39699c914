"""Decides, with the other ranks, which of the user's callbacks run here."""

from typing import Any

import keras
import tensorflow as tf

from hvdtape._keras.trainer import Trainer

_stock = keras.callbacks
_WRITERS = ("ModelCheckpoint", "CSVLogger", "TensorBoard", "ProgbarLogger", "RemoteMonitor")
_BATCH_HOOKS = ("on_batch_{}", "on_train_batch_{}")


class Roster:
    """Every rank's callbacks, as far as they matter to the others."""

    def __init__(self, trainer: Trainer, name: str, callbacks: Any, facts: dict[str, Any]) -> None:
        if isinstance(callbacks, _stock.CallbackList):
            callbacks = callbacks.callbacks
        self._given = tf.nest.flatten(callbacks) if callbacks else []
        self._rank = trainer.rank
        backup = next((c for c in self._given if isinstance(c, _stock.BackupAndRestore)), None)
        self.backup = backup
        self.notes = trainer.exchange(
            name,
            {
                **facts,
                "types": [type(callback).__name__ for callback in self._given],
                "writers": [_writer_kind(callback) for callback in self._given],
                "save_freq": backup and backup.save_freq,
                "reads_train_batches": any(_reads_batches(c, *_BATCH_HOOKS) for c in self._given),
                "reads_test_batches": any(
                    _reads_batches(c, "on_test_batch_{}") for c in self._given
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

    def callbacks(self) -> list[Any]:
        """Those given here, less each writer that an earlier rank has too."""
        taken = {kind for note in self.notes[: self._rank] for kind in note["writers"] if kind}
        return [
            callback
            for callback in self._given
            if _writer_kind(callback) not in taken
            and not isinstance(callback, _stock.BackupAndRestore)
        ]


def _writer_kind(callback: Any) -> str | None:
    return next((kind for kind in _WRITERS if isinstance(callback, getattr(_stock, kind))), None)


def _overrides(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(_stock.Callback, hook)


def _reads_batches(callback: Any, *hooks: str) -> bool:
    """Whether it needs the whole job's logs after each batch, which costs a message."""
    kind = type(callback)
    if kind is _stock.ModelCheckpoint:
        return callback.save_freq != "epoch" and hooks == _BATCH_HOOKS
    if kind is _stock.TensorBoard:
        return callback.update_freq != "epoch"
    # A NaN on one rank stops that rank, and so all of them.
    if kind in (_stock.ProgbarLogger, _stock.TerminateOnNaN, _stock.BackupAndRestore):
        return False
    return any(_overrides(callback, hook.format("end")) for hook in hooks)


def _acts_on_batches(callback: Any) -> bool:
    stock = type(callback).__module__.startswith("keras.")
    if stock and not isinstance(callback, _stock.LambdaCallback):
        return False
    return any(_overrides(callback, h.format(at)) for h in _BATCH_HOOKS for at in ("begin", "end"))
