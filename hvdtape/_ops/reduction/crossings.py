"""How much this member's loss counts, for gradients that cross to other members.

That happens in the backward pass of a collective, such as batch norm's. Each member weights what
it sends as it will later weight its variables' gradients. Only a distributed tape knows that weight
in advance. For a plain tape, the hook says afterwards which op it uses.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._comm.engines.strategy import replica_number
from hvdtape._comm.route import Route
from hvdtape._comm.sample_weights import Share
from hvdtape._comm.weights import Weight
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._compat.placement import current_device
from hvdtape._ops.reduction.given_weights import ZERO_WEIGHT


@dataclasses.dataclass
class BackwardPass:
    """What a distributed tape tells the collectives in its backward pass."""

    op: ReduceOp | None
    given: Weight | None
    has_crossed: bool = False


class Crossings:
    """Tells whether a plain tape's gradients have passed through a collective since `take` last
    ran."""

    total = 0

    def __init__(self) -> None:
        self._seen = Crossings.total

    def take(self) -> bool:
        seen, self._seen = self._seen, Crossings.total
        return seen != self._seen


_UNSET = -1.0
_AMBIGUOUS = (
    "The ranks' batches differ in size, and a nested or persistent tape differentiates a "
    "tf.function that holds a collective. Put tf.function around the whole step, and nowhere in it."
)
_current: contextvars.ContextVar[BackwardPass | None] = contextvars.ContextVar("pass", default=None)
_traced_ahead: weakref.WeakKeyDictionary[tf.Graph, tuple[int, tf.Variable]]
_traced_ahead = weakref.WeakKeyDictionary()
"""The backward pass of a `tf.function` is traced once for all tapes, so it reads each tape's weight
from these variables."""


@contextlib.contextmanager
def during(backward: BackwardPass, weight: Weight | None) -> Iterator[None]:
    variables = [v for replica, v in list(_traced_ahead.values()) if replica == replica_number()]
    for variable in variables:
        variable.assign(weight.factor if weight else 1.0)
    token = _current.set(backward)
    try:
        yield
    finally:
        _current.reset(token)
        for variable in variables:
            variable.assign(_UNSET)


def weight_of(
    route: Route, tensors: Sequence[tf.Tensor], goes_to_owner: bool = False
) -> Weight | None:
    """Returns this member's weight in a collective's backward pass, given its inputs and
    cotangents.

    A gradient that another tape records, such as a penalty, is a part of a loss. It is the gradient
    of the plain sum of the ranks' targets, so each rank counts once. The same holds for a gradient
    of inputs, as in a saliency map, unless its target is a loss.

    A cotangent that `goes_to_owner` is a term of a variable's gradient on another member. It always
    takes the weight of gradients, and since nothing divides by that again, it may be zero.
    """
    if not (route.hops and route.sample_weights):
        return None
    if tf_compat.tracing_backward_ahead():
        Crossings.total += 1
        may_be_inner = not goes_to_owner and tf_compat.may_be_differentiated_twice(tensors)
        return _weight_at_run_time(route, may_be_inner, goes_to_owner)
    if not goes_to_owner and (tf_compat.a_tape_watches(tensors) or _is_of_rows()):
        return route.weight(Sum)
    if backward := _current.get():
        backward.has_crossed |= not goes_to_owner
        return backward.given or route.weight(backward.op)
    Crossings.total += 1
    return route.weight(Share.OF_LOSS)


def _weight_at_run_time(route: Route, may_be_inner: bool, may_be_zero: bool) -> Weight:
    assumed, active = route.weight(Share.OF_LOSS), route.weight(Sum)
    assert assumed
    assert active
    if (graph := tf.compat.v1.get_default_graph()) not in _traced_ahead:
        _traced_ahead[graph] = replica_number(), tf_compat.plain_variable(_UNSET, current_device())
    told = _traced_ahead[graph][1].read_value()
    checks = []
    if not may_be_zero:
        checks += route.workers.require((told != 0) | (active.factor == 0), ZERO_WEIGHT)
    if may_be_inner:
        checks += route.workers.require(
            (told != _UNSET) | (assumed.factor == active.factor), _AMBIGUOUS
        )
    with tf.control_dependencies(checks):
        return Weight(tf.where(told == _UNSET, assumed.factor, told))


def _is_of_rows() -> bool:
    """Whether the tape's sources are no variables, and its targets are rows or their sum."""
    targets, has_variables = tf_compat.backward_pass() or ([], True)
    is_sum = (t.shape.rank or (not tf.executing_eagerly() and t.op.type == "Sum") for t in targets)
    return not has_variables and all(is_sum)
