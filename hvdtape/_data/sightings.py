"""Notes what a rank sees before `hvd.shard`, of data that is no `tf.data.Dataset`."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.monitors.shard_log import DataDigest, ShardLog
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Nest
from hvdtape._data.batches import sample_count
from hvdtape._data.digests import digest_of_head, digest_of_value, sample_of

FIRST_ITEMS = 16
_ITEMS_BETWEEN_LOOKS = 64


def note_rows(log: ShardLog, rows: Nest, take: Callable[[Nest, slice], Nest]) -> None:
    """Records a digest of an array or a list that is about to be sharded."""
    if threading.current_thread() is not threading.main_thread():
        return  # A loader's thread reads ahead, further on one rank than on another.
    count, *row = getattr(rows, "shape", None) or [len(rows)]
    with tf.device(HOST):  # Or slicing a tensor would copy all of it to the GPU.
        sample = take(rows, sample_of(count, math.prod(size or 1 for size in row)))
        log.add_array(f"an array with rows of shape {row}", hash((count, digest_of_value(sample))))
        if isinstance(rows, list | np.ndarray | tf.Tensor) or hasattr(rows, "iloc"):
            first, second = (take(rows, slice(start, 4, 2)) for start in (0, 1))
            if digest_of_value(first) == digest_of_value(second):
                log.twins.append(digest_of_head(first))


def digest_of_items(items: Sequence[Nest], again: Sequence[Nest] = (), **facts: bool) -> DataDigest:
    """Hashes rows or batches. A tensor that differs when read `again` is random, and is left
    out."""
    columns = list(zip(*map(tf.nest.flatten, items), strict=False))
    digests = [list(map(digest_of_value, column)) for column in columns]
    random = {
        place
        for number, item in enumerate(again)
        for place, (value, first) in enumerate(zip(tf.nest.flatten(item), digests, strict=False))
        if digest_of_value(value) != first[number]
    }
    varying = [
        p for p, found in enumerate(digests) if len(set(found)) > 1 or _varies(columns[p][0])
    ]
    totals = [0 if place in random else hash(tuple(found)) for place, found in enumerate(digests)]
    return DataDigest(totals, [place for place in varying if place not in random], **facts)


def noted(log: ShardLog, items: Iterable[Nest]) -> Iterator[Nest]:
    """Passes a generator's items through, and records digests of some of them."""
    stream = log.name_stream("a generator")

    def passing() -> Iterator[Nest]:
        count = 0
        for count, item in enumerate(items, 1):
            if count <= FIRST_ITEMS or count % _ITEMS_BETWEEN_LOOKS == 0:
                log.add(stream, str(count), digest_of_items([item], may_be_endless=True))
            yield item
        log.add(stream, "end", DataDigest([], [], is_last=True))
        log.add(f"the length of {stream}", "", DataDigest([count]))

    return passing()


def first_rows(batches: Iterable[Nest]) -> list[Nest]:
    """Returns the first few batches, enough that two different orders are unlikely to share
    them."""
    found, rows = [], 0
    for batch in itertools.islice(batches, FIRST_ITEMS):
        found.append(batch)
        if (rows := rows + sample_count(batch)) >= FIRST_ITEMS:
            break
    return found


def _varies(value: object) -> bool:
    shape: Sequence[int] = getattr(value, "shape", ())
    if not len(shape) or shape[0] < 2 or not hasattr(value, "__array__"):
        return True
    rows = np.asarray(value)
    return bool((rows != rows[:1]).any())
