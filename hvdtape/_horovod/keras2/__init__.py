"""Keras 2, the package `tf_keras`. Other code reaches it only through `_base/keras2.py`."""

from hvdtape._horovod.keras2.batch_norm import SyncBatchNormalization
from hvdtape._horovod.keras2.fit import ScriptFit
from hvdtape._horovod.keras2.loading import load_model
from hvdtape._training.keras2.hook import adapter_for, hook

__all__ = ["ScriptFit", "SyncBatchNormalization", "adapter_for", "hook", "load_model"]
