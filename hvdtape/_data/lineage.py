"""What a `tf.data.Dataset` is made of, as far as that decides its order. Nothing is read."""

import zlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Json

Dataset: TypeAlias = tf.data.Dataset
_NEUTRAL = ("Map", "Batch", "Shuffle", "Prefetch", "Repeat", "Cache", "Options", "Zip")
_READING = ("FlatMap", "Interleave", "TFRecord", "TextLine", "TensorSlice", "Range")
_NO_GLOBAL_SEED = 87654321
MOST_BUFFERED = 1 << 20
"""Places in shuffles' buffers. Even an empty one takes 150 bytes of a state, and time to save."""


def nodes(dataset: Dataset, kind: str = "") -> list[Dataset]:
    """It and its inputs, the last made first. `kind` is a part of their classes' names."""
    own = [dataset] if kind in type(dataset).__name__ else []
    return own + [node for found in _inputs(dataset) for node in nodes(found, kind)]


def is_sharded_by_batch(dataset: Dataset) -> bool:
    kinds = (type(node).__name__ for node in nodes(dataset))
    return "Shard" in next((kind for kind in kinds if "Shard" in kind or "Batch" in kind), "")


def keeps_order_of_whole(dataset: Dataset, size: int) -> bool:
    """Whether the ranks' first batches together are the start of the data, for any `size`."""
    shards = nodes(dataset, "Shard")
    if len(shards) > 1 or (not shards and size > 1):
        return False
    before = nodes(shards[0], "Shuffle") if shards else []
    return len(before) == len(nodes(dataset, "Shuffle")) and all(map(any, map(_seeds, before)))


def inner_shuffles(dataset: Dataset) -> list[Dataset]:
    """An iterator draws their seeds only once it is read, and those of the others at once."""
    found = (inner for outer in nodes(dataset, "Shuffle") for inner in nodes(outer, "Shuffle")[1:])
    return _distinct(found)


def counted_shuffles(dataset: Dataset) -> list[Dataset]:
    """Those that may have ended, and that draw seeds at other times than an iterator's making."""
    found = inner_shuffles(dataset)
    for node in (*nodes(dataset, "Repeat"), *nodes(dataset, "Concatenate")):
        below = _inputs(node)
        if "Repeat" in type(node).__name__ and is_endless(node) and is_endless(dataset):
            # What it reaches through maps starts again as it ends, and so is in every state.
            while _passes_on(below[0]):
                below = _inputs(below[0])
            if "Shuffle" in type(below[0]).__name__:
                below = _inputs(below[0])
        found += [shuffle for branch in below for shuffle in nodes(branch, "Shuffle")]
    return _distinct(filter(_reshuffles, found))


def has_useful_state(dataset: Dataset) -> bool:
    """A cache's state is all that it holds. A mixture, once loaded, never ends if a part had."""
    parts = (part for found in nodes(dataset, "DirectedInterleave") for part in _inputs(found))
    buffers = (int(compat.get(node, "Dataset._buffer_size")) for node in nodes(dataset, "Shuffle"))
    is_small = not nodes(dataset, "Cache") and sum(buffers) <= MOST_BUFFERED
    return is_small and all(map(is_endless, parts))


def is_endless(dataset: Dataset) -> bool:
    return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def is_shuffled_by_chance(dataset: Dataset) -> bool:
    """Whether another process that ran the same code would get another order."""
    seeds = list(map(_seeds, nodes(dataset, "Shuffle")))
    if not all(map(any, seeds)):
        return True
    # Keras's loaders of folders draw a missing seed from NumPy, which the global seed would fix.
    from_folder = any(hasattr(node, "file_paths") for node in nodes(dataset))
    return from_folder and any(g == _NO_GLOBAL_SEED and _was_just_drawn(own) for g, own in seeds)


def order_before_shard(dataset: Dataset) -> Json:
    """All ranks must have the same, or their parts overlap."""
    shuffled = (found for found in nodes(dataset, "Shard") if nodes(found, "Shuffle"))
    return [[*map(_seeds, nodes(found, "Shuffle")), *_sources(found, True)] for found in shuffled]


def shuffled_contents(dataset: Dataset) -> Json:
    """Equal on ranks that shuffle the same data. None unless that can be told."""
    kinds = [type(node).__name__ for node in nodes(dataset)]
    is_plain = all(any(word in kind for word in (*_NEUTRAL, *_READING)) for kind in kinds)
    sources = list(_sources(dataset, in_order=False))
    return sources if is_plain and nodes(dataset, "Shuffle") and any(sources) else None


def form(dataset: Dataset) -> Json:
    """An iterator's state fits another pipeline only if this is the same."""
    sizes = [compat.get(node, "Dataset._batch_size") for node in nodes(dataset, "Batch")]
    kinds = [type(node).__name__ for node in nodes(dataset)]
    facts = [tf.__version__, str(dataset.element_spec), int(dataset.cardinality())]
    return [*facts, kinds, [size and int(size) for size in sizes], list(_sources(dataset, True))]


def _inputs(dataset: Dataset) -> list[Dataset]:
    return list(compat.get(dataset, "Dataset._inputs")())


def _distinct(datasets: Iterable[Dataset]) -> list[Dataset]:
    return list({id(dataset): dataset for dataset in datasets}.values())


def _passes_on(dataset: Dataset) -> bool:
    """Whether it keeps its input's iterator for as long as it lives."""
    return type(dataset).__name__.strip("_") in ("MapDataset", "ParallelMapDataset")


def _reshuffles(shuffle: Dataset) -> bool:
    return compat.get(shuffle, "Dataset._reshuffle_each_iteration") is not False


def _seeds(shuffle: Dataset) -> list[int]:
    """The global one, and its own. Both are 0 if it has none."""
    return [int(compat.get(shuffle, f"Dataset.{name}")) for name in ("_seed", "_seed2")]


def _sources(dataset: Dataset, in_order: bool) -> Iterator[int]:
    """A digest of each tensor in memory. Of numbers, the first rows stand for all."""
    for node in nodes(dataset, "TensorSlice"):
        for tensor in compat.get(node, "Dataset._tensors"):
            if tensor.dtype == tf.string:
                hashes = tf.strings.to_hash_bucket_fast(tensor, 2**62).numpy()
                yield zlib.crc32((hashes if in_order else np.sort(hashes, axis=None)).tobytes())
                if not in_order:
                    return  # Their labels are in the same order, whichever that is.
            elif tensor.dtype != tf.variant:
                yield zlib.crc32(np.asarray(tensor[:64]).tobytes())


def _was_just_drawn(seed: int) -> bool:
    """By `np.random.randint(1e6)`. The generator still holds its last few hundred words."""
    name, words, used, *_ = np.random.get_state()
    again = np.random.RandomState()
    again.set_state((name, words, 0))  # type: ignore[arg-type]
    return seed in again.randint(2**20, size=int(used))
