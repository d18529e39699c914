"""What `horovod.tensorflow.keras` has of its own. Outside a graph, results are NumPy arrays."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from hvdtape._codecs import CompressionLike
from hvdtape._horovod import collectives, training
from hvdtape._horovod.compression import Compression
from hvdtape._job.process_sets import global_process_set
from hvdtape._keras import loading
from hvdtape._ops import Average
from hvdtape._public.arguments import Among, Layers, TensorLike, weights_of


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
    """The average over all ranks, unless `op` or `average` say otherwise."""
    factors = prescale_factor, postscale_factor
    return _result(collectives.allreduce(value, average, "", "", compression, op, *factors, name))


def allgather(value: TensorLike, name: str | None = None) -> np.ndarray | tf.Tensor:
    """The ranks' values, joined along the first axis."""
    return _result(collectives.allgather(value, name))


def broadcast(value: TensorLike, root_rank: int, name: str | None = None) -> np.ndarray | tf.Tensor:
    """The value of `root_rank`."""
    return _result(collectives.broadcast(value, root_rank, name))


def reducescatter(
    value: TensorLike, name: str | None = None, op: str = Average
) -> np.ndarray | tf.Tensor:
    """This rank's rows of the average or sum."""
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
    """Hooks a Keras optimizer, and returns the one to use."""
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
    """As `DistributedOptimizer`, but the weights of `local_layers` are local variables."""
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
    """Opens a saved model, and hooks its optimizer as `DistributedOptimizer` would."""
    options = training.options_of(compression=compression, op=Average, scale_local_gradients=True)
    return loading.load_hooked(filepath, custom_optimizers, custom_objects, legacy_opts, options)
