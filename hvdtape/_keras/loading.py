"""Horovod's `load_model`."""

from pathlib import Path

import keras

from hvdtape._base.types import Keyword
from hvdtape._codecs import CompressionLike
from hvdtape._job import current
from hvdtape._keras.layers.batch_norm import synchronize_layers
from hvdtape._public import optimizer
from hvdtape._training.hook import HookOptions


def load_model(
    filepath: str | Path,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, object] | None = None,
    compression: CompressionLike = None,
    legacy_opts: bool = False,
    **hook_options: Keyword,
) -> keras.Model:
    """Opens a saved model and hooks its optimizer, which keeps its state.

    Args:
        filepath: What `keras.saving.load_model` takes.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: Other classes and functions that it does not know, by name.
        compression: As for `DistributedOptimizer`.
        legacy_opts: Horovod's switch for Keras 2's optimizers, which Keras 3 does not have.
        **hook_options: The other options of `DistributedOptimizer`.

    Returns:
        The model.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> if hvd.rank() == 0:
        ...     model.save("model.keras")
        >>> hvd.barrier()
        >>> model = hvd.load_model("model.keras", compression="fp16")
        >>> hvd.assert_in_sync(model.weights)
    """
    options = optimizer.hook_options(compression=compression, **hook_options)
    return load_hooked(filepath, custom_optimizers, custom_objects, legacy_opts, options)


def load_hooked(
    filepath: str | Path,
    custom_optimizers: list[type] | None,
    custom_objects: dict[str, object] | None,
    legacy_opts: bool,
    options: HookOptions,
) -> keras.Model:
    if legacy_opts:
        raise ValueError("legacy_opts=True cannot work on Keras 3. Leave it out.")
    current.processes()
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        optimizer.hook(model.optimizer, options)
    synchronize_layers(model, options.process_set)
    return model
