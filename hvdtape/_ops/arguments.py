"""Checks the arguments that several collectives have in common."""

import numbers
from collections.abc import Iterable
from typing import TypeAlias, TypeGuard

import keras
import tensorflow as tf

from hvdtape._compat import keras2
from hvdtape._compat.types import Gradient, RankSet
from hvdtape._ops.reduction.reducer import scale

TensorLike: TypeAlias = tf.types.experimental.TensorLike
Among: TypeAlias = RankSet | None
"""The `ProcessSet` that takes part. None stands for all."""
Layers: TypeAlias = keras.Layer | Iterable[keras.Layer] | None


def times(value: tf.Tensor | tf.IndexedSlices, factor: float) -> Gradient:
    if isinstance(factor, numbers.Real) and factor == 1:
        return value
    if not value.dtype.is_floating:
        raise TypeError(f"A tensor of {value.dtype.name} cannot be scaled. Cast it to a float.")
    return scale(value, tf.cast(factor, value.dtype))


def weights_of(local_layers: Layers) -> list[keras.Variable]:
    def is_layer(value: object) -> TypeGuard[keras.Layer]:
        return isinstance(value, keras.Layer) or (keras2.owns(value) and hasattr(value, "call"))

    layers = [local_layers] if is_layer(local_layers) else list(local_layers or ())
    for layer in layers:
        if not is_layer(layer):
            raise ValueError(f"local_layers holds a {type(layer).__name__}. Pass Keras layers.")
        if not layer.built and not layer.weights:
            raise ValueError(
                f"The local layer {layer.name!r} has no weights yet, so they would be reduced. "
                "Build the model first."
            )
    return [variable for layer in layers for variable in layer.trainable_weights]
