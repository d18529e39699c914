"""Marks the gradients that need no more reducing. A mark is an attribute of the tensor."""

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from hvdtape._comm.route import Route
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import unwrap


class Mark(enum.Enum):
    REDUCED = enum.auto()
    LOCAL = enum.auto()
    """Its variable is trained by each rank alone."""


class Coverage(NamedTuple):
    """The ranks over which a gradient has been reduced."""

    ranks: frozenset[int]
    summed: int
    """How many members' gradients it has added without dividing."""

    @classmethod
    def of(cls, route: Route, op: ReduceOp | None) -> "Coverage":
        summed = math.prod(hop.size for hop in route.hops if (op or hop.default_op) is Sum)
        return cls(frozenset(() if route.workers.is_alone else route.workers.members), summed)


def mark(gradient: Gradient, kind: Mark, coverage: Coverage | None = None) -> None:
    if gradient is not None:
        gradient.hvdtape_mark, gradient.hvdtape_coverage = kind, coverage


def mark_of(gradient: Gradient) -> Mark | None:
    return getattr(gradient, "hvdtape_mark", None)


def coverage_of(gradient: Gradient) -> Coverage | None:
    return getattr(gradient, "hvdtape_coverage", None)


def note_trained_locally(variable: Variable, is_local: bool) -> None:
    vars(unwrap(variable))["hvdtape_is_local"] = is_local


def is_trained_locally(variable: Variable) -> bool:
    """Whether the last tape that gave its gradient left that on this rank."""
    return bool(vars(unwrap(variable)).get("hvdtape_is_local"))


def expect_reduced(variables: Iterable[Variable]) -> None:
    """Marks variables whose gradients a tape has reduced. A changed copy of a gradient loses its
    own mark, so the variable keeps one until the update."""
    for variable in variables:
        vars(unwrap(variable))["hvdtape_is_reduced"] = True


def take_expected(variable: Variable) -> bool:
    """Clears the mark that `expect_reduced` has set, and returns whether it was there."""
    return bool(vars(unwrap(variable)).pop("hvdtape_is_reduced", False))
