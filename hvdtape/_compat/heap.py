"""Searches Python's heap for the links that the frameworks lack, such as from a variable to its
layer. That is slow, unless few objects have been made since the last search."""

import gc
import weakref
from typing import TypeVar, cast

import keras
import tensorflow as tf

_Instance = TypeVar("_Instance")
_KINDS = (
    keras.Layer,
    keras.Metric,
    keras.Optimizer,
    tf.Variable,
    tf.types.experimental.PolymorphicFunction,
)
"""What can be searched for."""


class _Heap:
    """Remembers the objects of `_KINDS`, so that a search need only see what is new.

    The collector moves objects to older generations, and `gc.freeze` hides them, but never a newer
    one without the older. So a list that has a witness, made at the last search, has all since.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._witness: object = tf.Variable  # This class is older than any object that is sought.

    def search(self) -> list[object]:
        witness: list[object] = []
        listed = gc.get_objects(0) + gc.get_objects(1)
        if id(self._witness) not in map(id, listed):
            listed = gc.get_objects()
            if id(self._witness) not in map(id, listed):
                del listed
                # The thaw ends with a freeze, which hides the witness that was made above.
                listed, witness = _list_with_frozen(), []
        self._known.update({id(found): found for found in _of_kind(listed, _KINDS)})
        self._witness = witness
        return list(self._known.values())


_heap = _Heap()


def instances_of(*kinds: type[_Instance]) -> list[_Instance]:
    assert all(issubclass(kind, _KINDS) for kind in kinds)
    return _of_kind(_heap.search(), kinds)


def _list_with_frozen() -> list[object]:
    gc.collect()  # Garbage that is frozen would never be freed.
    gc.unfreeze()
    listed = gc.get_objects()
    gc.freeze()
    return listed


def _of_kind(objects: list[object], kinds: tuple[type[_Instance], ...]) -> list[_Instance]:
    # `isinstance` would ask each object for its class, which some proxies answer by importing.
    types = {found for found in set(map(type, objects)) if issubclass(found, kinds)}
    return cast(list[_Instance], [item for item in objects if type(item) in types])
