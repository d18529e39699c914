"""Where Horovod's results differ from those of the top-level names."""

import functools
import numbers
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar

import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat.errors import use_horovod_style
from hvdtape._compat.types import Gradient
from hvdtape._ops.arguments import Among, TensorLike
from hvdtape._ops.reduction.reducer import scale

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Reduce: TypeAlias = Callable[[list[tf.Tensor]], list[tf.Tensor]]


def horovod_style(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a mismatch in this function a `FailedPreconditionError`, in a graph too."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        use_horovod_style()
        return function(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


def member_count(process_set: Among) -> int:
    return current.route(process_set).size


def with_gradient_times(value: TensorLike, factor: float) -> tf.Tensor:
    @tf.custom_gradient
    def identity(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[Gradient], Gradient]]:
        return tf.identity(tensor), lambda cotangent: scale(cotangent, tf.constant(factor))

    tensor = tf.convert_to_tensor(value)
    return identity(tensor) if tensor.dtype.is_floating and factor != 1 else tensor


def _scaled(value: tf.Tensor, factor: float, dtype: tf.DType, divisor: int = 1) -> tf.Tensor:
    """Scales with Horovod's rounding. The factor is a float32, and the product is computed in
    float32 for floats up to that size, and otherwise in float64."""
    if isinstance(value, tf.IndexedSlices):
        rows = _scaled(value.values, factor, dtype, divisor)
        return tf.IndexedSlices(rows, value.indices, value.dense_shape)
    if isinstance(factor, numbers.Real) and factor == 1:
        exact = value if divisor == 1 else tf.truncatediv(value, tf.cast(divisor, value.dtype))
        return tf.cast(exact, dtype)
    wide = tf.float32 if dtype.is_floating and dtype.size <= 4 else tf.float64
    return tf.cast(
        tf.cast(value, wide) * (tf.cast(tf.cast(factor, tf.float32), wide) / divisor), dtype
    )


def reduce_floats(
    reduce: _Reduce, values: list[tf.Tensor], prescale_factor: float, postscale_factor: float
) -> list[tf.Tensor]:
    totals = reduce([_scaled(value, prescale_factor, value.dtype) for value in values])
    return [_scaled(total, postscale_factor, total.dtype) for total in totals]


def reduce_integers(
    add: _Reduce,
    values: list[tf.Tensor],
    prescale_factor: float,
    postscale_factor: float,
    divisor: int | None,
) -> list[tf.Tensor]:
    """Scales integers as Horovod does, and rounds towards zero. Only a sparse average gives
    floats."""

    def finish(total: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if divisor and isinstance(total, tf.IndexedSlices):
            quotient = tf.float32 if dtype.size <= 2 else tf.float64
            rows = tf.cast(total.values, quotient) * postscale_factor / divisor
            return tf.IndexedSlices(rows, total.indices, total.dense_shape)
        return _scaled(total, postscale_factor, dtype, divisor or 1)

    totals = add([_scaled(value, prescale_factor, tf.int64) for value in values])
    return [finish(total, like.dtype) for total, like in zip(totals, values, strict=True)]


def refuse_session(session: object) -> None:
    if session is not None:
        raise ValueError("`session` belongs to TensorFlow 1. Leave it out.")
