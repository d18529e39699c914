"""Horovod's `load_model`."""

from typing import Any

import keras

from hvdtape._keras.batch_norm import synchronize_layers
from hvdtape._runtime import world
from hvdtape._training import distributed_optimizer
from hvdtape._training.hook import Hook


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = None,
    legacy_opts: bool = False,
    **hook_options: Any,
) -> Any:
    """Opens a saved model and hooks its optimizer, which keeps its state.

    Args:
        filepath: What `keras.saving.load_model` takes.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: Other classes and functions that it does not know, by name.
        compression: As for `DistributedOptimizer`, like `hook_options`.
        legacy_opts: Horovod's switch for Keras 2's optimizers, which Keras 3 does not have.
    """
    if legacy_opts:
        raise ValueError("legacy_opts=True cannot work on Keras 3. Leave it out.")
    options = distributed_optimizer.hook_options(compression=compression, **hook_options)
    world.process_group()
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        Hook(model.optimizer, options)
    synchronize_layers(model)
    return model
