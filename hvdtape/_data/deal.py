"""Deals the records of files to the ranks. Each gets one contiguous range of all the records."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

END = 2**62
"""The `stop` of a run that reaches the end of a file whose length is not known."""
_SLACK = 0.04
"""How far a cut may move to spare a rank some reading, as a fraction of a rank's share."""
_MOST_READING = 1.25


class Run(NamedTuple):
    """Consecutive records of one file."""

    file: int
    start: int
    stop: int


def hand(
    runs: Sequence[Run], lengths: Sequence[int], rank: int, size: int, head_start: int = 0
) -> list[Run]:
    """Returns one rank's runs. A wrong guess in `lengths` costs balance, but never a record.

    `head_start` is the number of records that rank 0 has already read, to guess the lengths.
    """
    sizes = [max(min(run.stop, lengths[run.file]) - run.start, 1) for run in runs]
    edges = [0, *itertools.accumulate(sizes)]
    first, last = _cuts(edges, size, head_start)[rank : rank + 2]
    places = range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last))
    own = []
    for place in places if first < last else ():
        file, start, stop = runs[place]
        stop = stop if last >= edges[place + 1] else start + last - edges[place]
        own.append(Run(file, start + max(first - edges[place], 0), stop))
    return own


def _cuts(edges: Sequence[int], size: int, head_start: int) -> list[int]:
    """Returns where each rank's range begins. A rank that starts inside a file must also read the
    file's beginning, so its range may be shorter."""
    share, cuts, reads_from = edges[-1] / size, [0], -head_start
    for rank in range(1, size):
        even = rank * share
        least = even - _SLACK * share
        most = max(least, min(even + _SLACK * share, reads_from + _MOST_READING * share))
        after = bisect.bisect_left(edges, min(even, most))
        between_files = [e for e in edges[max(after - 1, 0) : after + 1] if least <= e <= most]
        cuts.append(max(cuts[-1], max(between_files, default=round(min(even, most)))))
        reads_from = edges[bisect.bisect_right(edges, cuts[-1]) - 1]
    return [*cuts, edges[-1]]
