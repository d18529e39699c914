"""A trial is a step that `verify` runs. Its gradients travel uncompressed, and update nothing."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._compat.types import Gradient, Variable

_ORIGIN = "hvdtape_origin"


class Origin(enum.IntEnum):
    """What a tensor in a trial was computed from. An op's result takes the greatest of its
    inputs'."""

    OTHER = 0
    ROWS = 1
    SUM_OF_ROWS = 2
    OWN_GRADIENT = 3
    CLIPPED_GRADIENT = 4
    """A gradient that was clipped, or changed in another nonlinear way, before it was reduced."""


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
"""The running trial. It is global because it must reach the reducer through the user's step, which
a strategy runs in other threads."""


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
