"""Reads the backups of formats 1 to 3 and of stock Keras, and converts them to today's.

They have fixed names. The backup before may stand beside them as `.bkp`, and in format 3 a newer
one may not yet have moved up from `written/`. No other module knows any of this.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import h5py

from hvdtape._compat.log import logger
from hvdtape._compat.types import Json, Variable
from hvdtape._compat.variables import VariableSet, identity, is_seed, label
from hvdtape._fit.state import ModelState
from hvdtape._recovery.backups.record import Fetcher, WholeBackup
from hvdtape._recovery.backups.storage import Damage, Folder
from hvdtape._training.optimizers import optimizers_of, own_variables
from hvdtape._training.state import packing
from hvdtape._training.state.inventory import Inventory, Kind, Placement
from hvdtape._training.state.snapshot import Snapshot

_RECORD, _WEIGHTS, _STATE = "training_metadata.json", "latest.weights.h5", "hvdtape_state.npz"
_NAMES = (_RECORD, _WEIGHTS, _STATE)
_PREVIOUS, _WRITTEN, _DELETING = ".bkp", "written", "deleting"


def readers(
    folder: Folder, fetcher: Fetcher, state: ModelState
) -> Iterator[Callable[[], WholeBackup]]:
    """Yields a reader for each set of files that may belong together, the newest first."""
    names = folder.names()
    written = Folder(folder / _WRITTEN).names() if _WRITTEN in names else set()
    if _DELETING in names or not (written or names & _own_files()):
        return
    versions = [[f"{_WRITTEN}/{n}"] * (n in written) + [n, n + _PREVIOUS] for n in _NAMES]
    for place, (record, weights, rest) in enumerate(itertools.product(*versions)):
        yield functools.partial(_read, folder, fetcher, state, record, weights, rest, not place)


def remove(folder: Folder, names: set[str]) -> None:
    if found := names & {*_own_files(), "writing", _WRITTEN, _DELETING}:
        if _DELETING not in found:
            folder.touch(_DELETING)
        for name in [*found - {_DELETING}, _DELETING]:
            folder.remove(name)


def _own_files() -> set[str]:
    return {name + ending for name in _NAMES for ending in ("", _PREVIOUS)}


def _read(
    folder: Folder,
    fetcher: Fetcher,
    state: ModelState,
    record_name: str,
    weights_name: str,
    state_name: str,
    is_newest: bool,
) -> WholeBackup:
    record = fetcher.record(record_name)
    version, checksums = record.get("hvdtape_format", 0), record.get("sha256", {})
    weights = fetcher.file(weights_name, checksums.get(_WEIGHTS))
    used = [record_name, weights_name, *[state_name] * bool(version)]
    values: Snapshot = {}
    if version:
        values = _parse(
            _read_state, fetcher.file(state_name, checksums.get(_STATE)), folder / state_name
        )
    if not checksums:
        _parse(_read_weights, weights, folder / weights_name)
        if not (is_newest or all(name.endswith(_PREVIOUS) for name in used)):
            raise Damage("With no checksums, only the names show which files belong together.")

    def converted(inventory: Inventory) -> Snapshot:
        return values if version == 3 else _with_todays_keys(record, values, inventory, state)

    return WholeBackup(_convert_record(record, values, state), weights, converted)


def _parse(read: Callable[[Path], Snapshot], local: Path, path: str) -> Snapshot:
    """Parses a file that has just been read whole, so that any failure means bad content."""
    try:
        return read(local)
    except Exception as error:  # Parsers raise all kinds for bytes that they do not expect.
        raise Damage(f"{path} is not what its name says: {error}.") from error


def _read_weights(path: Path) -> Snapshot:
    def read(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            item[()]

    with h5py.File(path) as file:
        file.visititems(read)
    return {}


def _read_state(path: Path) -> Snapshot:
    with path.open("rb") as file:
        return packing.read(file)


def _convert_record(old: Json, values: Snapshot, state: ModelState) -> Json:
    holders = {int(found[1]) for name in values if (found := re.match(r"rank(\d+)", name))}
    # Stock Keras would repeat an unfinished epoch.
    record = old if "hvdtape_format" in old else {"epoch": old["epoch"], "batch": 0}
    # Format 1 shows the ranks only if they had state of their own.
    ranks, batch = record.get("ranks") or len(holders), record["batch"]
    if batch and not ranks:
        logger.warning(
            "The backup does not say how many ranks wrote it. Epoch %d goes on at batch %d, which "
            "sees each sample once only if their number is the same.",
            record["epoch"] + 1,
            batch,
        )
    ranks = ranks or state.workers.size
    places = {id(weight): place for place, weight in enumerate(state.model.weights)}
    trained = [places[id(weight)] for weight in state.model.trainable_weights]
    defaults = {"is_in_epoch": batch > 0, "epochs": 0, "sharded": [], "built_for": [trained]}
    record = defaults | record | {"ranks": ranks, "holders": sorted(holders)}
    if not record.get("data"):  # A count of batches fits only an epoch of the same length.
        record |= {"data": {"batches": [batch] * ranks}, "needs_steps": record.get("steps")}
    return record


def _with_todays_keys(
    record: Json, values: Snapshot, inventory: Inventory, state: ModelState
) -> Snapshot:
    """Converts the keys of formats 1 and 2, which number the variables in their own way."""
    keys = {identity(entry.holder): entry.key for entry in inventory}
    local = list(state.local_variables)
    slots = [v for optimizer in optimizers_of(state.model) for v in own_variables(optimizer)]
    if record.get("hvdtape_format") == 1:  # Format 1 found a variable's slots by their names.
        starts = tuple(label(variable).replace("/", "_") + "_" for variable in local)
        slots = [slot for slot in slots if slot.name.startswith(starts)]
    else:
        local_state = VariableSet(inventory.placed(Placement.LOCAL).variables)
        slots = [slot for slot in slots if slot in local_state]
    seeds, metrics = (
        list(filter(is_seed, state.model.variables)),
        inventory.of(Kind.METRIC).variables,
    )
    window = [variable for found in inventory.windows.values() for variable in found.own_state]
    upgraded: Snapshot = {}

    def rename(old: str, variables: Sequence[Variable], new: str = "") -> None:
        for place, variable in enumerate(variables):
            if (value := values.get(f"{old}.{place}")) is not None:
                key = keys[identity(variable)]
                upgraded[new + key] = [value] if Kind.of_key(key) is Kind.METRIC else value

    for rank in {name.partition(".")[0] for name in values if name.startswith("rank")}:
        own = [*seeds, *local, *slots]
        # A tape names its local variables only in the first step.
        rename(rank, seeds if f"{rank}.{len(own)}" in values else own, f"{rank}/")
        if f"{rank}.metric.{len(metrics)}" not in values:
            rename(f"{rank}.metric", metrics, f"{rank}/")
    rename("window", window)
    for name, value in record.get("callbacks", {}).items():
        callback, _, attribute = name.rpartition(".")
        upgraded.setdefault(f"callback.{callback}", {})[attribute] = value
    for name, value in values.items():
        if name.startswith("codec."):
            upgraded[name.replace(".tally", ".weight_sum")] = value
        elif best := re.fullmatch(r"best\.(\d+)\.\d+", name):
            state = upgraded.setdefault(f"callback.EarlyStopping.{best[1]}", {})
            state.setdefault("best_weights", []).append(value)
    return upgraded
