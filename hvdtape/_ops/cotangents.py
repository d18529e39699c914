"""Makes collectives differentiable to any order, also where the ranks' losses count differently."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.route import Route
from hvdtape._comm.weights import weigh
from hvdtape._compat.checks import require
from hvdtape._compat.ops import ReduceOp
from hvdtape._compat.types import Gradient
from hvdtape._ops.reduction import crossings
from hvdtape._ops.reduction.adjoint import with_adjoint
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors

Map = Callable[[list[Gradient]], list[Gradient]]
"""A collective on a list. An entry of None, for a value with no gradient, is passed through."""

_LOST = (
    "The data of this rank has ended, but the others still train values that it sent them by "
    "alltoall. Give every rank the same number of batches."
)


def linear(
    route: Route,
    forward: Map,
    transpose: Map,
    inputs: Sequence[Gradient],
    outputs: Sequence[Gradient] | None = None,
    may_drop: bool = True,
) -> list[Gradient]:
    """Applies a linear collective whose gradient is `transpose`, and whose second one is `forward`.

    If `outputs` are given, `forward` has already run. A gradient that reaches a rank with a weight
    of zero is lost, which is an error unless `may_drop` is set.
    """

    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        def move(own: list[Gradient]) -> list[Gradient]:
            return linear(route, transpose, forward, own)

        return across(route, move, cotangents, inputs, may_drop)

    def apply() -> list[Gradient]:
        return forward(list(inputs)) if outputs is None else list(outputs)

    return with_adjoint(apply, list(inputs), adjoint)


def across(
    route: Route,
    move: Map,
    cotangents: Sequence[Gradient],
    inputs: Sequence[Gradient],
    may_drop: bool = True,
) -> list[Gradient]:
    """Moves cotangents between ranks. Each is multiplied by its sender's weight, and divided by its
    receiver's, since the reduction of the gradients will apply that again."""
    tensors = [t for t in (*inputs, *cotangents) if isinstance(t, tf.Tensor)]
    weight = crossings.weight_of(route, tensors)
    if weight is None:
        return move(list(cotangents))
    moved = move([c if c is None else weigh(c, weight.factor) for c in cotangents])
    for tensor in () if may_drop else (found for found in moved if found is not None):
        require(tf.greater(weight.factor, 0) | tf.reduce_all(tensor == 0), _LOST)
    undo = tf.math.reciprocal_no_nan(weight.factor)
    return [tensor if tensor is None else weigh(tensor, undo) for tensor in moved]


def on_present(move: Callable[[list[tf.Tensor]], Sequence[Gradient]]) -> Map:
    def passing_none(values: list[Gradient]) -> list[Gradient]:
        moved = iter(move([value for value in values if value is not None]))
        return [None if value is None else next(moved) for value in values]

    return passing_none


def reducing(route: Route, op: ReduceOp) -> Map:
    return on_present(lambda own: reduce_tensors(route, own, ReduceOptions(op)))
