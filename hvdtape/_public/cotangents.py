"""Passes cotangents between ranks whose losses count differently, as they do in `fit`."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._base.checks import require
from hvdtape._base.ops import ReduceOp
from hvdtape._base.types import Gradient
from hvdtape._communicator.weights import weigh
from hvdtape._reduction.options import Options
from hvdtape._reduction.reducer import reduce_tensors
from hvdtape._reduction.route import Route

_LOST = (
    "The data of this rank has ended, but the others still train values that it sent them by "
    "alltoall. Give every rank the same number of batches."
)


def across(
    route: Route,
    move: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]],
    cotangents: Sequence[Gradient],
    may_drop: bool = True,
) -> list[Gradient]:
    """Each rank's loss counts by its weight, which the gradient gets again later.

    So what reaches a rank with a weight of zero is lost. That is an error unless it `may_drop`.
    """
    weight = route.weight(None)
    factor = weight and weight.factor
    moved = move([weigh(cotangent, factor) for cotangent in cotangents if cotangent is not None])
    for tensor in () if may_drop or factor is None else moved:
        require(tf.greater(factor, 0) | tf.reduce_all(tensor == 0), _LOST)
    results, undo = iter(moved), weight and tf.math.reciprocal_no_nan(weight.factor)
    return [None if c is None else weigh(next(results), undo) for c in cotangents]


def reduce(
    route: Route, cotangents: Sequence[Gradient], op: ReduceOp, over: Route | None = None
) -> list[Gradient]:
    return across(route, lambda own: reduce_tensors(over or route, own, Options(op)), cotangents)
