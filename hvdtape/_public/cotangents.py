"""Makes collectives differentiable to any order, also where the ranks' losses count differently."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.checks import require
from hvdtape._base.ops import ReduceOp, Sum
from hvdtape._base.types import Gradient
from hvdtape._communicator.weights import weigh
from hvdtape._reduction.adjoint import with_adjoint
from hvdtape._reduction.options import Options
from hvdtape._reduction.reducer import reduce_tensors
from hvdtape._reduction.route import Route

Map = Callable[[list[Gradient]], list[Gradient]]
"""A collective. It passes on each None, which stands for a value that has no gradient."""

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
    """Applies `forward`, unless its `outputs` are given. Each map is the other's gradient.

    What reaches a rank with a weight of zero is lost. That is an error unless it `may_drop`.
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
    """Each rank's loss counts by its weight, which the gradient gets again later.

    A gradient that a tape records is no step's, but a part of a loss, such as a penalty. It is
    that of the plain sum of the ranks' targets. So is a gradient of inputs, as for a saliency map,
    unless its target is a loss.
    """
    is_inner = compat.a_tape_watches(
        [t for t in (*inputs, *cotangents) if isinstance(t, tf.Tensor)]
    )
    weight = route.weight(Sum if is_inner or _is_of_rows() else None)
    if weight is None:
        return move(list(cotangents))
    moved = move([c if c is None else weigh(c, weight.factor) for c in cotangents])
    for tensor in () if may_drop else (found for found in moved if found is not None):
        require(tf.greater(weight.factor, 0) | tf.reduce_all(tensor == 0), _LOST)
    undo = tf.math.reciprocal_no_nan(weight.factor)
    return [tensor if tensor is None else weigh(tensor, undo) for tensor in moved]


def _is_of_rows() -> bool:
    """Whether the tape's sources are no variables, and its targets are rows or their sum."""
    targets, has_variables = compat.backward_pass() or ([], True)
    is_sum = (t.shape.rank or (not tf.executing_eagerly() and t.op.type == "Sum") for t in targets)
    return not has_variables and all(is_sum)


def on_present(move: Callable[[list[tf.Tensor]], Sequence[Gradient]]) -> Map:
    def passing_none(values: list[Gradient]) -> list[Gradient]:
        moved = iter(move([value for value in values if value is not None]))
        return [None if value is None else next(moved) for value in values]

    return passing_none


def reducing(route: Route, op: ReduceOp) -> Map:
    return on_present(lambda own: reduce_tensors(route, own, Options(op)))
