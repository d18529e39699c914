"""Stands in for `BackupAndRestore` on every rank: one rank keeps the files, for the whole job."""

import dataclasses
import functools
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType

import keras

from hvdtape._base import fork
from hvdtape._base.compat import leaves
from hvdtape._base.log import logger
from hvdtape._base.types import Nest
from hvdtape._base.variables import VariableSet
from hvdtape._keras.callbacks.restore import StoredFit, on_keeper
from hvdtape._keras.callbacks.selection import BackupSettings
from hvdtape._keras.fit.call import FitCall
from hvdtape._keras.fit.resumption import ITERATOR, Progress, layout_of
from hvdtape._keras.fit.state import optimizers_of
from hvdtape._keras.layers.aggregation import layer_variables
from hvdtape._keras.metrics.logs import to_json
from hvdtape._state.backup_files import BackupFiles
from hvdtape._state.compare import differing
from hvdtape._state.inventory import OWN, SHARED, Inventory, Kind, Placement
from hvdtape._state.snapshot import Snapshot, copy_to_host
from hvdtape._state.sync import gather_snapshots
from hvdtape._state.weights_file import WeightsFile

_GO_ON, _TERMINATED, _WRITE_FAILED = range(3)


class Backup(keras.callbacks.Callback):
    """It is also a joint decision before each execution: whether to save, and whether to end."""

    def __init__(
        self, call: FitCall, restores: bool = True, require_turn: Callable[[], None] = lambda: None
    ) -> None:
        """Collective. It raises on every rank if the folder is of no use."""
        super().__init__()
        assert call.keeper is not None
        self._call, self._state = call, call.state
        own, keepers = (call.job.notes[rank]["backup"] for rank in (call.state.rank, call.keeper))
        self._has_folder = bool(own)
        self._save_freq = BackupSettings(*keepers).save_freq
        self._settings = settings = BackupSettings(*(own or keepers))
        self._files = BackupFiles(settings.folder, settings.keeps_previous, require_turn)
        self._epoch = self._steps_since_saving = 0
        self._is_terminated = False
        self._writing: Future[None] | None = None
        self._weights: WeightsFile | None = None
        self._stored = StoredFit.find(call, self._files) if restores else None
        if (self._stored.progress.epoch if self._stored else call.first_epoch) < call.epochs:
            on_keeper(call, self._files.require_writable)
        call.inventory()  # Its first use is collective.
        call.cleanup.callback(self._close)

    def handle_sigterm(self) -> None:
        self._call.cleanup.enter_context(fork.handling(signal.SIGTERM, self._on_sigterm))

    def write_alone(self, progress: Progress, callbacks: Snapshot) -> str | None:
        """For when the other ranks are gone, and with them their own state. Returns the folder."""
        if not self._has_folder:
            return None
        inventory = self._call.inventory().without(Kind.METRIC, Kind.CALLBACK)
        own = copy_to_host(inventory.placed(*OWN)) | callbacks
        self._stage(progress, inventory, {self._state.rank: own})()
        self._close()
        return self._files.folder

    def on_train_begin(self, logs: Nest = None) -> None:
        if self._stored:
            self._stored.resume(self.params.get("steps"))
        self._stored = None
        copy_to_host(self._call.inventory().of(Kind.CALLBACK))  # What cannot be kept raises now.

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self._epoch = epoch

    def propose(self, position: int) -> int:
        if self._writing and self._writing.done() and self._writing.exception():
            return _WRITE_FAILED
        return _TERMINATED if self._is_terminated else _GO_ON

    def decide(self, proposals: dict[int, int], leader: int | None, position: int) -> None:
        is_due = self._save_freq != "epoch" and self._steps_since_saving >= int(self._save_freq)
        batch = position * self.model.steps_per_execution
        self._act(proposals, is_due, Progress(self._epoch, batch, is_in_epoch=True))
        self._steps_since_saving += self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        proposals = dict(enumerate(self._state.exchange("backup", self.propose(0))))
        progress = Progress(epoch + 1, is_stopped=bool(self.model.stop_training))
        self._act(proposals, self._save_freq == "epoch", progress)

    def on_train_end(self, logs: Nest = None) -> None:
        def end() -> None:
            self._wait()
            if self._settings.deletes:
                self._files.delete()

        on_keeper(self._call, end)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._is_terminated = True

    def _act(self, proposals: dict[int, int], is_due: bool, progress: Progress) -> None:
        if is_due or any(proposals.values()):
            on_keeper(self._call, self._wait)
            self._save(progress)
        if terminated := [rank for rank in proposals if proposals[rank] == _TERMINATED]:
            on_keeper(self._call, self._wait)  # A launcher kills every rank once one has left.
            if self._state.rank == self._call.keeper:
                logger.warning(
                    "Rank %d got SIGTERM. All ranks have stopped, and %s holds a backup. Start "
                    "the job again to carry on from it.",
                    min(terminated),
                    self._files.folder,
                )
            raise SystemExit(128 + signal.SIGTERM)

    def _save(self, progress: Progress) -> None:
        state, self._steps_since_saving = self._state, 0
        state.settle(residuals=True)
        inventory = self._call.inventory()
        inventory = inventory if progress.batch else inventory.without(Kind.METRIC)
        # Such as a recurrent layer's state, which belongs to its rank's batches.
        apart = VariableSet(differing(state.workers, layer_variables(state.model, exempt=())))
        own = copy_to_host(inventory.where(lambda e: e.placement in OWN or e.holder in apart))
        assert self._call.data
        if (iterator := self._call.data.feed.state()) is not None:
            own[ITERATOR] = iterator
        is_keeper = state.rank == self._call.keeper
        assert self._call.keeper is not None
        gathered = gather_snapshots(state.workers, {} if is_keeper else own, self._call.keeper)
        ranks = dict(enumerate(gathered))
        with state.gathered([self._call.keeper]):
            if not is_keeper:
                return
            place = self._call.data.place
            logs = to_json(self._call.trainer.current_pass(training=True).logs)
            progress = dataclasses.replace(progress, logs=logs, data=place, **layout_of(state))
            write = self._stage(progress, inventory, ranks | {state.rank: own})
            executor = ThreadPoolExecutor(1, "hvdtape-backup")
            self._writing = executor.submit(write)
            executor.shutdown(wait=False)

    def _stage(
        self, progress: Progress, inventory: Inventory, ranks: dict[int, Snapshot]
    ) -> Callable[[], None]:
        """Copies all that a backup holds. The result writes it, and touches no variable."""
        outer = optimizers_of(model := self._state.model)
        optimizers = list({*outer, *(leaf for found in outer for leaf in leaves(found))})
        weights = self._weights = WeightsFile(model, optimizers, self._weights)
        values = copy_to_host(
            inventory.placed(*SHARED).where(lambda e: not weights.holds(e.holder))
        )
        for rank, own in ranks.items():
            values |= {f"rank{rank}/{key}": value for key, value in own.items()}
        metadata = {f.name: getattr(progress, f.name) for f in dataclasses.fields(Progress)}
        metadata |= {"epochs": self._call.epochs, "steps": self.params.get("steps")}
        metadata["sharded"] = [e.key for e in inventory.of(Kind.WEIGHT).placed(Placement.SHARDED)]
        return functools.partial(self._files.write, weights, values, metadata)

    def _close(self) -> None:
        self._weights = None
        self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
