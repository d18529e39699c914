"""What `horovod.tensorflow.keras` has of its own. Outside a graph, results are NumPy arrays."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.job.process_sets import global_process_set
from hvdtape._compat.ops import Average
from hvdtape._horovod import collectives, loading, training
from hvdtape._horovod.compression import Compression
from hvdtape._ops.arguments import Among, Layers, TensorLike, weights_of
from hvdtape._ops.codecs import CompressionLike


class _Array(np.ndarray):
    def numpy(self) -> np.ndarray:
        """Horovod returns tensors in eager mode, so scripts may call this."""
        return np.asarray(self)


def _result(tensor: tf.Tensor) -> np.ndarray | tf.Tensor:
    return np.array(tensor).view(_Array) if tf.executing_eagerly() else tensor


def allreduce(
    value: TensorLike,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: str | None = None,
    compression: CompressionLike = Compression.none,
) -> np.ndarray | tf.Tensor:
    """Reduces `value` over all ranks. By default, it takes the average.

    It takes the arguments of `hvdtape.grouped_allreduce`, and `average` in place of `op`.

    Returns:
        The same value on every rank. Outside a graph it is a NumPy array.

    Examples:
        >>> print(hvd.allreduce([float(hvd.rank())]))
        [0.5]
    """
    factors = prescale_factor, postscale_factor
    return _result(collectives.allreduce(value, average, "", "", compression, op, *factors, name))


def allgather(value: TensorLike, name: str | None = None) -> np.ndarray | tf.Tensor:
    """Joins each rank's `value` along the first axis.

    It takes the arguments of `hvdtape.allgather`.

    Returns:
        The rows of all ranks. Outside a graph it is a NumPy array.

    Examples:
        >>> print(hvd.allgather([hvd.rank()]))
        [0 1]
    """
    return _result(collectives.allgather(value, name))


def broadcast(value: TensorLike, root_rank: int, name: str | None = None) -> np.ndarray | tf.Tensor:
    """Sends one rank's `value` to all.

    It takes the arguments of `hvdtape.broadcast`.

    Returns:
        The value of `root_rank`. Outside a graph it is a NumPy array.

    Examples:
        >>> print(hvd.broadcast([hvd.rank()], root_rank=1))
        [1]
    """
    return _result(collectives.broadcast(value, root_rank, name))


def reducescatter(
    value: TensorLike, name: str | None = None, op: str = Average
) -> np.ndarray | tf.Tensor:
    """Reduces `value`, and gives each rank its part of the rows.

    It takes the arguments of `hvdtape.grouped_reducescatter`.

    Returns:
        This rank's part. Outside a graph it is a NumPy array.

    Examples:
        >>> print(hvd.reducescatter([hvd.rank() + 1] * 2, op=hvd.Sum))
        [3]
    """
    return _result(collectives.reducescatter(value, op=op, name=name))


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: str = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: Among = global_process_set,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Hooks a Keras optimizer, so that it reduces its gradients.

    It takes the arguments of `hvdtape.DistributedOptimizer`, and ignores `name`, `device_dense`,
    `device_sparse`, `gradient_predivide_factor`, `num_groups` and `groups`.

    Returns:
        The optimizer to use.

    Examples:
        >>> w, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
        >>> for _ in range(2):
        ...     _ = optimizer.apply([tf.constant(float(hvd.rank()))], [w])
        >>> float(w)
        -1.0
    """
    return training.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


def PartialDistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: str = Average,
    groups: object = None,
    process_set: Among = global_process_set,
    local_layers: Layers = None,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Hooks a Keras optimizer, and leaves the gradients of `local_layers` on their own rank.

    It takes the arguments of `hvdtape.DistributedOptimizer`, and ignores `name`, `device_dense`,
    `device_sparse`, `gradient_predivide_factor` and `groups`.

    Returns:
        The optimizer to use.

    Examples:
        >>> own = keras.layers.Dense(1)
        >>> own.build([None, 1])
        >>> optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=own)
        >>> _ = optimizer.apply([tf.constant([-2.0 * hvd.rank()])], [own.bias])
        >>> print(hvd.allgather(own.bias.numpy()))
        [0. 1.]
    """
    variables = weights_of(local_layers)
    hooked = DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in variables:
        hooked.register_local_var(variable)
    return hooked


def load_model(
    filepath: str | Path,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, object] | None = None,
    compression: CompressionLike = Compression.none,
    legacy_opts: bool = False,
) -> keras.Model:
    """Opens a saved model, and hooks its optimizer as `DistributedOptimizer` would.

    It takes the arguments of `hvdtape.load_model`.

    Returns:
        The model.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        >>> model.compile("sgd", "mse")
        >>> model.save(path := f"rank{hvd.rank()}.keras")
        >>> hasattr(hvd.load_model(path).optimizer, "register_local_var")
        True
    """
    options = training.options_of(compression=compression, op=Average, scale_local_gradients=True)
    return loading.load_hooked(filepath, custom_optimizers, custom_objects, legacy_opts, options)
