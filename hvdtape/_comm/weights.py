"""The factor by which a member's values count in a sum."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf


class Weight(NamedTuple):
    factor: tf.Tensor
    is_needed: Callable[[], tf.Tensor] | None = None
    """Returns a boolean on the host. While that is false the factor is 1, and a graph may skip
    it."""


def weigh(tensor: tf.Tensor, factor: tf.Tensor | None) -> tf.Tensor:
    """Multiplies by the factor. A factor of zero gives zero, even for the NaN of an empty batch."""
    if factor is None:
        return tensor
    if tensor.dtype.is_integer:
        return tensor * tf.cast(factor > 0, tensor.dtype)
    return tf.math.multiply_no_nan(tensor, tf.cast(factor, tensor.dtype))
