"""Where Horovod's results differ from those of the top-level names."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from hvdtape._base.errors import use_horovod_style
from hvdtape._base.types import Gradient
from hvdtape._job import current
from hvdtape._public.arguments import Among, TensorLike
from hvdtape._reduction.reducer import scale

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def horovod_style(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """In a graph too, a mismatch in this function is a `FailedPreconditionError`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        use_horovod_style()
        return function(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(call)


def member_count(process_set: Among) -> int:
    return functools.reduce(lambda count, hop: count * hop.size, current.route(process_set).hops, 1)


def with_gradient_times(value: TensorLike, factor: float) -> tf.Tensor:
    @tf.custom_gradient
    def identity(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[Gradient], Gradient]]:
        return tf.identity(tensor), lambda cotangent: scale(cotangent, tf.constant(factor))

    tensor = tf.convert_to_tensor(value)
    return identity(tensor) if tensor.dtype.is_floating and factor != 1 else tensor


def reduce_scaled(
    reduce: Callable[[list[Gradient]], list[Gradient]],
    values: list[tf.Tensor | tf.IndexedSlices],
    prescale_factor: float,
    postscale_factor: float,
    divisor: int,
) -> list[Gradient]:
    """Horovod scales integers too, and rounds towards zero. `reduce` must only sum them."""

    def scaled(value: Gradient, factor: float, divisor: int, dtype: tf.DType) -> Gradient:
        if isinstance(value, tf.IndexedSlices):
            rows = scaled(value.values, factor, divisor, dtype)
            return tf.IndexedSlices(rows, value.indices, value.dense_shape)
        if factor != 1:
            return tf.cast(tf.cast(value, tf.float64) * factor / divisor, dtype)
        return tf.cast(tf.truncatediv(tf.cast(value, tf.int64), tf.cast(divisor, tf.int64)), dtype)

    totals = reduce([scaled(value, prescale_factor, 1, tf.int64) for value in values])
    pairs = zip(totals, values, strict=True)
    return [scaled(total, postscale_factor, divisor, like.dtype) for total, like in pairs]


def refuse_session(session: object) -> None:
    if session is not None:
        raise ValueError("`session` belongs to TensorFlow 1. Leave it out.")
