"""Makes entries of the inventory for what callbacks have learnt."""

import collections
from collections.abc import Sequence

import keras

from hvdtape._compat import keras_compat
from hvdtape._compat.types import Keyword, Nest
from hvdtape._fit.state import ModelState
from hvdtape._training.state.inventory import Entry, Placement, Stateful
from hvdtape._training.state.packing import copy_of

Callbacks = Sequence[keras.callbacks.Callback]
_METHODS = ("get_training_state", "set_training_state")


def callback_entries(state: ModelState, callbacks: Callbacks) -> list[Entry]:
    """Returns an entry for each callback with state, on all ranks together. Stock callbacks that
    run on every rank see the same logs, so their state is replicated."""
    holders: dict[str, Stateful] = {}
    counts: collections.Counter[str] = collections.Counter()

    def add(kind: str, holder: Stateful) -> None:
        holders[f"callback.{kind}.{counts[kind]}"] = holder
        counts[kind] += 1

    for callback in callbacks:
        for kind in keras_compat.CALLBACK_STATE:
            if isinstance(callback, getattr(keras.callbacks, kind)):
                add(kind, _Attributes(callback, keras_compat.learnt_attributes(kind)))
    stock = state.exchange("the callbacks that keep state", list(holders))
    everywhere = set(holders).intersection(*stock)
    for callback in callbacks:
        if keeps_state(callback):
            add(type(callback).__name__, UsersState(callback))
    return [
        Entry(key, Placement.REPLICATED if key in everywhere else Placement.PER_RANK, holder)
        for key, holder in holders.items()
    ]


def keeps_state(holder: object) -> bool:
    return any(hasattr(holder, method) for method in _METHODS)


class _Attributes:
    """The state of a stock callback. Keras never changes these values in place, so none is
    copied."""

    def __init__(self, callback: keras.callbacks.Callback, names: Sequence[str]) -> None:
        self._attributes, self._names = vars(callback), names

    def get_training_state(self) -> Nest:
        return {name: self._attributes[name] for name in self._names if name in self._attributes}

    def set_training_state(self, state: Nest) -> None:
        self._attributes.update(state)


class UsersState:
    def __init__(self, holder: Keyword) -> None:
        self._holder, self._name = holder, type(holder).__name__
        if not all(hasattr(holder, method) for method in _METHODS):
            raise TypeError(f"{self._name} has only one of {' and '.join(_METHODS)}. Give it both.")

    def get_training_state(self) -> Nest:
        state = self._holder.get_training_state()
        try:
            return copy_of(state)
        except TypeError as error:
            raise TypeError(
                f"{self._name}.get_training_state returned {error}, which no backup can hold. "
                "Return numbers, strings, None and arrays, in any lists, tuples and dicts."
            ) from None

    def set_training_state(self, state: Nest) -> None:
        self._holder.set_training_state(copy_of(state))
