"""Divides data between the ranks, and keeps their loops in step."""

from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

import tensorflow as tf

from hvdtape._job import current
from hvdtape._runtime.communicator import Communicator
from hvdtape._types import Nest

Element = TypeVar("Element")
_END = object()


def shard(dataset: Nest) -> Nest:
    """This rank's part: every `size()`-th element, starting at `rank()`.

    Shard before you shuffle. A `tf.distribute` strategy divides each batch by itself, so its
    replicas and workers do not count here.

    Args:
        dataset: A `tf.data.Dataset`, an array or a list, or a tuple or dict of those.
    """
    processes = current.processes()
    rank, size = (processes.rank, processes.size) if processes else (0, 1)
    if isinstance(dataset, tf.data.Dataset):
        return dataset.shard(size, rank) if processes else dataset
    if isinstance(dataset, tuple):
        return tuple(shard(part) for part in dataset)
    if isinstance(dataset, dict):
        return {name: shard(part) for name, part in dataset.items()}
    try:
        return dataset[rank::size]
    except TypeError:
        raise TypeError(
            f"A {type(dataset).__name__} cannot be sharded. Pass a tf.data.Dataset, an array or "
            "a list, or pick this rank's part with hvd.rank() and hvd.size()."
        ) from None


def lockstep(iterable: Iterable[Element]) -> Iterator[Element]:
    """Yields the elements, and ends on every rank as soon as they end on one."""
    if tf.inside_function():
        raise RuntimeError("hvd.lockstep is a Python loop. Use it outside the tf.function.")
    hosts = current.hosts()
    return _in_step(iter(iterable), hosts) if hosts else iter(iterable)


def _in_step(iterator: Iterator[Element], hosts: Communicator) -> Iterator[Element]:
    while True:
        element = next(iterator, _END)
        if any(hosts.exchange_json("lockstep", element is _END)):
            return
        yield cast(Element, element)
