"""Shows an optimizer of Keras 2 as one of Keras 3, for the hook and the inventory of state."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf
import tf_keras

from hvdtape._compat import keras2, private
from hvdtape._compat.types import Gradient
from hvdtape._compat.variables import VariableSet

Optimizer: TypeAlias = tf_keras.optimizers.Optimizer | tf_keras.optimizers.legacy.Optimizer
Pairs = list[tuple[Gradient, tf.Variable]]


def scales_loss(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer)


def leaf_of(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def is_legacy(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer)


def scale_momentum(optimizer: Optimizer, factor: float) -> None:
    """Scales the velocities, which has the effect of multiplying `momentum` for one step."""
    leaf = leaf_of(optimizer)
    if is_legacy(leaf):
        velocities = [found.get("momentum") for found in keras2.legacy_slots(leaf).values()]
    else:
        velocities = getattr(leaf, "momentums", [])
    for velocity in velocities:
        if velocity is not None:
            velocity.assign(velocity * factor)


class Keras2Adapter(keras.optimizers.Optimizer):
    """The adapter has no state of its own. It applies gradients by calling its `update`
    attribute."""

    def __init__(self, optimizer: Optimizer) -> None:
        with tf.init_scope():
            super().__init__(learning_rate=0.0)
            keras2.adopt_state(self, [], getattr(optimizer, "learning_rate", None))
        self.update: Callable[[Pairs], object] = optimizer.apply_gradients
        self.wrap(optimizer)

    def wrap(self, optimizer: Optimizer) -> None:
        # This bypasses Keras's tracking of attributes.
        self.__dict__["hvdtape_original"] = optimizer
        with tf.init_scope():
            keras2.adopt_counter(self, optimizer.iterations)

    @property
    def original(self) -> Optimizer:
        return vars(self)["hvdtape_original"]

    def build(self, variables: Sequence[tf.Variable]) -> None:
        leaf = leaf_of(self.original)
        with tf.init_scope():
            if is_legacy(leaf):
                private.get(leaf, "Optimizer2._create_all_weights")(variables)
            else:
                leaf.build(variables)
        # The inventory finds a variable's slots in a list with an entry for each.
        self.__dict__["slots"] = [keras2.slots_in_keras_2(leaf, variable) for variable in variables]
        keras2.adopt_state(self, variables, getattr(leaf, "learning_rate", None))
        self.built = True

    def apply(self, grads: Sequence[Gradient], trainable_variables: Sequence[tf.Variable]) -> None:
        self.update(list(zip(grads, trainable_variables, strict=True)))

    @property
    def variables(self) -> list[tf.Variable]:
        found = VariableSet([self.original.iterations, *self.original.variables()])
        if scales_loss(self.original) and self.original.dynamic:
            found.add(
                private.get(self.original, "LossScaleOptimizer2._loss_scale").current_loss_scale
            )
            found.add(self.original.dynamic_counter)
        return list(found)
