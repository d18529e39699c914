"""What a `tf.data.Dataset` is made of, as far as that decides its order. Nothing is read."""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json

Dataset: TypeAlias = tf.data.Dataset
_BATCHES = ("Batch", "PaddedBatch", "ParallelBatch")
_KEEP_ROWS = (*_BATCHES, "Shuffle", "Prefetch", "Cache", "Options", "Zip")
_KEEP_ORDER = (*_BATCHES, "Map", "ParallelMap", "Prefetch", "Cache", "Options", "Zip")
_READERS = "TFRecord|TextLine|FixedLengthRecord"
BY_ELEMENT = tf.data.experimental.AutoShardPolicy.DATA
MOST_BUFFERED = 1 << 20
"""The largest total size of shuffle buffers whose state is saved. Even an empty slot takes 150
bytes."""


def nodes(dataset: Dataset, kind: str = "") -> list[Dataset]:
    """Returns the dataset and its inputs, outermost first, whose class names contain `kind`."""
    own = [dataset] if kind in type(dataset).__name__ else []
    return own + [node for found in inputs(dataset) for node in nodes(found, kind)]


def is_sharded_by_batch(dataset: Dataset) -> bool:
    kinds = (type(node).__name__ for node in nodes(dataset))
    return "Shard" in next((kind for kind in kinds if "Shard" in kind or "Batch" in kind), "")


def keeps_order_of_whole(dataset: Dataset, size: int) -> bool:
    """Whether the ranks' first batches together are the start of the data, for any `size`."""
    shards = nodes(dataset, "Shard")
    if len(shards) > 1 or (not shards and size > 1):
        return False
    before = nodes(shards[0]) if shards else nodes(dataset)
    later = (node for node in nodes(dataset) if all(node is not found for found in before))
    keeps_rows = all(_kind(node) in (*_KEEP_ORDER, "Repeat", "TensorSlice") for node in later)
    # A shuffle of batches would give another order with another batch size.
    shuffles = nodes(dataset, "Shuffle")
    return keeps_rows and all(any(seeds(found)) and not nodes(found, "Batch") for found in shuffles)


def seeds_that_workers_share(dataset: Dataset) -> list[list[int]]:
    """Returns the seeds of the shuffles that must agree, if a strategy shards the data by
    element."""
    policy = dataset.options().experimental_distribute.auto_shard_policy
    has_files = _calls(dataset, _READERS) or any(
        re.match(_READERS, _kind(n)) for n in nodes(dataset)
    )
    is_by_element = policy is BY_ELEMENT or (policy is type(policy).AUTO and not has_files)
    shuffles = nodes(dataset, "Shuffle") if is_by_element and not is_endless(dataset) else []
    return list(map(seeds, shuffles))


def inner_shuffles(dataset: Dataset) -> list[Dataset]:
    """Returns the shuffles that feed another. These draw a seed when first read, not when
    opened."""
    found = (inner for outer in nodes(dataset, "Shuffle") for inner in nodes(outer, "Shuffle")[1:])
    return _distinct(found)


def counted_shuffles(dataset: Dataset) -> list[Dataset]:
    """Returns the shuffles that need a `SeedCounter`. They draw seeds while they are read, and may
    have ended by the time of a backup."""
    found = inner_shuffles(dataset)
    for node in (*nodes(dataset, "Repeat"), *nodes(dataset, "Concatenate")):
        below = inputs(node)
        if "Repeat" in type(node).__name__ and is_endless(node) and is_endless(dataset):
            # A shuffle that is repeated endlessly restarts as it ends, so every state holds its
            # count.
            while _passes_on(below[0]):
                below = inputs(below[0])
            if "Shuffle" in type(below[0]).__name__:
                below = inputs(below[0])
        found += [shuffle for branch in below for shuffle in nodes(branch, "Shuffle")]
    return _distinct(filter(_reshuffles, found))


def has_useful_state(dataset: Dataset) -> bool:
    """Whether to save an iterator's state.

    A restored mixture never ends if one of its parts had ended. A cache's state is all of its data,
    which is worth saving only if no seed could bring its order back.
    """
    parts = (part for found in nodes(dataset, "DirectedInterleave") for part in inputs(found))
    buffers = (int(private.get(node, "Dataset._buffer_size")) for node in nodes(dataset, "Shuffle"))
    caches = [private.get(cache, "Dataset._filename").numpy() for cache in nodes(dataset, "Cache")]
    is_seeded = all(map(any, map(seeds, nodes(dataset, "Shuffle"))))
    is_small = not (any(caches) or (caches and is_seeded)) and sum(buffers) <= MOST_BUFFERED
    return is_small and all(map(is_endless, parts))


def is_endless(dataset: Dataset) -> bool:
    return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def may_be_endless(dataset: Dataset) -> bool:
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return is_endless(dataset)
    return any(map(is_endless, nodes(dataset))) or _calls(dataset, "GeneratorDataset|RepeatDataset")


