"""As in Horovod, the layer is one of `tf.keras`, which may be Keras 2."""

from hvdtape._compat import keras2

if keras2.is_tf_keras():
    from hvdtape._horovod.keras2 import batch_norm as _source
else:
    from hvdtape._training import batch_norm as _source  # type: ignore[no-redef]

SyncBatchNormalization = _source.SyncBatchNormalization
