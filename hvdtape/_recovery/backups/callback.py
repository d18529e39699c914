"""The callback that replaces `BackupAndRestore` on every rank."""

import dataclasses

import keras

from hvdtape._compat.types import Json, Nest
from hvdtape._fit.call import FitCall
from hvdtape._fit.callbacks.selection import BackupSettings
from hvdtape._fit.metrics.logs import to_json
from hvdtape._recovery.backups.files import BackupFiles
from hvdtape._recovery.backups.keeper import Keeper
from hvdtape._recovery.backups.storage import BackupError
from hvdtape._recovery.backups.weights_file import Saved
from hvdtape._recovery.resumption import ITERATOR, Progress, Resumption, build_fields, continue_logs
from hvdtape._training.state.inventory import Inventory, Kind
from hvdtape._training.state.snapshot import Snapshot, copy_to_host

_FIELDS = [field.name for field in dataclasses.fields(Progress)]
_HANDOVER_SECONDS = 600.0
"""After an elastic change, a worker that is leaving may still be writing its last backup."""


class BackupCallback(keras.callbacks.Callback):
    """It is also a `CollectiveDecision`: before each execution, the ranks agree whether to save."""

    def __init__(self, call: FitCall, follows_change: bool = False) -> None:
        """All ranks make it together, and all raise if the folder cannot be used.

        `follows_change` says that the workers have just changed, so their state is newer than any
        backup.
        """
        super().__init__()
        assert call.keeper is not None
        self._call, self._state = call, call.state
        own, keepers = (call.job.notes[rank]["backup"] for rank in (call.state.rank, call.keeper))
        self._has_folder = bool(own)
        self._shared, settings = BackupSettings(*keepers), BackupSettings(*(own or keepers))
        files = BackupFiles(
            settings.folder, settings.keeps_previous, _HANDOVER_SECONDS * follows_change
        )
        self.keeper = Keeper(call.state, Saved(call.state.model), files, call.keeper)
        call.cleanup.callback(self.keeper.forget_found)
        call.cleanup.callback(self.keeper.close)
        self._epoch = self._steps_since_saving = 0
        self._stored = None if follows_change else self._find()
        if (self._stored.epoch if self._stored else call.first_epoch) < call.epochs:
            self.keeper.claim()
        call.inventory()  # Its first call is a collective, so make that now.

    def write_alone(self, progress: Progress, callbacks: Snapshot) -> str | None:
        """Writes a backup with no other rank, and returns its folder. Returns None if this rank has
        no folder, or lacks the other ranks' local variables."""
        if not self._has_folder or (self._state.local_variables and progress.ranks > 1):
            return None
        inventory = self._call.inventory().without(Kind.METRIC, Kind.CALLBACK)
        self.keeper.save_alone(inventory, self._record(progress), callbacks)
        return self.keeper.folder

    def on_train_begin(self, logs: Nest = None) -> None:
        stored, self._stored = self._stored, None
        if stored:
            Resumption(self._call, self._fitting(stored), self._load).begin()
        # State that cannot be saved raises now, not later.
        copy_to_host(self._call.inventory().of(Kind.CALLBACK))

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self._epoch = epoch

    def propose(self, position: int) -> int:
        return self.keeper.propose()

    def decide(self, proposals: dict[int, int], leader: int | None, position: int) -> None:
        self.keeper.forget_found()
        frequency, steps = self._shared.save_freq, self.model.steps_per_execution
        is_due = frequency != "epoch" and self._steps_since_saving >= int(frequency)
        progress = Progress(self._epoch, position * steps, is_in_epoch=True)
        self.keeper.act(proposals, is_due, lambda: self._save(progress))
        self._steps_since_saving += steps

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        proposals = dict(enumerate(self._state.exchange("backup", self.keeper.propose())))
        progress = Progress(epoch + 1, is_stopped=bool(self.model.stop_training))
        self.keeper.act(proposals, self._shared.save_freq == "epoch", lambda: self._save(progress))

    def on_train_end(self, logs: Nest = None) -> None:
        self.keeper.delete() if self._shared.deletes else self.keeper.wait()

    def _find(self) -> Progress | None:
        if (record := self.keeper.find()) is None:
            return None
        if "loop" in record:
            raise BackupError(
                f"The backup in {self.keeper.folder} is that of a custom loop. Give "
                "BackupAndRestore another folder."
            )
        keeps_rows = any(getattr(c, "restore_best_weights", False) for c in self._call.callbacks)
        has_moved = self._state.tables and record.get("ranks") != self._state.workers.size
        if has_moved and any(self._state.exchange("restore_best_weights", keeps_rows)):
            raise BackupError(
                f"The backup in {self.keeper.folder} has the best weights of EarlyStopping as the "
                f"shards of {record.get('ranks')} ranks. Resume on as many, or pass "
                "restore_best_weights=False and keep the best model with ModelCheckpoint."
            )
        continue_logs(self._call)
        progress = Progress(**{name: record[name] for name in _FIELDS if name in record})
        # A job that stopped early goes on if it is given more epochs than before.
        is_stopped = progress.is_stopped and self._call.epochs <= record["epochs"]
        return dataclasses.replace(progress, is_stopped=is_stopped)

    def _fitting(self, progress: Progress) -> Progress:
        """Checks a place that is only a count of batches, which fits only an epoch of the same
        length."""
        then = self.keeper.record.get("needs_steps")
        now = self._state.exchange("the epoch's length", self.params.get("steps"))[self._state.root]
        fits = then in (None, now) and progress.ranks == self._state.workers.size
        if fits or not (progress.batch and "needs_steps" in self.keeper.record):
            return progress
        self._state.repeat_samples(
            f"The backup was written with {progress.ranks} ranks and {then} steps, and this job "
            f"has {self._state.workers.size} and {now}. So epoch {progress.epoch + 1} starts again."
        )
        return dataclasses.replace(progress, batch=0, data=None)

    def _load(self, inventory: Inventory) -> Snapshot:
        step = self._call.trainer.current_pass(training=True).step
        return self.keeper.load(inventory, step.whole_metrics)

    def _save(self, progress: Progress) -> None:
        data, self._steps_since_saving = self._call.data, 0
        assert data
        inventory = self._call.inventory()
        inventory = inventory if progress.batch else inventory.without(Kind.METRIC)
        self._state.workers.backend.settle()  # No log may be read from a sum that was aborted.
        logs = to_json(self._call.trainer.current_pass(training=True).logs)
        progress = dataclasses.replace(
            progress, logs=logs, data=data.place, **build_fields(self._state)
        )
        iterator = data.feed.state()
        self.keeper.save(
            inventory, self._record(progress), {ITERATOR: iterator} if iterator else {}
        )

    def _record(self, progress: Progress) -> Json:
        return {name: getattr(progress, name) for name in _FIELDS} | {"epochs": self._call.epochs}
