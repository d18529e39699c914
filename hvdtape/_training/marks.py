"""Marks the gradients that need no more reducing. A mark lives on its tensor, and goes with it."""

import enum

from hvdtape._base.types import Gradient


class Mark(enum.Enum):
    REDUCED = enum.auto()
    LOCAL = enum.auto()
    """Its variable is trained by each rank alone."""


def mark(gradient: Gradient, kind: Mark) -> None:
    if gradient is not None:
        gradient.hvdtape_mark = kind


def mark_of(gradient: Gradient) -> Mark | None:
    return getattr(gradient, "hvdtape_mark", None)
