"""Decides which tensors travel together."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from hvdtape._comm.chunks import cut
from hvdtape._comm.engines.protocol import MAX_COUNTED_BYTES

DEFAULT_BUCKET_BYTES = 4 << 20

Family = TypeVar("Family", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Item(Generic[Family]):
    """A tensor to send. Only tensors of the same `family` can share a bucket."""

    size: int
    item_bytes: int
    family: Family
    alignment: int = 1
    """The tensor starts at a multiple of this in its bucket, and is padded to one."""
    whole: bool = False
    """Whether it needs a bucket to itself, and in one piece."""


class BucketSlice(NamedTuple):
    tensor: int
    start: int
    size: int
    padding: int


@dataclasses.dataclass(frozen=True)
class Bucket(Generic[Family]):
    family: Family
    pieces: tuple[BucketSlice, ...]
    size_bytes: int


def plan_buckets(
    items: Sequence[Item[Family]],
    bucket_bytes: int,
    max_bytes: int = MAX_COUNTED_BYTES,
    wave_bytes: float = math.inf,
) -> list[Bucket[Family]]:
    """Buckets in the order in which a backward pass completes them: the last tensors first.

    Small tensors are packed up to `bucket_bytes`. One of at least a quarter of that travels
    alone, because copying it would cost more than its own message. Empty ones are left out.
    Every bucket is closed before the tensor that completes `wave_bytes`.
    """
    buckets: list[Bucket[Family]] = []
    filling: dict[Family, list[BucketSlice]] = {}
    filled: dict[Family, int] = {}

    def close(family: Family) -> None:
        pieces = filling.pop(family)
        if len(pieces) == 1:
            pieces = [pieces[0]._replace(padding=0)]
        buckets.append(Bucket(family, tuple(pieces), filled.pop(family)))

    capacity, in_wave = min(bucket_bytes, max_bytes), 0
    for index, item in reversed(list(enumerate(items))):
        padding = -item.size % item.alignment
        size_bytes = (item.size + padding) * item.item_bytes
        if not item.size:
            continue
        if (in_wave := in_wave + size_bytes) >= wave_bytes:
            in_wave = 0
            for family in list(filling):
                close(family)
        if item.whole or size_bytes * 4 >= capacity:
            for span in cut(item.size, item.item_bytes, size_bytes if item.whole else max_bytes):
                piece = BucketSlice(index, span.start, span.stop - span.start, 0)
                buckets.append(Bucket(item.family, (piece,), piece.size * item.item_bytes))
        else:
            if filled.get(item.family, 0) + size_bytes > capacity:
                close(item.family)
            filling.setdefault(item.family, []).append(BucketSlice(index, 0, item.size, padding))
            filled[item.family] = filled.get(item.family, 0) + size_bytes
    for family in list(filling):
        close(family)
    return buckets


def plan_waves(sizes: Sequence[int], least_bytes: int, most: int) -> list[list[int]]:
    """Groups buckets of these sizes, in order, into a few waves of about equal size."""
    goal = max(sum(sizes) / most, least_bytes)
    waves: list[list[int]] = []
    filled = goal
    for index, size in enumerate(sizes):
        if filled >= goal:
            waves.append([])
            filled = 0
        waves[-1].append(index)
        filled += size
    return waves
