"""Recognises Keras 2, which is the package `tf_keras`."""

import importlib
import os
from types import ModuleType


def owns(value: object) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(value).__mro__)


def is_tf_keras() -> bool:
    """Whether `tf.keras` stands for it."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def support() -> ModuleType:
    return importlib.import_module("hvdtape._horovod.keras2")


def refuse(value: object, feature: str) -> None:
    if owns(value):
        raise TypeError(
            f"{feature} needs Keras 3, and this {type(value).__name__} is of Keras 2 (tf_keras). "
            "Use hvd.DistributedOptimizer and Horovod's callbacks, or make the model with "
            "`import keras`, as docs/porting.md describes."
        )
