"""Marks the steps that `verify` runs. Their gradients travel exactly, and update nothing."""

import contextlib
import contextvars
from collections.abc import Iterator

from hvdtape._base.types import Gradient, Variable

Recorded = list[tuple[Gradient, Variable]]

recorded: contextvars.ContextVar[Recorded | None] = contextvars.ContextVar(
    "hvdtape_trial", default=None
)
"""During a trial, what hooked optimizers would have applied. The user's step stands in between."""


@contextlib.contextmanager
def recording() -> Iterator[Recorded]:
    found: Recorded = []
    token = recorded.set(found)
    try:
        yield found
    finally:
        recorded.reset(token)
