"""Works out which samples are left, where rank r of N held the samples r, r + N and so on."""

import dataclasses
from collections.abc import Callable

import numpy as np

from hvdtape._compat.types import Json
from hvdtape._data.source import Place

RowOrder = Callable[[Json, int, int], np.ndarray]
"""Returns the order of a rank's rows, given its layout, the rank, and the repetition's number."""


def with_another_leg(place: Place) -> Place:
    """Appends the place's progress as a leg: what one group of ranks did between two changes."""
    legs = [*(place.rest or ()), [place.layouts, place.batches]]
    return dataclasses.replace(place, rest=legs)


def times_seen(legs: Json, order: RowOrder, rank: int, size: int, rows: int) -> np.ndarray:
    """Counts how often each of a rank's rows has been trained on. A layout has the keys `rows`,
    `batch_size` and `repeats`."""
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
    """Whether two lists of layouts divide the same data, as far as `kind` and `rows` can tell."""
    if {(layout or {}).get("kind") for layout in before} != {now[0]["kind"]}:
        return False
    old, new = ([layout["rows"] for layout in layouts] for layouts in (before, now))
    return old == new or (sum(old) == sum(new) and is_strided(old) and is_strided(new))


def is_strided(rows: list[int]) -> bool:
    total = sum(rows)
    return rows == [len(range(rank, total, len(rows))) for rank in range(len(rows))]
