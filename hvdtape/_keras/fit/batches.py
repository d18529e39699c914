"""Takes batches from Keras's iterators, and makes up one for a replica that has none."""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Nest
from hvdtape._engines.strategy import replica_count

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


def sample_count(data: Nest) -> int:
    """Read from a shape, so that nothing waits for the device."""
    for part in tf.nest.flatten(data):
        if part is not None and len(getattr(part, "shape", ())):
            return int(part.shape[0])
    return 1


def zeros_like(structure: Nest) -> Nest:
    """A batch of zeros, from an iterator's `element_spec` or from an empty batch."""

    def zeros(part: Nest) -> Nest:
        part = compat.spec_of_one_replica(part)
        if not hasattr(part, "shape"):
            return None
        if isinstance(part, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            raise ValueError(
                "A rank has no batch at all, and none can be made up for ragged or sparse "
                "inputs. Give every rank at least one sample."
            )
        return tf.zeros([size or 1 for size in part.shape], part.dtype)

    return tf.nest.map_structure(zeros, structure)
