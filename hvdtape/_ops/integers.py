"""Averages integers whose sum would overflow."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.route import Route

_HALF = 2**32


def widen(values: Sequence[tf.Tensor], members: int) -> list[tf.Tensor]:
    """Converts integers so that their average is their exact sum, by multiplying by `members`. A
    64-bit value travels as two halves, along a new last axis."""

    def wide(value: tf.Tensor) -> tf.Tensor:
        if value.dtype.size == 8:
            value = tf.stack([value // _HALF, value % _HALF], -1)
        return tf.cast(value, tf.int64) * members

    return [wide(value) if _is_dense_integer(value) else value for value in values]


def narrow(sums: Sequence[tf.Tensor], values: Sequence[tf.Tensor], route: Route) -> list[tf.Tensor]:
    """Undoes `widen`, and returns the averages of `values`, rounded down."""

    def whole(total: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        members = tf.constant(route.size, tf.int64)
        if (factor := route.workers.join_factor([total])) is not None:
            members = tf.cast(tf.round(route.size / factor), tf.int64)
        if dtype.size < 8:
            return tf.cast(total // members, dtype)
        high, low = tf.unstack(total, 2, axis=-1)
        return tf.cast(high // members * _HALF + (high % members * _HALF + low) // members, dtype)

    pairs = zip(sums, values, strict=True)
    return [whole(found, v.dtype) if _is_dense_integer(v) else found for found, v in pairs]


def _is_dense_integer(value: tf.Tensor) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_integer
