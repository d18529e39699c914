"""Batch normalization over the batches of all ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.layers import MOMENTS, is_synchronized
from hvdtape._compat.ops import Sum
from hvdtape._compat.types import Keyword
from hvdtape._ops.allreduce import allreduce
from hvdtape._ops.arguments import Among

_Stock: TypeAlias = keras.layers.BatchNormalization


def standing_for(stock: type, synchronize: Callable[[keras.Layer, Among], object]) -> type:
    """Returns a metaclass whose class makes instances of `stock`, so that saved models open without
    hvdtape. Subclasses of that class are instantiated as usual."""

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
                return is_synchronized(value)
            return bool(super().__instancecheck__(value))

    return StandsForStock


def synchronize_layers(
    model: keras.Layer,
    process_set: Among = None,
    is_wanted: Callable[[keras.Layer], bool] = lambda layer: layer.synchronized,
) -> bool:
    """Synchronises the wanted batch norm layers and no others, and returns whether any has changed.
    A layer keeps its process set unless it is given another."""
    has_changed = False
    for layer in keras_compat.layers_of(model):
        if not isinstance(layer, keras.layers.BatchNormalization):
            continue
        was_synchronized = is_synchronized(layer)
        if is_wanted(layer) and (process_set or not was_synchronized):
            private.replace(layer, MOMENTS, functools.partial(_moments, layer, process_set))
        elif was_synchronized and not is_wanted(layer):
            delattr(layer, MOMENTS.partition(".")[2])
        has_changed |= is_synchronized(layer) != was_synchronized
    return has_changed


class SyncBatchNormalization(_Stock, metaclass=standing_for(_Stock, synchronize_layers)):  # type: ignore[metaclass]
    """Batch normalization whose statistics are those of all ranks' batches together.

    Unless you subclass it, what you get is `keras.layers.BatchNormalization` itself, with
    `synchronized=True`. `distribute` gives every batch norm this behaviour, and `load_model` and
    `broadcast_variables` every one with that setting.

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
    """Separates the process set from the arguments that go to Keras."""
    options = {**arguments, "synchronized": True}
    if options.pop("fused", None):
        raise ValueError("fused=True cannot be synchronized. Leave it out.")
    return options.pop("process_set", None), options


@tf.autograph.experimental.do_not_convert
def _moments(
    layer: keras.Layer, process_set: Among, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    has_others = current.is_initialized() or tf.distribute.has_strategy()
    if tf_compat.is_saving() or not (has_others and current.route(process_set).hops):
        return private.get(type(layer), MOMENTS)(layer, inputs, mask)
    rank = inputs.shape.rank
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    return global_moments(inputs, axes, mask, process_set)


def global_moments(
    inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None, process_set: Among
) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance over these axes and all ranks, as vectors."""
    valid = None if mask is None else tf.cast(mask, tf.bool)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        kept = values if valid is None else tf.where(valid, values, tf.zeros_like(values))
        return tf.reduce_sum(kept, axes, keepdims=True)

    sum_of_inputs = total(inputs)
    if valid is None:
        each = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), list(axes)))
        count = tf.fill(tf.shape(sum_of_inputs), tf.cast(each, inputs.dtype))
    else:
        count = total(tf.ones_like(inputs))
    mean = tf.math.divide_no_nan(sum_of_inputs, count)
    spread = total(tf.square(inputs - tf.stop_gradient(mean)))
    # All three sums go in one message. In float64, the variance survives subtracting a large mean.
    n, mean, spread = (tf.cast(tf.reshape(t, [-1]), tf.float64) for t in (count, mean, spread))
    # This form keeps the sum of squares' gradients right to every order.
    center = tf.stop_gradient(mean)
    sums = tf.stack([n, n * mean, spread + n * center * (2 * mean - center)])
    n, first, second = tf.unstack(allreduce(sums, op=Sum, process_set=process_set))
    mean = tf.math.divide_no_nan(first, n)
    variance = tf.maximum(tf.math.divide_no_nan(second, n) - mean**2, 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
