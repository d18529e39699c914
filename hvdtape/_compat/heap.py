"""Searches Python's heap for the links that the frameworks lack, such as from a variable to its
layer. A search is slow, so it has no place in a step."""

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
    """Python does not list the objects that `gc.freeze` has set aside. So after each freeze, they
    are thawed once, and those of `_KINDS` are remembered."""

    def __init__(self) -> None:
        self._frozen: list[weakref.ref[object]] = []
        # It is listed until the next freeze. This class is older than any object that is sought.
        self._witness: object = tf.Variable

    def objects(self) -> list[object]:
        listed = gc.get_objects()
        if id(self._witness) in map(id, listed):
            return listed + [found for held in self._frozen if (found := held()) is not None]
        del listed
        gc.collect()  # Garbage that is frozen would never be freed.
        gc.unfreeze()
        sought = _of_kind(gc.get_objects(), _KINDS)
        gc.freeze()
        self._frozen, self._witness = list(map(weakref.ref, sought)), []
        return sought


_heap = _Heap()


def instances_of(*kinds: type[_Instance]) -> list[_Instance]:
    assert all(issubclass(kind, _KINDS) for kind in kinds)
    return _of_kind(_heap.objects(), kinds)


def _of_kind(objects: list[object], kinds: tuple[type[_Instance], ...]) -> list[_Instance]:
    # `isinstance` would ask each object for its class, which some proxies answer by importing.
    types = {found for found in set(map(type, objects)) if issubclass(found, kinds)}
    # After `gc.unfreeze`, a remembered object is also listed.
    instances = {id(item): item for item in objects if type(item) in types}
    return cast(list[_Instance], list(instances.values()))
