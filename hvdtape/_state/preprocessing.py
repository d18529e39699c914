"""What preprocessing layers hold outside their variables: cached values and vocabularies."""

import hashlib
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Variable
from hvdtape._base.variables import identity
from hvdtape._communicator.communicator import Communicator


def caching_layers(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Those that compute from values which `finalize_state` takes from their variables."""
    return [layer for layer in layers if hasattr(layer, "finalize_state") and layer.weights]


def caching_owners(variables: Sequence[Variable]) -> list[keras.Layer]:
    """A variable has no link to its layer. The search is slow, so only a likely name starts it."""
    if not any(not v.trainable and v.name == "variance" for v in variables):
        return []
    wanted = set(map(identity, variables))
    layers = caching_layers(compat.instances_of(keras.Layer))
    return [layer for layer in layers if identity(layer.weights[0]) in wanted]


def is_adapted(layer: keras.Layer) -> bool:
    """Whether it is a `Normalization` that no longer has the mean with which it starts."""
    is_normalization = isinstance(layer, keras.layers.Normalization) and layer.weights
    return bool(is_normalization and layer.weights[0].numpy().any())


def refresh(layer: keras.Layer) -> bool:
    """Has the layer take up its variables' values. Returns whether that changed it."""
    before = _digest(layer)
    layer.finalize_state()
    return _digest(layer) != before


def require_same_state(communicator: Communicator, layers: Sequence[keras.Layer]) -> None:
    adaptable = [layer for layer in layers if hasattr(layer, "adapt")]
    if not adaptable:
        return
    notes = communicator.exchange_json("preprocessing layers", list(map(_digest, adaptable)))
    states = zip(adaptable, *notes, strict=False)
    if names := [repr(layer.name) for layer, *digests in states if len(set(digests)) > 1]:
        raise ValueError(
            f"These preprocessing layers differ between ranks: {', '.join(names)}. Call `adapt` on "
            "all of the data on every rank, before hvd.shard, or give every rank the same "
            "vocabulary or boundaries."
        )


def _digest(layer: keras.Layer) -> str:
    def is_state(name: str, value: object) -> bool:
        numbers = isinstance(value, list) and value and all(isinstance(v, float) for v in value)
        is_numeric = numbers or isinstance(value, np.ndarray | tf.Tensor | float)
        # `Discretization` leaves its summary out of saved files, and does not compute from it.
        return bool(is_numeric) and not name.startswith("_") and name != "summary"

    state = [value for name, value in sorted(vars(layer).items()) if is_state(name, value)]
    if hasattr(layer, "get_vocabulary"):
        state.append(layer.get_vocabulary())
    return hashlib.sha256(repr([np.asarray(v).tolist() for v in state]).encode()).hexdigest()
