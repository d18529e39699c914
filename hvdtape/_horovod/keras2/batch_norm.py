"""Batch normalization of Keras 2 over the batches of all ranks."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf
import tf_keras

from hvdtape._compat import private, tf_compat
from hvdtape._compat.layers import MOMENTS
from hvdtape._compat.types import Keyword
from hvdtape._ops.arguments import Among
from hvdtape._training.batch_norm import global_moments, split_options, standing_for

_Stock: TypeAlias = tf_keras.layers.BatchNormalization


def synchronize_layers(model: tf_keras.layers.Layer, process_set: Among = None) -> None:
    for layer in (model, *model.submodules):
        if isinstance(layer, tf_keras.layers.BatchNormalization) and layer.synchronized:
            private.replace(layer, MOMENTS, functools.partial(_moments, layer, process_set))
            private.replace(layer, "Layer2.get_config", functools.partial(_config, layer))


def _config(layer: _Stock) -> dict[str, object]:
    """Adds the key "synchronized", which Keras 2 reads but does not write."""
    return {**type(layer).get_config(layer), "synchronized": True}


class SyncBatchNormalization(_Stock, metaclass=standing_for(_Stock, synchronize_layers)):  # type: ignore[metaclass]
    """As `hvdtape.SyncBatchNormalization`, for `tf_keras`."""

    def __init__(self, *args: Keyword, **kwargs: Keyword) -> None:
        process_set, options = split_options(kwargs)
        super().__init__(*args, **options)
        synchronize_layers(self, process_set)


@tf.autograph.experimental.do_not_convert
def _moments(
    layer: _Stock,
    process_set: Among,
    inputs: tf.Tensor,
    reduction_axes: Sequence[int],
    keep_dims: bool,
    mask: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    if tf_compat.is_saving():  # A SavedModel holds a trace of training too, which must be stock.
        return private.get(type(layer), MOMENTS)(layer, inputs, reduction_axes, keep_dims, mask)
    mean, variance = global_moments(inputs, reduction_axes, mask, process_set)
    sizes = [1 if axis in reduction_axes else size for axis, size in enumerate(inputs.shape)]
    shape = [size for axis, size in enumerate(sizes) if keep_dims or axis not in reduction_axes]
    return tf.reshape(mean, shape), tf.reshape(variance, shape)
