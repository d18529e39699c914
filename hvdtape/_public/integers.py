"""Averages integers whose sum would overflow."""

from collections.abc import Sequence

import tensorflow as tf

_HALF = 2**32


def widen(values: Sequence[tf.Tensor], members: int) -> list[tf.Tensor]:
    """What to average in their place. A value of 64 bits travels as two halves, along a new last
    axis. They are multiplied by `members`, so that their averages are their exact sums."""

    def wide(value: tf.Tensor) -> tf.Tensor:
        if value.dtype.size < 8:
            return tf.cast(value, tf.int64)
        return tf.cast(tf.stack([value // _HALF, value % _HALF], -1), tf.int64) * members

    return [wide(value) if _is_dense_integer(value) else value for value in values]


def narrow(
    averages: Sequence[tf.Tensor], values: Sequence[tf.Tensor], members: int
) -> list[tf.Tensor]:
    """The averages of `values`, rounded down, from those of what `widen` gave."""

    def whole(average: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if dtype.size == 8:
            high, low = tf.unstack(average, 2, axis=-1)
            average = high // members * _HALF + (high % members * _HALF + low) // members
        return tf.cast(average, dtype)

    pairs = zip(averages, values, strict=True)
    return [whole(found, v.dtype) if _is_dense_integer(v) else found for found, v in pairs]


def _is_dense_integer(value: tf.Tensor) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_integer
