"""Looks into Keras's optimizers, some of which wrap others."""

from collections.abc import Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Gradient, Variable
from hvdtape._base.variables import identity, is_overwritten, is_variable, label
from hvdtape._reduction.reducer import scale


def leaves(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that really update variables."""
    if scales_loss(optimizer):
        return leaves(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale(optimizer: keras.Optimizer) -> tf.Tensor | float | None:
    """The factor that the optimizer expects its gradients to carry."""
    if scales_loss(optimizer):
        return keras.ops.convert_to_tensor(compat.scale_variable(optimizer))
    return optimizer.loss_scale_factor


def scale_gradients(
    gradients: Sequence[Gradient], variables: Sequence[Variable], factor: tf.Tensor | None
) -> list[Gradient]:
    pairs = zip(gradients, variables, strict=True)
    return [g if is_overwritten(v) else scale(g, factor) for g, v in pairs]


def slots_of(optimizer: keras.Optimizer, variables: Iterable[Variable]) -> list[Variable]:
    """The state that an optimizer keeps for these variables, such as their momentum.

    It is found by its place: in a list with an entry for each optimized variable, or in a dict
    under the variable's path or id.
    """
    wanted, entries = set(map(identity, variables)), []
    for leaf in leaves(optimizer):
        optimized = compat.optimized_variables(leaf)
        chosen = {index: v for index, v in enumerate(optimized) if identity(v) in wanted}
        for held in compat.optimizer_attributes(leaf) if chosen else ():
            if isinstance(held, Mapping):
                entries += [held.get(key) for v in chosen.values() for key in (id(v), label(v))]
            elif isinstance(held, list | tuple) and len(held) == len(optimized):
                entries += [held[index] for index in chosen]
    found = {identity(entry) for entry in tf.nest.flatten(entries) if is_variable(entry)}
    return [variable for variable in optimizer.variables if identity(variable) in found]
