"""Takes batches from Keras's iterators."""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from hvdtape._comm.engines.strategy import replica_count
from hvdtape._compat.types import Nest

Batch = tuple[Nest, ...]
"""The data of one step, for each of this process's replicas."""


def fetch(strategy: tf.distribute.Strategy, iterator: Iterator[Nest], steps: int) -> list[Batch]:
    batches = []
    for data in itertools.islice(iterator, steps):
        # Keras passes a missing part of a generator's batch as an empty Optional.
        data = tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, data
        )
        if strategy.num_replicas_in_sync == 1:
            batches.append((data,))
        else:
            local = tuple(strategy.experimental_local_results(data))
            batches.append(local * (replica_count(strategy) // len(local)))
    return batches
