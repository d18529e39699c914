"""Counts a batch's rows, and makes up a batch for a rank that has none."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.types import Nest


def row_counts(batch: Nest) -> tuple[int, int]:
    """Returns two candidates for the batch's number of rows, the likelier first.

    An input need not have a row for each sample, so only labels settle it. This reads shapes alone,
    and so never waits for a device.
    """
    has_labels = isinstance(batch, tuple) and len(batch) in (2, 3) and batch[1] is not None
    sizes = [
        size
        for size in map(_length, tf.nest.flatten(batch[1] if has_labels else batch))
        if size is not None
    ]
    first = sizes[0] if sizes else 1
    if has_labels or 0 in sizes:
        return (first, first) if has_labels else (0, 0)
    return first, next((size for size in sizes if size != first), first)


def sample_count(batch: Nest) -> int:
    return row_counts(batch)[0]


def choose_counts(likelier: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Picks each rank's number of rows from its two `row_counts`, which are -1 if it has no batch.
    If only the likelier is the same on all ranks, it is a fixed size and not the batch's."""
    if (likelier == others).all():
        return likelier
    present = likelier >= 0
    is_same = [len(np.unique(counts[present])) <= 1 for counts in (likelier, others)]
    return others if is_same == [True, False] else likelier


def has_fixed_rows(element_spec: Nest) -> bool:
    """Whether the batch size is static, so that a step can take no other."""
    shapes = [getattr(spec, "shape", None) for spec in tf.nest.flatten(element_spec)]
    found = [shape for shape in shapes if shape is not None and shape.rank is not None]
    return bool(found) and all(shape.rank == 0 or shape[0] is not None for shape in found)


def has_rows(part: Nest, rows: int) -> bool:
    return _length(part) == rows


def without_rows(batch: Nest, count: int | None = None) -> Nest:
    """Drops a batch's first `count` rows, or all of them. Parts that are not arrays stay as they
    are."""
    rows = sample_count(batch)
    start = rows if count is None else min(count, rows)

    def cut(part: Nest) -> Nest:
        if not has_rows(part, rows) or isinstance(part, tf.distribute.DistributedValues):
            return part
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.slice(part, [start, *[0] * (part.shape.rank - 1)], part.shape)
        return part[start:]

    return tf.nest.map_structure(cut, batch)


def zeros_like(structure: Nest) -> Nest:
    """A batch of zeros, from an iterator's `element_spec` or from an empty batch."""

    def zeros(part: Nest) -> Nest:
        part = tf_compat.spec_of_one_replica(part)
        if not hasattr(part, "shape"):
            return None
        if isinstance(part, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            raise ValueError(
                "A rank has no batch at all, and none can be made up for ragged or sparse "
                "inputs. Give every rank at least one sample."
            )
        return tf.zeros([size or 1 for size in part.shape], part.dtype)

    return tf.nest.map_structure(zeros, structure)


def _length(part: Nest) -> int | None:
    if isinstance(part, tf.distribute.DistributedValues):
        return sum(_length(value) or 0 for value in part.values)
    shape: Sequence[int] = getattr(part, "shape", ())
    return int(shape[0]) if len(shape) else None
