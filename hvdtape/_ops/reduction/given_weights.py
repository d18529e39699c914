"""An average that is weighted by numbers which the user gives, such as each rank's tokens.

The weights' sum travels beside the gradients, in a *weight sum*, and divides them afterwards.
"""

from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.route import Route
from hvdtape._comm.weights import Weight
from hvdtape._compat.ops import Adasum, ReduceOp, Sum

ZERO_WEIGHT = (
    "Where gradients pass through a collective, as in batch norm, a rank's rows act on the other "
    "ranks' losses, so its `weight` cannot be 0. Leave out batches that count for nothing."
)
_REFUSAL = (
    "A rank passed a `weight` that is negative or not finite, or 0 where that is not allowed. Pass "
    f"its number of samples or tokens. {ZERO_WEIGHT}"
)


class Weighing(NamedTuple):
    weight: Weight | None
    """Multiplies this member's gradients, and its weight sum."""
    weight_sum: tf.Tensor | None = None
    """A pair that is summed with the gradients: this member's count, and 1 if its weight was
    bad."""

    @property
    def given(self) -> Weight | None:
        return None if self.weight_sum is None else self.weight


def weighing(
    route: Route, op: ReduceOp | None, given: tf.types.experimental.TensorLike | None
) -> Weighing:
    """Returns how this member's gradients count: by the `given` weight, or else by its samples."""
    if given is None:
        return Weighing(route.gradient_weight(op))
    if op in (Sum, Adasum):
        raise ValueError(f"`weight` weights an average, and {op.value} takes none. Leave one out.")
    factor = tf.stop_gradient(tf.cast(given, tf.float32))
    if factor.shape.rank:
        raise ValueError(f"`weight` has shape {factor.shape}. Pass one number for this rank.")
    valid = tf.math.is_finite(factor) & (factor >= 0)
    factor = tf.where(valid, tf.reshape(factor, []), 1.0)
    if active := route.gradient_weight(Sum):
        factor *= active.factor
    return Weighing(Weight(factor), tf.stack([1.0, tf.where(valid, 0.0, 1.0)]))


def without_zero(route: Route, weighed: Weighing) -> Weighing:
    """Refuses a given weight of zero, unless this member's data has ended."""
    if weighed.weight is None or weighed.weight_sum is None:
        return weighed
    active = route.weight(Sum)
    is_zero = tf.cast(weighed.weight.factor == 0, tf.float32) * (active.factor if active else 1.0)
    factor, weight_sum = weighed.weight.factor + is_zero, weighed.weight_sum
    return Weighing(Weight(factor), weight_sum + tf.stack([0.0, is_zero]))


def reciprocal(weight_sum: tf.Tensor, workers: Communicator) -> tf.Tensor:
    """Returns 1 over a reduced weight sum. It is 0 if no rank had any weight, or one had a bad
    one."""
    total, refused = tf.unstack(weight_sum)
    with tf.control_dependencies(workers.require(refused == 0, _REFUSAL)):
        return tf.where(refused == 0, tf.math.reciprocal_no_nan(total), 0.0)
