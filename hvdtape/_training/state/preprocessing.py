"""What preprocessing layers hold outside their variables: cached values and vocabularies."""

import hashlib
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator

_ROUNDING = 1e-3


def caching_layers(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Returns the layers that compute from a cache, which `finalize_state` fills from variables."""
    return [layer for layer in layers if hasattr(layer, "finalize_state") and layer.weights]


def require_adapted_alike(workers: Communicator, layers: Sequence[keras.Layer], root: int) -> None:
    """Raises on all ranks if a `Normalization` was adapted to other data than the root's. One that
    was not adapted at all is fine, since it takes the root's values."""
    found = [m for m in layers if isinstance(m, keras.layers.Normalization) and m.weights]
    if not found:
        return
    own = [[np.asarray(v, np.float64).ravel().tolist() for v in m.weights[:2]] for m in found]
    notes = workers.poll("Normalization layers", own)
    roots = workers.exchange_json("Normalization layers", own if workers.rank == root else None)[
        root
    ]
    for rank, moments in notes.items():
        for layer, (mean, variance), expected in zip(found, moments, roots, strict=False):
            spread = _ROUNDING * np.sqrt(expected[1])
            is_new = not np.any(mean) and np.all(np.equal(variance, 1))
            is_same = np.allclose(
                [mean, np.sqrt(variance)], [expected[0], np.sqrt(expected[1])], _ROUNDING, spread
            )
            if not (is_new or is_same):
                raise ValueError(
                    f"The layer {layer.name!r} was adapted to other data on rank "
                    f"{workers.members[rank]} than on rank {workers.members[root]}. Call `adapt` "
                    "on all of the data, before hvd.shard."
                )


def refresh(layer: keras.Layer) -> bool:
    """Refills the layer's cache from its variables, and returns whether that changed it."""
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