def may_be_augmented(dataset: Dataset) -> bool:
    return _calls(dataset, "Random|PyFunc")


def cache_files(dataset: Dataset) -> list[str]:
    """Returns the files of caches that hold only this rank's part, since no shard follows them."""
    shared = {id(cache) for shard in nodes(dataset, "Shard") for cache in nodes(shard, "Cache")}
    own = (cache for cache in nodes(dataset, "Cache") if id(cache) not in shared)
    names = (private.get(cache, "Dataset._filename").numpy() for cache in own)
    return [str(Path(os.fsdecode(name)).resolve()) for name in names if name]


def tensors_in_memory(dataset: Dataset) -> list[tf.Tensor] | None:
    """Returns the tensors whose rows the dataset yields, or None if it also computes or drops
    any."""
    if not all(_kind(node) in (*_KEEP_ROWS, "TensorSlice") for node in nodes(dataset)):
        return None
    return [
        t for node in nodes(dataset, "TensorSlice") for t in private.get(node, "Dataset._tensors")
    ]


def tensors_in_order(dataset: Dataset) -> list[tf.Tensor] | None:
    """As `tensors_in_memory`, but None unless the rows come in their own order."""
    tensors = tensors_in_memory(dataset) or []
    is_plain = all(tensor.dtype != tf.variant for tensor in tensors)
    return (
        tensors if is_plain and not (nodes(dataset, "Shuffle") or nodes(dataset, "Cache")) else None
    )


def stage_that_reorders(dataset: Dataset) -> str | None:
    """Names the first stage after the shard that may drop, repeat or reorder elements, if any."""
    if (kind := _kind(dataset)) == "ParallelMap" and private.get(
        dataset, "Dataset._deterministic"
    ) == "false":
        return "map with deterministic=False"
    if kind in _BATCHES and private.get(dataset, "Dataset._drop_remainder"):
        return "batch with drop_remainder"
    if kind in _KEEP_ORDER:
        return next(filter(None, map(stage_that_reorders, inputs(dataset))), None)
    is_whole = "Shard" in kind or not (nodes(dataset, "Shard") or nodes(dataset, "Shuffle"))
    return None if is_whole else kind


def form(dataset: Dataset) -> Json:
    """Describes a pipeline. An iterator's state fits only a pipeline with the same description."""
    sizes = [private.get(node, "Dataset._batch_size") for node in nodes(dataset, "Batch")]
    kinds = [type(node).__name__ for node in nodes(dataset)]
    facts = [tf.__version__, str(dataset.element_spec), int(dataset.cardinality())]
    return [*facts, kinds, [size and int(size) for size in sizes], list(_sources(dataset))]


def inputs(dataset: Dataset) -> list[Dataset]:
    return list(private.get(dataset, "Dataset._inputs")())


def _distinct(datasets: Iterable[Dataset]) -> list[Dataset]:
    return list({id(dataset): dataset for dataset in datasets}.values())


def _passes_on(dataset: Dataset) -> bool:
    """Whether the stage keeps one iterator of its input for all of its life."""
    return type(dataset).__name__.strip("_") in ("MapDataset", "ParallelMapDataset")


def _reshuffles(shuffle: Dataset) -> bool:
    return private.get(shuffle, "Dataset._reshuffle_each_iteration") is not False


def seeds(shuffle: Dataset) -> list[int]:
    """Returns a shuffle's global seed and its own. Both are 0 if it is unseeded."""
    return [int(private.get(shuffle, f"Dataset.{name}")) for name in ("_seed", "_seed2")]


def _sources(dataset: Dataset) -> Iterator[int]:
    """Yields a digest of each tensor in memory. Of a numeric one, only the first rows are
    hashed."""
    for node in nodes(dataset, "TensorSlice"):
        for tensor in private.get(node, "Dataset._tensors"):
            if tensor.dtype == tf.string:
                yield zlib.crc32(tf.strings.to_hash_bucket_fast(tensor, 2**62).numpy().tobytes())
            elif tensor.dtype != tf.variant:
                with tf.device(HOST):
                    head = np.asarray(tensor[:64])
                yield zlib.crc32(head.tobytes())


def _kind(dataset: Dataset) -> str:
    return type(dataset).__name__.strip("_").removesuffix("Dataset")


def _calls(dataset: Dataset, ops: str) -> bool:
    """Whether a function of one of its stages has an op that matches."""
    wrapped = (f for node in nodes(dataset) for f in private.get(node, "Dataset._functions")())
    return any(has_op(found.function, ops) for found in wrapped)


def has_op(function: tf.types.experimental.ConcreteFunction, pattern: str) -> bool:
    graph = function.graph.as_graph_def()
    bodies = (graph.node, *(inner.node_def for inner in graph.library.function))
    return any(re.search(pattern, node.op) for body in bodies for node in body)
