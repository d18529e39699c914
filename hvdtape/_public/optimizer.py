"""The public way to hook an optimizer."""

import keras

from hvdtape import _compat
from hvdtape._codecs import Compression, CompressionLike
from hvdtape._job import current
from hvdtape._reduction.options import check_horovod_keywords, gradient_options, positive
from hvdtape._training.hook import Hook, HookOptions, hook_of
from hvdtape._training.optimizers import scales_loss


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    *,
    compression: CompressionLike = Compression.none,
    op: str | None = None,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    skip_gradients_aggregation: bool = False,
    bucket_bytes: int | None = None,
    **horovod_keywords: object,
) -> keras.Optimizer:
    """Makes a Keras optimizer reduce its gradients before it clips or applies them.

    Its `apply` and `apply_gradients` then take `skip_gradients_aggregation`, and it gains
    `aggregate_gradients(grads_and_vars)` and `register_local_var(variable)`.

    Args:
        optimizer: The outermost optimizer: a `LossScaleOptimizer`, if you use one.
        compression: As for `DistributedGradientTape`, like `op`, `sparse_as_dense` and
            `bucket_bytes`.
        backward_passes_per_step: How many calls are summed into one update.
        average_aggregated_gradients: Whether to divide that sum by the number of calls.
        skip_gradients_aggregation: Whether the gradients come reduced, unless a call says
            otherwise. Then nothing in the optimizer reduces them, under `tf.distribute` too.

    Returns:
        The optimizer to use. Under a `mixed_float16` policy it is a `LossScaleOptimizer`
        around yours, which `compile()` would otherwise add outside the hook.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"optimizer={optimizer!r} is no Keras 3 optimizer. Pass an instance, such as "
            "keras.optimizers.Adam()."
        )
    options = hook_options(
        compression=compression,
        op=op,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        skip_gradients_aggregation=skip_gradients_aggregation,
        bucket_bytes=bucket_bytes,
        **horovod_keywords,
    )
    current.processes(_compat.optimizer_strategy(optimizer))
    mixed = keras.mixed_precision.global_policy().name == "mixed_float16"
    add_scaling = mixed and not scales_loss(optimizer) and not hook_of(optimizer)
    if add_scaling:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    Hook(optimizer, options, current.route, add_scaling)
    return optimizer


def hook_options(
    *,
    compression: CompressionLike = None,
    op: str | None = None,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    skip_gradients_aggregation: bool = False,
    bucket_bytes: int | None = None,
    **horovod_keywords: object,
) -> HookOptions:
    check_horovod_keywords("DistributedOptimizer", horovod_keywords)
    return HookOptions(
        gradient_options(op, compression, sparse_as_dense, bucket_bytes),
        positive("backward_passes_per_step", backward_passes_per_step),
        bool(average_aggregated_gradients),
        bool(skip_gradients_aggregation),
    )
