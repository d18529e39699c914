"""Decides which rank owns which values, and which travel together."""

import bisect
import heapq
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hvdtape._comm.ownership import Part, Piece
from hvdtape._ops.reduction.plan import plan_waves

_LEAST_ROUND_VALUES, _MOST_ROUNDS = 4 << 20, 32
_LEAST_ALONE = 1 << 16
"""A variable with fewer values is updated faster as a piece of a flat variable."""
_SLACK = 0.04
"""How far a cut may move to leave a variable whole, as a fraction of a rank's share of a round."""


class VariableSpec(NamedTuple):
    size: int
    dtype: str
    state: int
    """The number of values that the optimizer keeps for it."""
    family: Hashable
    """Only variables of one family can share a flat variable. None if the optimizer needs it
    whole."""


class Round(NamedTuple):
    """Weights of one dtype that travel together. Their parts hold each value exactly once, and each
    part is one variable to its owner's optimizer."""

    parts: tuple[Part, ...]

    @property
    def weights(self) -> list[int]:
        return list(dict.fromkeys(piece.whole for part in self.parts for piece in part.pieces))


def plan_rounds(weights: Sequence[VariableSpec], ranks: int) -> list[Round]:
    """Divides the weights into rounds, in the order of a backward pass. Empty weights are left
    out."""
    backwards = [index for index in reversed(range(len(weights))) if weights[index].size]
    whole = [index for index in backwards if weights[index].family is None]
    divisible = [index for index in backwards if weights[index].family is not None]
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for index in sorted(whole, key=lambda index: -_cost(weights[index])):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + _cost(weights[index]), owners[index]))
    rounds = [
        Round(tuple(_whole(weights, index, owners[index]) for index in by_owner))
        for group in _groups(weights, whole)
        for by_owner in [sorted(group, key=owners.__getitem__)]
    ]
    held = np.array([load for load, _ in sorted(loads, key=lambda pair: pair[1])], np.float64)
    shares = _room(held, sum(_cost(weights[index]) for index in divisible))
    given = np.zeros(ranks)
    for group in _groups(weights, divisible):
        edges = [0, *itertools.accumulate(weights[index].size for index in group)]
        due = np.maximum(shares * (given.sum() + edges[-1]) - given, 0)
        slack = _SLACK * edges[-1] / ranks
        even = np.cumsum(due) * edges[-1] / due.sum()
        cuts = [0, *(_snapped(cut, edges, slack) for cut in even[:-1]), edges[-1]]
        cuts = list(itertools.accumulate(cuts, max))
        given += np.diff(cuts)
        spans = enumerate(itertools.pairwise(cuts))
        parts = (_parts(weights, rank, _pieces(group, edges, *span)) for rank, span in spans)
        rounds.append(Round(tuple(itertools.chain(*parts))))
    return sorted(rounds, key=lambda found: -min(found.weights))


def _cost(weight: VariableSpec) -> int:
    return weight.state or weight.size


def _room(held: np.ndarray, total: int) -> np.ndarray:
    """Returns each rank's fraction of `total`, chosen to level up the ranks that hold least."""
    levels = (np.cumsum(np.sort(held)) + total) / np.arange(1, len(held) + 1)
    return np.asarray(np.maximum(levels.min() - held, 0) / max(total, 1))


def _groups(weights: Sequence[VariableSpec], chosen: Sequence[int]) -> list[list[int]]:
    groups = []
    for dtype in dict.fromkeys(weights[index].dtype for index in chosen):
        alike = [index for index in chosen if weights[index].dtype == dtype]
        waves = plan_waves([weights[i].size for i in alike], _LEAST_ROUND_VALUES, _MOST_ROUNDS)
        groups += [[alike[place] for place in wave] for wave in waves]
    return groups


def _snapped(cut: float, edges: Sequence[int], slack: float) -> int:
    after = bisect.bisect_left(edges, cut)
    nearest = min(edges[max(after - 1, 0) : after + 1], key=lambda edge: abs(edge - cut))
    return nearest if abs(nearest - cut) <= slack else round(cut)


def _pieces(group: Sequence[int], edges: Sequence[int], first: int, last: int) -> list[Piece]:
    places = range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last))
    spans = ((p, max(first, edges[p]), min(last, edges[p + 1])) for p in places if first < last)
    return [Piece(group[place], start - edges[place], end - start) for place, start, end in spans]


def _parts(weights: Sequence[VariableSpec], owner: int, pieces: Sequence[Piece]) -> list[Part]:
    parts = []
    joined: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        if piece.size == weights[piece.whole].size >= _LEAST_ALONE:
            parts.append(_whole(weights, piece.whole, owner))
        else:
            joined.setdefault(weights[piece.whole].family, []).append(piece)
    return parts + [Part(owner, tuple(found), True) for found in joined.values()]


def _whole(weights: Sequence[VariableSpec], index: int, owner: int) -> Part:
    return Part(owner, (Piece(index, 0, weights[index].size),), False)
