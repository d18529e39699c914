"""Horovod's `load_model` for Keras 2."""

from pathlib import Path

import tf_keras

from hvdtape._horovod.keras2.batch_norm import synchronize_layers
from hvdtape._training.hook import HookOptions
from hvdtape._training.keras2.hook import hook


def load_model(path: str | Path, known: dict[str, object], options: HookOptions) -> tf_keras.Model:
    """Loads a model, and hooks whichever kind of optimizer the file holds."""
    model = tf_keras.models.load_model(path, custom_objects=known)
    if model.optimizer is not None:
        hook(model.optimizer, options)
    synchronize_layers(model, options.process_set)
    return model
