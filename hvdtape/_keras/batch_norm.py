"""Batch normalization over the batches of all ranks."""

import functools

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._ops import Sum
from hvdtape._public.tensors import allreduce


def SyncBatchNormalization(*args: object, **kwargs: object) -> keras.layers.BatchNormalization:
    """Batch normalization whose statistics are those of all ranks' batches together.

    Takes the arguments of `keras.layers.BatchNormalization`, and returns that very class with
    `synchronized=True`, so that saved models open without hvdtape. `distribute` and `load_model`
    give every such layer this behaviour.
    """
    if kwargs.pop("fused", None):
        raise ValueError("fused=True cannot be synchronized. Leave it out.")
    layer = keras.layers.BatchNormalization(*args, **{**kwargs, "synchronized": True})
    synchronize_layers(layer)
    return layer


def synchronize_layers(model: keras.Layer) -> None:
    for layer in _compat.layers_of(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized:
            _compat.replace(
                layer, "BatchNormalization._moments", functools.partial(_moments, layer)
            )


@tf.autograph.experimental.do_not_convert
def _moments(
    layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    rank = inputs.shape.rank
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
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
    n, first, second = tf.unstack(allreduce(tf.stack([n, n * mean, spread + n * mean**2]), op=Sum))
    mean = tf.math.divide_no_nan(first, n)
    variance = tf.maximum(tf.math.divide_no_nan(second, n) - mean**2, 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
