"""Takes batches from Keras's iterators."""

import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._comm.engines.strategy import replica_count
from hvdtape._compat.types import Nest

Batch = tuple[Nest, ...]
"""The data of one step, for each of this process's replicas."""


def fetch(strategy: tf.distribute.Strategy, iterator: Iterator[Nest], steps: int) -> list[Batch]:
    found = without_optionals(list(itertools.islice(iterator, steps)))
    if strategy.num_replicas_in_sync == 1:
        return [(data,) for data in found]
    local = [tuple(strategy.experimental_local_results(data)) for data in found]
    return [parts * (replica_count(strategy) // len(parts)) for parts in local]


def without_optionals(batches: list[Nest]) -> list[Nest]:
    """Keras passes a missing part of a generator's batch as an empty Optional. An iterator's
    batches all have one structure, so the first speaks for all."""
    if not any(map(_is_optional, tf.nest.flatten(batches[:1]))):
        return batches
    return tf.nest.map_structure(lambda part: None if _is_optional(part) else part, batches)


def shapes_of(batch: Batch) -> list[tuple[int, ...] | None] | None:
    """Returns the shape of each tensor in the batch, or None if it has other parts."""
    parts = tf.nest.flatten(batch)
    if not all(part is None or isinstance(part, tf.Tensor) for part in parts):
        return None
    return [part if part is None else tuple(part.shape) for part in parts]


def stacked(batches: Sequence[Batch]) -> Batch:
    """Joins batches that have the same shapes, along a new first axis."""
    columns = zip(*map(tf.nest.flatten, batches), strict=True)
    parts = [None if column[0] is None else tf.stack(column) for column in columns]
    return tf.nest.pack_sequence_as(batches[0], parts)


def _is_optional(part: object) -> bool:
    return not isinstance(part, tf.Tensor) and isinstance(part, tf.experimental.Optional)
