"""As in Horovod, the layer is one of `tf.keras`."""

from hvdtape._compat import keras2
from hvdtape._training import batch_norm

_source = keras2.support() if keras2.is_tf_keras() else batch_norm
SyncBatchNormalization = _source.SyncBatchNormalization
