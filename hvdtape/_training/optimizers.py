"""Looks into Keras's optimizers, some of which wrap others."""

from typing import Any

import keras

from hvdtape import _compat


def leaves(optimizer: Any) -> list[Any]:
    """The optimizers that really update variables."""
    if scales_loss(optimizer):
        return leaves(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale(optimizer: Any) -> Any:
    """The factor that the optimizer expects its gradients to carry, or None."""
    if scales_loss(optimizer):
        return keras.ops.convert_to_tensor(_compat.scale_variable(optimizer))
    return optimizer.loss_scale_factor
