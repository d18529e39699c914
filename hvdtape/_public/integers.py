"""Averages integers whose sum would overflow."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._base.ops import Average, Sum


def has_dense_integers(values: Sequence[tf.Tensor]) -> bool:
    return any(map(_is_dense_integer, values))


def average(
    reduce: Callable[..., list[tf.Tensor]], values: Sequence[tf.Tensor], members: int
) -> list[tf.Tensor]:
    """`reduce` takes tensors and an `op`. Each integer is divided first, and its remainder is
    summed apart, so the result is that of the exact sum, rounded down."""
    integers = list(filter(_is_dense_integer, values))
    wide = [v if v.dtype.size == 8 else tf.cast(v, tf.int64) for v in integers]
    sums = iter(
        reduce(
            [tf.cast(part, tf.int64) for v in wide for part in (v // members, v % members)], op=Sum
        )
    )
    others = iter(reduce([value for value in values if not _is_dense_integer(value)], op=Average))
    return [
        tf.cast(next(sums) + next(sums) // members, value.dtype)
        if _is_dense_integer(value)
        else next(others)
        for value in values
    ]


def _is_dense_integer(value: tf.Tensor) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_integer
