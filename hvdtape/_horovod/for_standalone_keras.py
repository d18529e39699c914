"""Where `horovod.keras` orders its arguments differently from `horovod.tensorflow.keras`."""

import keras

from hvdtape._compat.ops import Average
from hvdtape._horovod import callbacks as horovod_callbacks
from hvdtape._horovod import for_keras
from hvdtape._horovod.compression import Compression
from hvdtape._ops.codecs import CompressionLike


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: str = Average,
    num_groups: int = 0,
    groups: object = None,
) -> keras.Optimizer:
    """Hooks a Keras optimizer, so that it reduces its gradients.

    It takes the arguments of `hvdtape.DistributedOptimizer`, and ignores `name`, `device_dense`,
    `device_sparse`, `gradient_predivide_factor`, `num_groups` and `groups`.

    Returns:
        The optimizer to use.

    Examples:
        >>> w, optimizer = keras.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        >>> _ = optimizer.apply([tf.constant(float(hvd.rank()))], [w])
        >>> float(w)
        -0.5
    """
    return for_keras.DistributedOptimizer(
        optimizer, compression=compression, sparse_as_dense=sparse_as_dense, op=op
    )


class BestModelCheckpoint(horovod_callbacks.BestModelCheckpoint):
    """Keeps only the best model. Set its `filepath` before `fit`.

    It takes the arguments of `hvdtape.callbacks.BestModelCheckpoint`.

    Examples:
        >>> callback = hvd.callbacks.BestModelCheckpoint("loss")
        >>> callback.filepath = "best.keras"
        >>> callback.save_best_only
        True
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: int | str = "epoch",
    ) -> None:
        super().__init__(monitor, verbose, False, mode, save_freq)
