"""Finds the backup that a `fit` goes on from, and hands each rank its part."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

from hvdtape._base.log import logger
from hvdtape._base.types import Json
from hvdtape._keras.fit.call import FitCall
from hvdtape._keras.fit.resumption import Progress, Resumption, continue_logs
from hvdtape._keras.fit.state import optimizers_of
from hvdtape._state.backup_files import BackupFiles
from hvdtape._state.backup_format import FORMAT, BackupError, WholeBackup
from hvdtape._state.inventory import Inventory, Kind
from hvdtape._state.older_formats import upgrade_metadata, upgrade_values
from hvdtape._state.snapshot import Snapshot, only, restore
from hvdtape._state.sync import broadcast_snapshot


def on_keeper(call: FitCall, work: Callable[[], Json]) -> Json:
    """Collective. Every rank returns what `work` returns on the keeper, or raises as it does."""
    assert call.keeper is not None
    result, failure = None, None
    try:
        result = work() if call.state.rank == call.keeper else None
    except BackupError as error:
        failure = error
    own = [result, failure and str(failure)]
    result, message = call.state.exchange("the backup", own)[call.keeper]
    if message:
        raise failure or BackupError(message)
    return result


class StoredFit:
    def __init__(
        self, call: FitCall, metadata: Json, backup: WholeBackup | None, folder: str
    ) -> None:
        """Only the keeper has the `backup`."""
        self._call, self._state = call, call.state
        self._metadata, self._backup, self._folder = metadata, backup, folder
        fields = {field.name for field in dataclasses.fields(Progress)} & set(metadata)
        progress = Progress(**{name: metadata[name] for name in fields})
        # Whoever asks for more epochs than before wants to go on.
        is_stopped = progress.is_stopped and call.epochs <= metadata["epochs"]
        self.progress = dataclasses.replace(progress, is_stopped=is_stopped)

    @classmethod
    def find(cls, call: FitCall, files: BackupFiles) -> "StoredFit | None":
        """Collective."""
        found: list[WholeBackup] = []

        def look() -> Json:
            scratch = Path(call.cleanup.enter_context(tempfile.TemporaryDirectory()))
            if backup := files.find(scratch):
                found.append(backup)
                is_old = backup.metadata.get("hvdtape_format") != FORMAT
                return (
                    upgrade_metadata(backup.metadata, backup.values) if is_old else backup.metadata
                )
            return None

        if (metadata := on_keeper(call, look)) is None:
            return None
        continue_logs(call)
        return cls(call, metadata, next(iter(found), None), files.folder)

    def resume(self, steps: int | None) -> None:
        """`steps` is the length of an epoch on this rank."""
        state, model, progress = self._state, self._state.model, self.progress
        batch = on_keeper(self._call, lambda: self._batches_to_skip(steps))
        self.progress = progress = dataclasses.replace(progress, batch=batch)
        keys = {f"weight.{place}": weight for place, weight in enumerate(model.weights)}
        for hook in (hook for hook in state.hooks if hook.sharding):  # Before it is built.
            for key in set(keys).intersection(self._metadata.get("sharded", ())):
                hook.register_local_var(keys[key])
        if "built_for" not in self._metadata and model.built:  # As stock Keras does.
            places = {id(variable): place for place, variable in enumerate(model.weights)}
            state.build_optimizers([[places[id(v)] for v in model.trainable_weights]])
        Resumption(self._call, progress, self._load).begin()

    def _batches_to_skip(self, steps: int | None) -> int:
        """An older backup has no place in the data, and so fits only the same division."""
        progress, size = self.progress, len(self._call.job.notes)
        then, now = (progress.ranks or size, self._metadata.get("steps", steps)), (size, steps)
        if self._metadata.get("sharded") and self._ranks_with_parts() != set(range(size)):
            logger.warning(
                "The backup holds the local variables of the ranks %s, and this job has %d ranks. "
                "Those of any other rank are lost, or start anew.",
                sorted(self._ranks_with_parts()),
                size,
            )
        if progress.batch and not progress.ranks:
            logger.warning(
                "The backup does not say how many ranks wrote it. Epoch %d goes on at batch %d, "
                "which sees each sample once only if their number is the same.",
                progress.epoch + 1,
                progress.batch,
            )
        if progress.data or not progress.batch or then == now:
            return progress.batch
        logger.warning(
            "The backup was written with %s ranks and %s steps, and this job has %s ranks and %s "
            "steps. So epoch %d starts again, from the backup's weights.",
            *then,
            *now,
            progress.epoch + 1,
        )
        return 0

    def _ranks_with_parts(self) -> set[int]:
        assert self._backup
        starts = {name.partition("/")[0] for name in self._backup.values if "/" in name}
        return {int(start.removeprefix("rank")) for start in starts}

    def _load(self, inventory: Inventory) -> Snapshot:
        state, sent = self._state, {}
        with contextlib.ExitStack() as stack:
            for sharding in state.shardings:
                stack.enter_context(sharding.state.loading_on(state.root))
            on_keeper(self._call, lambda: sent.update(self._load_on_keeper(inventory)))
        state.model.reset_metrics()  # The weights file has the keeper's.
        own: Snapshot = {}
        for name, value in broadcast_snapshot(state.workers, sent, state.root).items():
            rank, _, key = name.rpartition("/")
            if rank in ("", f"rank{state.rank}"):
                own[key] = value
            elif Kind.of_key(key) is Kind.CALLBACK:  # It may now run on another rank.
                own.setdefault(key, value)
        for entry in inventory.where(lambda entry: entry.key in self._metadata.get("sharded", ())):
            state.local.add(entry.holder)  # With no step to run, no tape would say so.
        return own

    def _load_on_keeper(self, inventory: Inventory) -> Snapshot:
        """Returns what no broadcast of variables would bring to the others."""
        assert self._backup
        state, values = self._state, self._backup.values
        try:
            state.model.load_weights(self._backup.weights)
        except ValueError as error:
            raise BackupError(
                f"The backup in {self._folder} does not fit this model. Build the same model "
                f"before fit, or give BackupAndRestore another folder. Keras says: {error}"
            ) from error
        if self._metadata["hvdtape_format"] != FORMAT:
            local = [*state.local, *(v for hook in state.hooks for v in hook.local_variables)]
            optimizers = optimizers_of(state.model)
            values = upgrade_values(self._metadata, values, inventory, optimizers, local)
        shared = {name: value for name, value in values.items() if "/" not in name}
        restore(inventory, shared)
        per_rank = {name: value for name, value in values.items() if "/" in name}
        return only(shared, Kind.CODEC, Kind.CALLBACK) | per_rank
