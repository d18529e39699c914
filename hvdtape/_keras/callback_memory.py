"""Carries what stock callbacks have learnt over to a `fit` that begins again, on any rank."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np

from hvdtape._types import Json

_REMEMBERED = {
    "ModelCheckpoint": ("best",),
    "EarlyStopping": ("best", "best_epoch", "wait"),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
}
Callbacks = Sequence[keras.callbacks.Callback]


def remember(callbacks: Callbacks) -> dict[str, Json]:
    return {
        key: np.asarray(getattr(callback, name)).tolist()
        for key, callback, name in _attributes(callbacks)
        if hasattr(callback, name)
    }


def recall(callbacks: Callbacks, memory: dict[str, Json]) -> None:
    for key, callback, name in _attributes(callbacks):
        if key in memory:
            setattr(callback, name, memory[key])


def best_weights(callbacks: Callbacks) -> dict[str, np.ndarray]:
    return {
        f"best.{place}.{index}": value
        for place, callback in enumerate(_of_kind(callbacks, "EarlyStopping"))
        for index, value in enumerate(callback.best_weights or ())
    }


def recall_best_weights(callbacks: Callbacks, arrays: dict[str, np.ndarray]) -> None:
    for place, callback in enumerate(_of_kind(callbacks, "EarlyStopping")):
        found = [value for key, value in arrays.items() if key.startswith(f"best.{place}.")]
        callback.best_weights = found or None


def keep_logs(callbacks: Callbacks) -> None:
    """A `CSVLogger` would start its file again."""
    for callback in _of_kind(callbacks, "CSVLogger"):
        callback.append = True


def _attributes(callbacks: Callbacks) -> Iterator[tuple[str, keras.callbacks.Callback, str]]:
    for kind, names in _REMEMBERED.items():
        for place, callback in enumerate(_of_kind(callbacks, kind)):
            yield from ((f"{kind}.{place}.{name}", callback, name) for name in names)


def _of_kind(callbacks: Callbacks, kind: str) -> Callbacks:
    return [found for found in callbacks if isinstance(found, getattr(keras.callbacks, kind))]
