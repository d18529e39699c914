"""Gives the backups of formats 1 and 2, and stock Keras's, the keys of today's."""

import re
from collections.abc import Sequence

import keras

from hvdtape._base.types import Json, Variable
from hvdtape._base.variables import VariableSet, identity, label
from hvdtape._state.inventory import Inventory, Kind, Placement
from hvdtape._state.snapshot import Snapshot


def upgrade_metadata(metadata: Json, values: Snapshot) -> Json:
    if "hvdtape_format" not in metadata:  # Stock Keras would repeat an unfinished epoch.
        return {"hvdtape_format": 0, "epoch": metadata["epoch"]}
    # Format 1 shows the ranks only if they had state of their own.
    ranks = len({name.partition(".")[0] for name in values if name.startswith("rank")})
    return {"ranks": ranks, "is_in_epoch": metadata["batch"] > 0, **metadata}


def upgrade_values(
    metadata: Json,
    values: Snapshot,
    inventory: Inventory,
    optimizers: Sequence[keras.Optimizer],
    local: Sequence[Variable],
) -> Snapshot:
    """Those formats number variables in their own way, so only what exists now gets a key."""
    keys = {identity(entry.holder): entry.key for entry in inventory}
    slots = [variable for optimizer in optimizers for variable in optimizer.variables]
    if metadata["hvdtape_format"] == 1:  # It took a slot's name to show whose it was.
        starts = tuple(label(variable).replace("/", "_") + "_" for variable in local)
        slots = [slot for slot in slots if slot.name.startswith(starts)]
    else:
        sharded = VariableSet(inventory.placed(Placement.SHARDED).variables)
        slots = [slot for slot in slots if slot in sharded]
    seeds, metrics = inventory.of(Kind.SEED).variables, inventory.of(Kind.METRIC).variables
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
    for name, value in metadata.get("callbacks", {}).items():
        callback, _, attribute = name.rpartition(".")
        upgraded.setdefault(f"callback.{callback}", {})[attribute] = value
    for name, value in values.items():
        if name.startswith("codec."):
            upgraded[name.replace(".tally", ".weight_sum")] = value
        elif best := re.fullmatch(r"best\.(\d+)\.\d+", name):
            state = upgraded.setdefault(f"callback.EarlyStopping.{best[1]}", {})
            state.setdefault("best_weights", []).append(value)
    return upgraded
