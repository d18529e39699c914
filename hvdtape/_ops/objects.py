"""Collectives on Python objects. They unpickle what other ranks send, so those must be trusted."""

import functools
import pickle
from collections.abc import Callable
from typing import TypeVar

import cloudpickle
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.job import current
from hvdtape._compat.types import Keyword
from hvdtape._ops.arguments import Among
from hvdtape._ops.collectives.tensors import broadcast_bytes

Object = TypeVar("Object")


@tf.autograph.experimental.do_not_convert
def broadcast_object(
    obj: Object,
    root_rank: int = 0,
    name: str | None = None,
    *,
    process_set: Among = None,
) -> Object:
    """Sends one rank's Python object to all. In a `tf.function`, it runs once, during tracing.

    Args:
        obj: Anything that pickle or cloudpickle takes. Only the root's is used.
        root_rank: The rank whose value counts.
        name: Horovod's; it changes nothing.
        process_set: The ranks that take part, if not all do.

    Returns:
        The object of `root_rank`.

    Examples:
        >>> hvd.broadcast_object({"from": hvd.rank()}, root_rank=1)
        {'from': 1}
    """
    workers = current.workers(process_set=process_set)
    root = current.place_of_root(root_rank, workers, process_set)
    if workers.is_alone:  # With no other rank, the object need not be picklable.
        return obj
    data = _dumps(obj) if workers.rank == root else b""
    with tf.init_scope():
        return pickle.loads(broadcast_bytes(workers, data, root, "broadcast_object"))


def broadcast_object_fn(
    root_rank: int = 0, name: str | None = None, **options: Keyword
) -> Callable[[Object], Object]:
    """Fixes the arguments of `broadcast_object`.

    Args:
        root_rank: The rank whose value counts.
        name: Horovod's; it changes nothing.
        **options: The other options of `broadcast_object`.

    Returns:
        A function that takes the object.

    Examples:
        >>> hvd.broadcast_object_fn(root_rank=1)(hvd.rank())
        1
    """
    return functools.partial(broadcast_object, root_rank=root_rank, name=name, **options)


@tf.autograph.experimental.do_not_convert
def allgather_object(
    obj: Object, name: str | None = None, *, process_set: Among = None
) -> list[Object]:
    """Gives every rank all ranks' Python objects. In a `tf.function`, it runs during tracing.

    Args:
        obj: Anything that pickle or cloudpickle takes.
        name: Horovod's; it changes nothing.
        process_set: The ranks that take part, if not all do.

    Returns:
        The objects, in rank order.

    Examples:
        >>> hvd.allgather_object("ab"[hvd.rank()])
        ['a', 'b']
    """
    workers = current.workers(process_set=process_set)
    if workers.is_alone:  # With no other rank, the object need not be picklable.
        return [obj]
    with tf.init_scope():
        messages = workers.exchange(Call("allgather_object"), _dumps(obj))
    return [pickle.loads(message) for message in messages]


def _dumps(obj: object) -> bytes:
    """Prefers plain pickle. cloudpickle copies the script's classes, which breaks `isinstance`."""
    try:
        return pickle.dumps(obj)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(obj)
