"""Combines a value that each replica's step has returned, and that is no metric's result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._comm.notes import Stack


class _Values(NamedTuple):
    """The values that several ranks' replicas with one index have returned."""

    ranks: np.ndarray
    values: np.ndarray
    share: np.ndarray
    """Each rank's samples, on all its replicas."""
    is_first_of_rank: np.ndarray


def merge(stacks: Sequence[Stack], replicas: slice, method: str, by_process: bool) -> tf.Tensor:
    """Combines one value over the ranks that got furthest. A rank's first array holds its step's
    number and its replicas' samples, and `replicas` selects the arrays with the value."""
    last = max(stack.arrays[0][:, 0].max() for stack in stacks)
    found = [part for part in _active(stacks, replicas, last) if len(part.ranks)]
    if not found:
        return tf.constant(stacks[0].arrays[replicas][0][0])
    if method == "concat":
        arrays = [p.values[:, None] if p.values.ndim == 1 else p.values for p in found]
        ranks = [np.repeat(p.ranks, a.shape[1]) for p, a in zip(found, arrays, strict=True)]
        rows = [a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]) for a in arrays]
        return tf.constant(np.concatenate(rows)[np.argsort(np.concatenate(ranks), kind="stable")])
    if method == "first" or sum(len(part.ranks) for part in found) == 1:
        return tf.constant(min(found, key=lambda part: part.ranks[0]).values[0])
    if len(shapes := list(dict.fromkeys(part.values.shape[1:] for part in found))) > 1:
        raise ValueError(
            f"The step returned values of shapes {shapes}, which cannot be added. Return scalars, "
            "or use distribute_reduction_method='concat'."
        )
    _, values, share, is_first = map(np.concatenate, zip(*found, strict=True))
    if method == "auto" and by_process:
        # A rank's replicas add up, and the ranks count by their samples.
        return tf.constant((values.T * share).T.sum(axis=0) / share[is_first].sum())
    return tf.constant(values.mean(axis=0) if method == "mean" else values.sum(axis=0))


def _active(stacks: Sequence[Stack], replicas: slice, last: int) -> Iterator[_Values]:
    for members, arrays in stacks:
        counts = arrays[0][:, 1:] * (arrays[0][:, :1] == last)
        for replica, values in enumerate(arrays[replicas]):
            chosen, is_first = counts[:, replica] > 0, ~counts[:, :replica].any(axis=1)
            yield _Values(members[chosen], values[chosen], counts[chosen].sum(1), is_first[chosen])
