"""Lets each call of `fit` inside `elastic.run` record its progress, and go on from a record."""

import dataclasses

import keras

from hvdtape._compat.types import Keyword, Nest
from hvdtape._fit.call import FitCall
from hvdtape._fit.metrics.logs import to_json
from hvdtape._recovery.backups.callback import BackupCallback
from hvdtape._recovery.elastic.changes import HostsUpdatedInterrupt
from hvdtape._recovery.elastic.journal import ElasticProgress, Journal, JournalEntry
from hvdtape._recovery.resumption import Resumption, build_fields, continue_logs
from hvdtape._training.state.inventory import OWN, Inventory, Kind
from hvdtape._training.state.snapshot import Snapshot, SnapshotsInPlace, copy_to_host, only, restore
from hvdtape._training.state.sync import broadcast_snapshot, distinct_snapshots


class ElasticFit(keras.callbacks.Callback):
    """It runs as the last callback, and is a `CollectiveDecision` before each execution."""

    def __init__(self, journal: Journal, call: FitCall) -> None:
        super().__init__()
        self.backup: BackupCallback | None = None
        self._journal, self._call, self._state = journal, call, call.state
        self._number, journal.fits_begun = journal.fits_begun, journal.fits_begun + 1
        self.resumes = self._number < len(journal.plan)
        plan = journal.plan[self._number] if self.resumes else (ElasticProgress(), False)
        self.progress, self._has_snapshot = plan
        record = journal.records.get(self._number) if self.resumes else None
        self._earlier = (record and record.snapshot) or {}
        self._snapshots: SnapshotsInPlace | None = None
        self._others_callbacks: Snapshot = {}
        self._executions = 0
        if self.resumes:
            self._state.root = journal.root
            continue_logs(call)

    def skip(self) -> keras.callbacks.History:
        """Replaces a `fit` that had finished before the change, and returns its history."""
        history = self._state.model.history = keras.callbacks.History()
        history.set_model(self._state.model)
        if self._has_snapshot:
            Resumption(self._call, self.progress, self._load).restore()
            self._record()
        else:
            self._journal.write(self._number, JournalEntry(self.progress, self._state, None))
        return self._whole(history)

    def end(self, history: keras.callbacks.History) -> keras.callbacks.History:
        self._record(is_finished=True)
        return self._whole(history)

    def on_train_begin(self, logs: Nest = None) -> None:
        if self.resumes:
            Resumption(self._call, self.progress, self._load).begin()
        self._share_callbacks()

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self.progress = dataclasses.replace(self.progress, epoch=epoch)

    def propose(self, position: int) -> int:
        return self._journal.changes.wish

    def decide(self, proposals: dict[int, int], leader: int | None, position: int) -> None:
        steps, is_first = self.model.steps_per_execution, self._executions == 0
        if changes := any(proposals.values()):
            self._state.settle(residuals=True)
        # Record only between windows, since a lost rank would take its partial sums with it.
        window = next((hook.window for hook in self._state.hooks), None)
        if changes or is_first or window is None or window.is_empty():
            self._record(batch=position * steps, is_in_epoch=True, is_settled=changes or is_first)
        if changes:
            raise HostsUpdatedInterrupt(proposals.values())
        self._executions += 1
        if is_first:
            self._earlier, self._snapshots = {}, None  # An eager step makes variables as it goes.
        self.progress = dataclasses.replace(self.progress, steps=self.progress.steps + steps)

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        self._share_callbacks()
        self._record(
            epoch=epoch + 1,
            batch=0,
            is_in_epoch=False,
            is_settled=False,
            is_stopped=bool(self.model.stop_training),
            history=[*self.progress.history, (epoch, to_json(logs))],
        )

    def _load(self, inventory: Inventory) -> Snapshot:
        state, earlier = self._state, self._earlier
        if state.rank == state.root:
            restore(inventory, earlier)
        sent = only(earlier, Kind.CODEC, Kind.CALLBACK)
        own = [entry.key for entry in inventory.placed(*OWN).without(Kind.CALLBACK)]
        return broadcast_snapshot(state.workers, sent, state.root) | {
            key: earlier[key] for key in own if key in earlier
        }

    def _share_callbacks(self) -> None:
        """Copies the state of one-rank callbacks, such as writers, to all, in case that rank is
        lost."""
        own = copy_to_host(self._call.inventory().of(Kind.CALLBACK).placed(*OWN))
        for found in reversed(distinct_snapshots(self._state.workers, own)):
            self._others_callbacks |= found

    def _record(self, **changes: Keyword) -> None:
        if not self._journal.is_kept:
            return
        if self._snapshots is None:
            self._snapshots = SnapshotsInPlace(self._call.inventory())
            changes |= build_fields(self._state)
        if self._call.data:
            changes["data"] = self._call.data.place
        self.progress = dataclasses.replace(self.progress, **changes)
        snapshot = self._others_callbacks | self._snapshots.take()
        write_backup = self.backup.write_alone if self.backup else None
        self._journal.write(
            self._number, JournalEntry(self.progress, self._state, snapshot, write_backup)
        )

    def _whole(self, history: keras.callbacks.History) -> keras.callbacks.History:
        """Returns the history with the epochs from before a change too."""
        if self.resumes:
            history.epoch, history.history = [], {}
            for epoch, logs in self.progress.history:
                history.on_epoch_end(epoch, logs)
        return history
