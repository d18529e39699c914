"""Finds the layers that hold variables, and tells which batch norms span the ranks."""

import functools
from collections.abc import Sequence

import keras

from hvdtape._compat import heap, keras_compat, private
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import VariableSet

MOMENTS = "BatchNormalization._moments"
_KNOWN = "hvdtape_has_known_layers"


def is_synchronized(layer: keras.Layer) -> bool:
    return isinstance(private.get(layer, MOMENTS), functools.partial)


def owners_of(variables: Sequence[Variable]) -> list[keras.Layer]:
    """Returns the layers that own these variables, and their sublayers. It searches the heap, since
    a variable has no link to its layer."""
    wanted = VariableSet(variables)
    found: dict[int, keras.Layer] = {}
    for layer in heap.instances_of(keras.Layer):
        is_whole = keras_compat.is_constructed(layer) and id(layer) not in found
        if is_whole and any(weight in wanted for weight in layer.weights):
            found |= {id(inner): inner for inner in keras_compat.layers_of(layer)}
    return list(found.values())


def note_as_known(variables: Sequence[Variable]) -> None:
    """Marks variables whose batch norm layers need no further check."""
    for variable in variables:
        vars(variable)[_KNOWN] = True


def require_synchronized(variables: Sequence[Variable]) -> None:
    """Refuses Keras's `synchronized=True`, which spans a strategy's replicas but not the ranks."""
    new = [v for v in variables if hasattr(v, "path") and _KNOWN not in vars(v)]
    layers = owners_of(new) if new else []
    for layer in layers:
        is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
        if is_batch_norm and layer.synchronized and layer.trainable and not is_synchronized(layer):
            raise ValueError(
                f"The layer {layer.name!r} has synchronized=True, but Keras alone would normalize "
                "each rank's batch by itself. Call hvd.distribute(model) before the first step."
            )
    note_as_known([*new, *(weight for layer in layers for weight in layer.weights)])
