"""Checks on values, which work eagerly and in a graph."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._compat.errors import bad_argument
from hvdtape._compat.placement import outside_xla_if_split


def require(
    condition: tf.Tensor,
    message: str | tf.Tensor,
    error: Callable[[str], Exception] = bad_argument,
) -> list[tf.Operation]:
    """Raises unless `condition` holds. In a graph, returns the assertion that results must wait
    for, which raises TensorFlow's own error in place of `error`."""
    if not tf.executing_eagerly():
        with outside_xla_if_split():
            return [tf.raw_ops.Assert(condition=condition, data=[message])]
    if not condition:
        raise error(tf.convert_to_tensor(message).numpy().decode())
    return []
