"""Batches from Grain's datasets. Only a job that uses one imports this."""

import copy
import dataclasses
import itertools
import sys
from collections.abc import Sequence
from typing import TypeAlias

import grain
import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.monitors.shard_log import DataDigest, ShardLog
from hvdtape._compat import private
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json, Nest
from hvdtape._data import strided
from hvdtape._data.sightings import digest_of_items, first_rows
from hvdtape._data.source import Batches, Place, Source

Dataset: TypeAlias = grain.MapDataset | grain.IterDataset
_KEEP_ORDER = (
    *("Map", "MapWithIndex", "RandomMap", "_WithSeed", "WithOptions", "Prefetch", "ThreadPrefetch"),
)
_SHARDS = ("Slice", "_StreamPart")


class _StreamPart(grain.IterDataset):
    """Marks where a stream was sharded."""

    def __iter__(self) -> grain.DatasetIterator:
        return iter(self.parents[0])


def part_of_stream(whole: grain.IterDataset, rank: int, size: int) -> grain.IterDataset:
    numbered = whole.map_with_index(lambda index, element: (index, element))
    return _StreamPart(numbered.filter(lambda pair: pair[0] % size == rank).map(lambda p: p[1]))


def note_whole(log: ShardLog, whole: Dataset) -> None:
    """Records digests of the data's start. Grain is deterministic, so it can be read beforehand."""
    lengths = [len(node) for node in _chain(whole) if isinstance(node, grain.MapDataset)]
    if sys.maxsize in lengths:
        return
    if isinstance(whole, grain.MapDataset):
        first = first_rows(map(whole.__getitem__, range(len(whole))))
    else:
        first = first_rows(whole)
    may_be_endless = "Repeat" in map(_kind, _chain(whole)) and not isinstance(
        whole, grain.MapDataset
    )
    stream = log.name_stream("a dataset of Grain")
    log.add(stream, "", digest_of_items(first, may_be_endless=may_be_endless))
    log.add(
        f"the shuffles of {stream}",
        "",
        DataDigest([hash((*lengths, *_seeds(_chain(whole))))], None, may_be_endless),
    )


def is_sharded(dataset: Dataset) -> bool:
    return any(_kind(node) in _SHARDS for node in _chain(dataset))


def stage_that_reorders(dataset: Dataset) -> str | None:
    """Names the first stage after the shard that may drop, repeat or reorder elements, if any."""
    later = itertools.takewhile(lambda kind: kind not in _SHARDS, map(_kind, _chain(dataset)))
    harmless = (*_KEEP_ORDER, "Batch", "Source", "Range", "")
    return next((kind for kind in later if kind not in harmless), None)


def is_sharded_by_batch(dataset: Dataset) -> bool:
    marks = (*_SHARDS, "Batch")
    return next((kind for kind in map(_kind, _chain(dataset)) if kind in marks), "") != "Batch"


