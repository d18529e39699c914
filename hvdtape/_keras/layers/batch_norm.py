"""Batch normalization over the batches of all ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.ops import Sum
from hvdtape._base.types import Keyword
from hvdtape._public.arguments import Among
from hvdtape._public.reductions import allreduce

_Stock: TypeAlias = keras.layers.BatchNormalization


def standing_for(stock: type, synchronize: Callable[[keras.Layer, Among], None]) -> type:
    """A metaclass. Its class makes layers of `stock` itself, so that saved models open without
    hvdtape. That class's subclasses are ordinary."""

    class StandsForStock(type(stock)):  # type: ignore[misc]
        def __call__(cls, *args: Keyword, **kwargs: Keyword) -> keras.Layer:
            if cls.__base__ is not stock:
                return super().__call__(*args, **kwargs)
            process_set, options = split_options(kwargs)
            layer = stock(*args, **options)
            synchronize(layer, process_set)
            return layer

        def __instancecheck__(cls, value: object) -> bool:
            if cls.__base__ is stock and type(value) is stock:
                return _is_synchronized(value)
            return bool(super().__instancecheck__(value))

    return StandsForStock


def synchronize_layers(model: keras.Layer, process_set: Among = None) -> None:
    """A layer that has a process set keeps it, unless another is given."""
    for layer in compat.layers_of(model):
        wants_it = isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized
        if wants_it and (process_set or not _is_synchronized(layer)):
            moments = functools.partial(_moments, layer, process_set)
            compat.replace(layer, "BatchNormalization._moments", moments)


class SyncBatchNormalization(_Stock, metaclass=standing_for(_Stock, synchronize_layers)):  # type: ignore[metaclass]
    """Batch normalization whose statistics are those of all ranks' batches together.

    Unless you subclass it, what you get is `keras.layers.BatchNormalization` itself, with
    `synchronized=True`. `distribute` and `load_model` give every such layer this behaviour.

    Args:
        *args: Those of Keras's layer.
        **kwargs: Those of Keras's layer, and `process_set`.

    Examples:
        >>> layer = hvd.SyncBatchNormalization(epsilon=0.0)
        >>> normalized = layer(tf.constant([[4.0 * hvd.rank()]]), training=True)
        >>> hvd.allgather_object(round(normalized.numpy().item()))
        [-1, 1]
    """

    def __init__(self, *args: Keyword, **kwargs: Keyword) -> None:
        process_set, options = split_options(kwargs)
        super().__init__(*args, **options)
        synchronize_layers(self, process_set)


def split_options(arguments: dict[str, Keyword]) -> tuple[Among, dict[str, Keyword]]:
    """The process set, and the arguments for Keras."""
    options = {**arguments, "synchronized": True}
    if options.pop("fused", None):
        raise ValueError("fused=True cannot be synchronized. Leave it out.")
    return options.pop("process_set", None), options


def _is_synchronized(layer: keras.Layer) -> bool:
    return isinstance(compat.get(layer, "BatchNormalization._moments"), functools.partial)


@tf.autograph.experimental.do_not_convert
def _moments(
    layer: keras.Layer, process_set: Among, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    rank = inputs.shape.rank
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    return joint_moments(inputs, axes, mask, process_set)


def joint_moments(
    inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None, process_set: Among
) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance over these axes and all ranks, as vectors."""
    valid = tf.ones_like(inputs, tf.bool)
    if mask is not None:
        valid &= tf.cast(mask, tf.bool)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(valid, values, tf.zeros_like(values)), axes, keepdims=True)

    count = total(tf.ones_like(inputs))
    mean = tf.math.divide_no_nan(total(inputs), count)
    spread = total(tf.square(inputs - tf.stop_gradient(mean)))
    # One message. In float64, a variance survives the subtraction of a large squared mean.
    n, mean, spread = (tf.cast(tf.reshape(t, [-1]), tf.float64) for t in (count, mean, spread))
    center = tf.stop_gradient(mean)  # In this form, the sum of squares is right to every order.
    sums = tf.stack([n, n * mean, spread + n * center * (2 * mean - center)])
    n, first, second = tf.unstack(allreduce(sums, op=Sum, process_set=process_set))
    mean = tf.math.divide_no_nan(first, n)
    variance = tf.maximum(tf.math.divide_no_nan(second, n) - mean**2, 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
