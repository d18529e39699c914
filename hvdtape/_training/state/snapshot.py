"""The values of an inventory's entries at one moment, by their keys."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.traces import trace
from hvdtape._compat.types import Nest
from hvdtape._compat.variables import as_rows, assign_locally, local_copies, unwrap
from hvdtape._ops.codecs.state import load_parts
from hvdtape._training.state.inventory import Entry, Inventory, Kind

Snapshot: TypeAlias = dict[str, Nest]


def copy_to_host(inventory: Inventory) -> Snapshot:
    def read(entry: Entry) -> Nest:
        if entry.kind is Kind.CALLBACK:
            return entry.holder.get_training_state()
        if (rows := as_rows(entry.holder)) is not None:
            return rows.numpy()
        copies = local_copies(entry.holder)
        if entry.kind is Kind.METRIC:  # Each replica has its own.
            return [copy.numpy() for copy in copies]
        return copies[0].numpy()

    return {entry.key: read(entry) for entry in inventory}


class SnapshotsInPlace:
    """Takes snapshots that share each variable's memory, until TensorFlow copies it for an
    update."""

    def __init__(self, inventory: Inventory) -> None:
        held = inventory.without(Kind.CALLBACK, Kind.METRIC)
        self._keys = [entry.key for entry in held]
        self._variables = [local_copies(variable)[0] for variable in held.variables]
        self._callbacks = inventory.of(Kind.CALLBACK)
        self._taken = 0

    def take(self) -> Snapshot:
        self._taken += 1  # Tracing pays only from the second snapshot on.
        values = _read(self._variables) if self._taken == 1 else self._traced_read()
        return dict(zip(self._keys, values, strict=True)) | copy_to_host(self._callbacks)

    @functools.cached_property
    def _traced_read(self) -> Callable[[], list[tf.Tensor]]:
        variables = self._variables
        return functools.partial(tf_compat.call_flat, trace(lambda: _read(variables), []), [])


def _read(variables: list[tf.Variable]) -> list[tf.Tensor]:
    return list(map(tf.convert_to_tensor, variables))


def restore(inventory: Inventory, snapshot: Mapping[str, Nest]) -> None:
    """Assigns a snapshot. Unknown keys are ignored, except a codec's, which are kept until it is
    used."""
    load_parts(inventory.weights, snapshot)
    for entry in inventory.without(Kind.CODEC).where(lambda entry: entry.key in snapshot):
        value = snapshot[entry.key]
        if entry.kind is Kind.CALLBACK:
            entry.holder.set_training_state(value)
        elif entry.kind is Kind.METRIC:
            for copy, own in zip(local_copies(entry.holder), value, strict=False):
                copy.assign(tf.cast(own, copy.dtype))
        elif (rows := as_rows(entry.holder)) is not None:
            rows.assign(value)
        else:
            assign_locally(entry.holder, tf.cast(value, unwrap(entry.holder).dtype))


def only(snapshot: Mapping[str, Nest], *kinds: Kind) -> Snapshot:
    return {key: value for key, value in snapshot.items() if Kind.of_key(key) in kinds}
