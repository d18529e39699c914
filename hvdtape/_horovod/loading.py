"""Horovod's `load_model`."""

import json
import zipfile
from pathlib import Path

import h5py
import keras

from hvdtape._comm.job import current
from hvdtape._compat import keras2
from hvdtape._compat.types import Keyword
from hvdtape._ops.codecs import CompressionLike
from hvdtape._training import optimizer
from hvdtape._training.batch_norm import synchronize_layers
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
        legacy_opts: Horovod's switch for Keras 2, whose files `hvdtape.tensorflow.keras` loads.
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
    current.processes()
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    if options.reduction.horovod_style and keras2.is_tf_keras() and not _is_of_keras_3(filepath):
        from hvdtape._horovod.keras2 import loading

        return loading.load_model(filepath, known, options)
    if legacy_opts:
        raise ValueError("legacy_opts=True cannot work on Keras 3. Leave it out.")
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


def _is_of_keras_3(path: str | Path) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return bool(json.loads(archive.read("metadata.json"))["keras_version"] >= "3")
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return str(file.attrs.get("keras_version", "2")).startswith("3")
    return Path(path, "config.json").exists()  # Otherwise it is a SavedModel.


def _compile_unbuilt(model: keras.Model, filepath: str | Path, known: dict[str, object]) -> None:
    """Compiles the model from its file. Keras's own loading would allocate the optimizer's whole
    state."""
    with zipfile.ZipFile(filepath) as archive:
        config = json.loads(archive.read("config.json")).get("compile_config")
    if config:
        model.compile(**keras.saving.deserialize_keras_object(config, known))
