"""Saves and loads the state of all ranks through one of them, the *keeper* of the files."""

import contextlib
import dataclasses
import functools
import signal
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hvdtape._comm.consensus import run_on_all
from hvdtape._compat import fork
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.log import logger
from hvdtape._compat.types import Json, Nest, Variable
from hvdtape._compat.variables import VariableSet
from hvdtape._fit.layers.aggregation import layer_variables
from hvdtape._fit.metrics.states import total_states
from hvdtape._fit.state import ModelState
from hvdtape._recovery.backups.files import BackupFiles
from hvdtape._recovery.backups.record import WholeBackup
from hvdtape._recovery.backups.storage import BackupError
from hvdtape._recovery.backups.weights_file import Saved, WeightsFile
from hvdtape._training.optimizers import optimizers_of
from hvdtape._training.sharded.whole_state import loading_on
from hvdtape._training.state.compare import differing
from hvdtape._training.state.inventory import OWN, SHARED, Inventory, Kind, Placement
from hvdtape._training.state.snapshot import Snapshot, copy_to_host, only, restore
from hvdtape._training.state.sync import broadcast_snapshot, gather_snapshots

_GO_ON, _TERMINATED, _WRITE_FAILED = range(3)


class Keeper:
    """Every rank has one. Its methods are collectives that raise on all ranks, unless they say
    not."""

    def __init__(self, state: ModelState, saved: Saved, files: BackupFiles, rank: int) -> None:
        self._state, self._saved, self._files, self._rank = state, saved, files, rank
        self.folder = files.folder.path
        self.record: Json = None
        """The record of the backup that was found."""
        self._found: WholeBackup | None = None
        self._scratch = contextlib.ExitStack()
        self._is_terminated = False
        self._writing: Future[None] | None = None
        self._weights: WeightsFile | None = None

    def find(self) -> Json:
        """Returns the record of the newest whole backup, or None."""

        def look() -> Json:
            try:
                self._files.claim()
            except BackupError as error:
                # Go on if the folder is read-only, since its job may have finished.
                if error.__cause__ is None:
                    raise
            scratch = Path(self._scratch.enter_context(tempfile.TemporaryDirectory()))
            self._found = self._files.find(scratch, self._state)
            return self._found and self._found.record

        self.record = self._on_keeper(look)
        if self.record and self.record["sharded"]:
            self._name_local_variables()
        return self.record

    def claim(self) -> None:
        self._on_keeper(self._files.claim)

    def load(self, inventory: Inventory, whole_metrics: Collection[int] = ()) -> Snapshot:
        """Loads the keeper's variables, and returns the values that this rank must set itself.

        `whole_metrics` are the ids of variables that hold the state of all ranks' rows.
        """
        state, sent = self._state, {}
        with loading_on(self._rank, inventory.wholes):
            self._on_keeper(lambda: sent.update(self._load_on_keeper(inventory)))
        state.model.reset_metrics()  # The weights file has loaded the keeper's own metrics.
        own: Snapshot = {}
        stored = broadcast_snapshot(state.workers, sent, self._rank)
        for name, value in stored.items():
            rank, _, key = name.rpartition("/")
            if rank in ("", f"rank{state.rank}"):
                own[key] = value
            elif Kind.of_key(key) is Kind.CALLBACK:  # The callback may now run on another rank.
                own.setdefault(key, value)
        for entry in inventory.where(lambda entry: entry.key in self.record["sharded"]):
            # If no step is left to run, no tape would mark it as local.
            state.local.add(entry.holder)
        summed = inventory.of(Kind.METRIC).where(lambda e: id(e.holder) not in whole_metrics)
        return own | self._with_metrics_of_lost_ranks(summed, stored)

    def forget_found(self) -> None:
        """Frees the backup that `find` has fetched. This is no collective."""
        self._found = None
        self._scratch.close()

    def handling_sigterm(self) -> contextlib.AbstractContextManager[None]:
        """Only notes a SIGTERM, for `propose` to pass on. This is no collective."""
        return fork.handling(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))

    def propose(self) -> int:
        """Returns what this rank must tell the others before the next step. This is no
        collective."""
        if self._writing and self._writing.done() and self._writing.exception():
            return _WRITE_FAILED
        return _TERMINATED if self._is_terminated else _GO_ON

    def act(self, proposals: Mapping[int, int], is_due: bool, save: Callable[[], None]) -> None:
        """Saves if that is due or a rank got SIGTERM, and then ends the job if one did."""
        if is_due or any(proposals.values()):
            self.wait()
            save()
        if terminated := [rank for rank in proposals if proposals[rank] == _TERMINATED]:
            self.wait()  # A launcher kills every rank once one has left.
            if self._state.rank == self._rank:
                logger.warning(
                    "Rank %d got SIGTERM. All ranks have stopped, and %s holds a backup. Start "
                    "the job again to carry on from it.",
                    min(terminated),
                    self.folder,
                )
            self._is_terminated = False
            raise SystemExit(128 + signal.SIGTERM)

    def save(
        self,
        inventory: Inventory,
        record: Json,
        own: Snapshot,
        may_differ: Collection[Variable] = (),
    ) -> None:
        """Copies the state, and returns while a thread writes it. `own` adds values of this
        rank's."""
        state, is_keeper = self._state, self._state.rank == self._rank
        state.settle(residuals=True)
        # These may differ by rank, as a recurrent layer's state does.
        unsure = [*layer_variables(state.model, exempt=()), *may_differ]
        apart = VariableSet(differing(state.workers, unsure))
        own = own | copy_to_host(inventory.where(lambda e: e.placement in OWN or e.holder in apart))
        gathered = gather_snapshots(state.workers, {} if is_keeper else own, self._rank)
        with state.gathered([self._rank]):
            if is_keeper:
                ranks = dict(enumerate(gathered)) | {self._rank: own}
                executor = ThreadPoolExecutor(1, "hvdtape-backup")
                self._writing = executor.submit(self._stage(inventory, record, ranks))
                executor.shutdown(wait=False)

    def save_alone(self, inventory: Inventory, record: Json, own: Snapshot) -> None:
        """Saves without a collective, when the other ranks are gone, and their own state with
        them."""
        own = copy_to_host(inventory.placed(*OWN)) | own
        try:
            self._stage(inventory, record, {self._state.rank: own})()
        finally:
            self.close()

    def wait(self) -> None:
        self._on_keeper(self._wait)

    def delete(self) -> None:
        self.wait()
        self._on_keeper(self._files.delete)

    def close(self) -> None:
        """Finishes the write that is under way, and releases the folder. This is no collective."""
        self._weights = None
        try:
            self._wait()
        finally:
            self._files.release()

    def _on_keeper(self, work: Callable[[], Json]) -> Json:
        """Every rank returns what `work` returns on the keeper, or raises as it does."""
        own = work if self._state.rank == self._rank else lambda: None
        return run_on_all(self._state.exchange, "the backup", own, BackupError)[self._rank]

    def _name_local_variables(self) -> None:
        """Registers the backup's local variables, before the optimizers are built and shard the
        others."""
        state, holders = self._state, self.record["holders"]
        if holders != list(range(size := state.workers.size)):
            raise BackupError(
                f"The backup in {self.folder} holds the local variables of the ranks {holders}, "
                f"and this job has {size} ranks, so some would be lost or start anew. Resume on "
                f"the {self.record['ranks']} ranks that wrote it, or load its weights file and "
                "choose another folder."
            )
        keys = {f"weight.{place}": weight for place, weight in enumerate(state.model.weights)}
        for hook in (hook for hook in state.hooks if hook.sharding):
            for key in set(keys).intersection(self.record["sharded"]):
                hook.register_local_var(keys[key])

    def _load_on_keeper(self, inventory: Inventory) -> Snapshot:
        """Loads the shared variables, and returns the values that a broadcast would not spread."""
        assert self._found
        values = self._found.values(inventory)
        shared = {name: value for name, value in values.items() if "/" not in name}
        try:
            self._saved.load(self._found.weights)
            restore(inventory, shared)
        except ValueError as error:
            raise BackupError(
                f"The backup in {self.folder} does not fit this model. Build the same model "
                f"first, or choose another folder. The cause: {error}"
            ) from error
        per_rank = {name: value for name, value in values.items() if "/" in name}
        return only(shared, Kind.CODEC, Kind.CALLBACK) | per_rank

    def _with_metrics_of_lost_ranks(self, metrics: Inventory, stored: Snapshot) -> Snapshot:
        state = self._state
        ranks = range(state.rank, self.record["ranks"], state.workers.size)
        found: dict[str, list[Nest]] = {
            entry.key: [stored.get(f"rank{r}/{entry.key}") for r in ranks] for entry in metrics
        }
        entries = metrics.where(lambda entry: len(ranks) > 1 and None not in found[entry.key])
        copies = {id(entry.holder): np.concatenate(found[entry.key]) for entry in entries}
        totals = total_states(state.model.metrics, copies)
        return {entry.key: [totals[id(entry.holder)]] for entry in entries}

    def _stage(
        self, inventory: Inventory, record: Json, ranks: Mapping[int, Snapshot]
    ) -> Callable[[], None]:
        """Copies all that a backup holds. Returns a function that writes it, and touches no
        variable."""
        outer = optimizers_of(self._state.model)
        optimizers = list({*outer, *(leaf for found in outer for leaf in leaves(found))})
        weights = self._weights = WeightsFile(self._saved, optimizers, self._weights)
        values = copy_to_host(
            inventory.placed(*SHARED).where(lambda e: not weights.holds(e.holder))
        )
        for start, window in inventory.windows.items():
            # Keras's own accumulators are in the weights file, but no others.
            if window.own_counters and not window.is_empty():
                sums = inventory.placed(Placement.SHARDED).entries
                own_sums = [entry for entry in sums if entry.key.startswith(start)]
                values |= copy_to_host(dataclasses.replace(inventory, entries=own_sums))
        for rank, own in ranks.items():
            values |= {f"rank{rank}/{key}": value for key, value in own.items()}
        local = inventory.of(Kind.WEIGHT).placed(Placement.LOCAL)
        record = record | {"sharded": [entry.key for entry in local], "holders": sorted(ranks)}
        return functools.partial(self._files.write, weights.write, values, record)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
