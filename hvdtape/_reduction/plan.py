"""Decides which tensors travel together."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

DEFAULT_BUCKET_BYTES = 4 << 20
# Engines count in 32 bits, and a compressed message needs room for its copies.
MAX_MESSAGE_BYTES = 256 << 20


class Item(NamedTuple):
    """A tensor to send. Only those of the same `family` can share a bucket."""

    size: int
    item_bytes: int
    family: Hashable
    alignment: int = 1
    """It starts at a multiple of this in its bucket, and nothing follows it before the next."""


class Piece(NamedTuple):
    tensor: int
    start: int
    size: int
    padding: int


@dataclasses.dataclass(frozen=True)
class Bucket:
    family: Hashable
    pieces: tuple[Piece, ...]


@functools.lru_cache(maxsize=256)
def plan_buckets(
    items: tuple[Item, ...], bucket_bytes: int, max_bytes: int = MAX_MESSAGE_BYTES
) -> tuple[Bucket, ...]:
    """Buckets in the order in which a backward pass completes them: the last tensors first.

    Small tensors are packed up to `bucket_bytes`. One of at least a quarter of that travels
    alone, because copying it would cost more than its own message. Empty ones are left out.
    """
    buckets: list[Bucket] = []
    filling: dict[Hashable, list[Piece]] = {}
    filled: dict[Hashable, int] = {}

    def close(family: Hashable) -> None:
        buckets.append(Bucket(family, tuple(filling.pop(family))))
        del filled[family]

    capacity = min(bucket_bytes, max_bytes)
    for index, item in reversed(list(enumerate(items))):
        padding = -item.size % item.alignment
        size_bytes = (item.size + padding) * item.item_bytes
        if size_bytes * 4 >= capacity:
            step = max_bytes // item.item_bytes
            for start in range(0, item.size, step):
                piece = Piece(index, start, min(step, item.size - start), 0)
                buckets.append(Bucket(item.family, (piece,)))
        elif item.size:
            if filled.get(item.family, 0) + size_bytes > capacity:
                close(item.family)
            filling.setdefault(item.family, []).append(Piece(index, 0, item.size, padding))
            filled[item.family] = filled.get(item.family, 0) + size_bytes
    for family in list(filling):
        close(family)
    return tuple(buckets)
