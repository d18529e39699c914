"""Marks the steps that `verify` runs. Their gradients travel exactly, and update nothing."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._compat.types import Gradient, Variable

_ORIGIN = "hvdtape_origin"


class Origin(enum.IntEnum):
    """What a tensor of a trial comes from. Of several inputs, the greatest counts."""

    OTHER = 0
    ROWS = 1
    SUM_OF_ROWS = 2
    OWN_GRADIENT = 3
    CLIPPED_GRADIENT = 4
    """Or changed in another way that is not linear, before it was reduced."""


def origin_of(value: object) -> Origin:
    return getattr(_values(value), _ORIGIN, Origin.OTHER)


def set_origin(value: Gradient, origin: Origin) -> None:
    if isinstance(tensor := _values(value), tf.Tensor):
        setattr(tensor, _ORIGIN, origin)


class Trial:
    def __init__(self) -> None:
        self.applied: list[tuple[Gradient, Variable]] = []
        """What hooked optimizers would have applied."""

    def record(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        once_per_process(
            lambda own: self.applied.extend(zip(own, variables, strict=True)), gradients
        )

    def see_reduction(self, terms: Sequence[Gradient], totals: Sequence[Gradient]) -> None:
        for term, total in zip(terms, totals, strict=True):
            is_clipped = origin_of(term) is Origin.CLIPPED_GRADIENT
            set_origin(total, Origin.CLIPPED_GRADIENT if is_clipped else Origin.OTHER)


current: Trial | None = None
"""The user's step stands between `verify` and the reducer, and a strategy runs it in threads."""


@contextlib.contextmanager
def recording() -> Iterator[Trial]:
    global current
    before, current = current, Trial()
    try:
        yield current
    finally:
        current = before


def _values(value: object) -> object:
    return value.values if isinstance(value, tf.IndexedSlices) else value
