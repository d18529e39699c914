"""Works out which samples are left, where rank r of N held the samples r, r + N and so on."""

import dataclasses
from collections.abc import Callable

import numpy as np

from hvdtape._compat.types import Json
from hvdtape._data.source import Place

RowOrder = Callable[[Json, int, int], np.ndarray]
"""That of a rank's rows, by its layout, the rank, and how often its data has been repeated."""


def with_another_leg(place: Place) -> Place:
    """A leg is what one group of ranks has done, from one change to the next."""
    legs = [*(place.rest or ()), [place.layouts, place.batches]]
    return dataclasses.replace(place, rest=legs)


def times_seen(legs: Json, order: RowOrder, rank: int, size: int, rows: int) -> np.ndarray:
    """For each of one rank's rows. A layout has `rows`, `batch_size` and `repeats`."""
    held = [len(layouts) * layout["rows"] for layouts, _ in legs for layout in layouts]
    times = np.zeros(max([size * rows, *held]), np.int32)
    for layouts, batches in legs:
        for earlier, (layout, count) in enumerate(zip(layouts, batches, strict=False)):
            own = times[earlier :: len(layouts)][: layout["rows"]]
            left = count * layout["batch_size"]
            while left and len(own) and (turn := int(own.min())) < layout["repeats"]:
                due = np.flatnonzero(own == turn)
                if len(due) > left:
                    shuffled = order(layout, earlier, turn)
                    due = shuffled[own[shuffled] == turn][:left]
                own[due] += 1
                left -= len(due)
    return times[rank::size][:rows]


def is_same_whole(before: Json, now: Json) -> bool:
    """By the layouts' `kind` and `rows`."""
    if {(layout or {}).get("kind") for layout in before} != {now[0]["kind"]}:
        return False
    old, new = ([layout["rows"] for layout in layouts] for layouts in (before, now))
    return old == new or (sum(old) == sum(new) and is_strided(old) and is_strided(new))


def is_strided(rows: list[int]) -> bool:
    total = sum(rows)
    return rows == [len(range(rank, total, len(rows))) for rank in range(len(rows))]
