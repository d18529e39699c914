"""Keras 2, the package `tf_keras`. Other code reaches it only through `_base/keras2.py`."""

from hvdtape._keras2.batch_norm import SyncBatchNormalization
from hvdtape._keras2.fit import ScriptFit
from hvdtape._keras2.hook import hook, stand_in_for
from hvdtape._keras2.loading import load_model

__all__ = ["ScriptFit", "SyncBatchNormalization", "hook", "load_model", "stand_in_for"]
