"""Horovod's `load_model`."""

import json
import zipfile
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
    in_parts = options.shard_optimizer_state and zipfile.is_zipfile(filepath)
    model = keras.saving.load_model(filepath, custom_objects=known, compile=not in_parts)
    if in_parts:
        _compile_unbuilt(model, filepath, known)
    if getattr(model, "optimizer", None) is not None:
        optimizer.hook(model.optimizer, options)
        if in_parts:
            model.optimizer.build(model.trainable_variables)
            model.load_weights(filepath)
    synchronize_layers(model, options.process_set)
    return model


def _compile_unbuilt(model: keras.Model, filepath: str | Path, known: dict[str, object]) -> None:
    """Keras's own loading would make the optimizer's whole state."""
    with zipfile.ZipFile(filepath) as archive:
        config = json.loads(archive.read("config.json")).get("compile_config")
    if config:
        model.compile(**keras.saving.deserialize_keras_object(config, known))