class GrainSource(Source):
    is_numbered = True

    def __init__(self, dataset: Dataset, element_spec: Nest, ranks: Communicator) -> None:
        self._dataset, self._spec, self._ranks = dataset, element_spec, ranks
        self._chain = chain = _chain(dataset)
        kinds = list(map(_kind, chain))
        shard = next((i for i, kind in enumerate(kinds) if kind in _SHARDS), None)
        self.is_sharded_by_batch = is_sharded_by_batch(dataset)
        self._stream = 0
        """The index in the chain of the last dataset that gives this rank's samples by index."""
        if shard is not None:
            self.keeps_order_of_whole = set(kinds[:shard]) <= {*_KEEP_ORDER, "Batch"}
            self.layout = self._describe(chain[:shard], chain[shard])

    def open(self, place: Place) -> Batches:
        dataset = self._with_only(place.rest) if place.rest else self._dataset
        return _Tensors(iter(dataset), self._spec)

    def save(self, batches: Batches) -> Nest:
        assert isinstance(batches, _Tensors)
        return [list(map(str, self._chain)), batches.iterator.get_state()]

    def load(self, place: Place, state: Nest) -> Batches | None:
        if state[0] != list(map(str, self._chain)):
            return None
        batches = self.open(place)
        assert isinstance(batches, _Tensors)
        batches.iterator.set_state(state[1])
        return batches

    def rest(self, place: Place) -> Place | None:
        before, now = place.layouts or (), self._ranks.exchange_json("the rows", self.layout)
        if not (all(now) and all(before)):
            return None
        if {layout["kind"] for layout in (*before, *now)} == {"endless grain"}:
            done = min(n * old["batch_size"] for n, old in zip(place.batches, before, strict=True))
            start = place.rest["start"] if place.rest else 0
            return dataclasses.replace(place, rest={"start": start + done * len(before)})
        return strided.with_another_leg(place) if strided.is_same_whole(before, now) else None

    def _describe(self, later: Sequence[Dataset], shard: Dataset) -> Json:
        """Returns the layout, or None if the stages are not a shuffle, a repeat and a batch, in
        order."""
        moving = {kind: node for node in later if (kind := _kind(node)) not in _KEEP_ORDER}
        order = [kind for kind in map(_kind, later) if kind not in _KEEP_ORDER]
        if order != [kind for kind in ("Batch", "Repeat", "Shuffle") if kind in moving]:
            return None
        names = ("_start", "_step") if _kind(shard) == "Slice" else ()
        stride = [private.get(shard, f"GrainDataset.{name}") for name in names]
        by_index = [isinstance(node, grain.MapDataset) for node in self._chain]
        after_batch = self._chain.index(moving["Batch"]) + 1 if "Batch" in moving else 0
        self._stream = (
            by_index.index(True, after_batch)
            if stride == [self._ranks.rank, self._ranks.size]
            else -1
        )
        if self._stream < 0 or any(node in later[: self._stream] for node in _lower(moving)):
            return None
        if "Filter" in map(_kind, self._chain) or "FlatMap" in map(_kind, self._chain):
            return None
        batch_size = private.get(moving["Batch"], "GrainDataset._batch_size") if after_batch else 1
        if len(shard.parents[0]) == sys.maxsize:
            is_plain = set(moving) <= {"Batch"}
            return {"kind": "endless grain", "batch_size": batch_size} if is_plain else None
        entry = "GrainDataset._reseed_each_epoch"
        reshuffles = "Repeat" in moving and private.get(moving["Repeat"], entry)
        layout = {"kind": "grain", "rows": len(shard), "batch_size": batch_size}
        repeats = len(self._chain[self._stream]) // max(len(shard), 1)
        return layout | {"repeats": repeats, "seeds": _seeds(later), "reshuffles": bool(reshuffles)}

    def _with_only(self, rest: Json) -> Dataset:
        """Returns a copy of the pipeline that leaves out the samples that are done."""
        stream, layout = self._chain[self._stream], self.layout
        rank, size = self._ranks.rank, self._ranks.size
        if layout["kind"] == "endless grain":
            dataset = stream[len(range(rank, rest["start"], size)) :]
        else:
            rows = layout["rows"]
            times = strided.times_seen(rest, _order, rank, size, rows)
            turns = range(times.min(), times.max()) if rows else range(0)
            due = [np.flatnonzero(times[_order(layout, rank, t)] <= t) + t * rows for t in turns]
            dataset = _Remainder(stream, np.concatenate([[], *due]), int(turns.stop) * rows)
        for node in reversed(self._chain[: self._stream]):
            dataset = _with_parent(copy.copy(node), dataset)
        return dataset


class _Remainder(grain.MapDataset):
    """The `chosen` elements of a stream, followed by all from `tail` on."""

    def __init__(self, stream: grain.MapDataset, chosen: np.ndarray, tail: int) -> None:
        super().__init__(stream)
        self._chosen, self._tail = chosen, tail

    def __len__(self) -> int:
        return len(self._chosen) + max(len(self.parents[0]) - self._tail, 0)

    def __getitem__(self, index: int | slice) -> Nest:
        if isinstance(index, slice):
            return self.slice(index)
        beyond = index - len(self._chosen)
        return self.parents[0][int(self._chosen[index]) if beyond < 0 else self._tail + beyond]


class _Tensors:
    """Converts Grain's batches to tensors. Keras's adapter would read ahead of the iterator's
    state."""

    def __init__(self, iterator: grain.DatasetIterator, spec: Nest) -> None:
        self.iterator, self._spec = iterator, spec

    def __iter__(self) -> "_Tensors":
        return self

    def __next__(self) -> Nest:
        if self._spec is None:
            return next(self.iterator)
        parts = zip(tf.nest.flatten(next(self.iterator)), tf.nest.flatten(self._spec), strict=True)
        with tf.device(HOST):
            tensors = [tf.convert_to_tensor(part, spec.dtype) for part, spec in parts]
        return tf.nest.pack_sequence_as(self._spec, tensors)


def _with_parent(dataset: Dataset, parent: Dataset) -> Dataset:
    """Replaces the input of a copied dataset, and updates the length that some kinds cache."""
    private.replace(dataset, "GrainDataset._parents", (parent,))
    if private.has(dataset, "GrainDataset._update_length"):
        private.get(dataset, "GrainDataset._update_length")()
    return dataset


def _chain(dataset: Dataset) -> list[Dataset]:
    """Returns the dataset and its inputs, outermost first, up to a source or a mixture."""
    return [dataset, *(_chain(dataset.parents[0]) if len(dataset.parents) == 1 else ())]


def _kind(dataset: Dataset) -> str:
    return type(dataset).__name__.removesuffix("MapDataset").removesuffix("IterDataset")


def _lower(moving: dict[str, Dataset]) -> list[Dataset]:
    return [node for kind, node in moving.items() if kind != "Batch"]


def _seeds(chain: Sequence[Dataset]) -> list[int]:
    return [private.get(node, "GrainDataset._seed") for node in chain if _kind(node) == "Shuffle"]


def _order(layout: Json, rank: int, turn: int) -> np.ndarray:
    rows = grain.MapDataset.range(layout["rows"])
    for seed in layout["seeds"]:
        rows = rows.shuffle(seed)
    start = turn * layout["rows"] * layout["reshuffles"]
    return np.array([rows[start + index] for index in range(layout["rows"])], np.int64)
