"""An average that is weighted by numbers which the user gives, such as each rank's tokens.

The weights' sum travels beside the gradients, in a *tally*, and divides them afterwards.
"""

from typing import NamedTuple

import tensorflow as tf

from hvdtape._ops import Adasum, ReduceOp, Sum
from hvdtape._placement import outside_xla_if_split
from hvdtape._runtime.communicator import Route
from hvdtape._runtime.weights import Weight

_REFUSAL = (
    "A rank passed a `weight` that is negative or not finite. Pass its number of samples or "
    "tokens, and 0 if it has none."
)


class Weighing(NamedTuple):
    weight: Weight | None
    """Multiplies this member's gradients, and its tally."""
    tally: tf.Tensor | None = None
    """How much the gradients count before that, and how many weights were refused."""


def weighing(
    route: Route, op: ReduceOp | None, given: tf.types.experimental.TensorLike | None
) -> Weighing:
    """Unless a weight is `given`, `fit` weighs the gradients by its samples."""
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


def reciprocal(tally: tf.Tensor) -> tf.Tensor:
    """Of a reduced tally, and 0 if no rank had any weight. Every rank raises, or none."""
    total, refused = tf.unstack(tally)
    if tf.executing_eagerly():
        if refused > 0:
            raise ValueError(_REFUSAL)
        return tf.math.reciprocal_no_nan(total)
    valid = refused == 0
    with outside_xla_if_split():
        checked = tf.raw_ops.Assert(condition=valid, data=[_REFUSAL])
    with tf.control_dependencies([checked]):
        return tf.math.reciprocal_no_nan(total)
