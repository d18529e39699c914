"""The public way to hook an optimizer."""

import contextlib
import functools
from collections.abc import Iterator

import keras

from hvdtape._comm.job import current
from hvdtape._compat import keras2, keras_compat
from hvdtape._compat.numbers import switch, whole_number
from hvdtape._compat.types import Keyword
from hvdtape._compat.variables import as_rows, creation_number
from hvdtape._ops.arguments import Among, Layers, weights_of
from hvdtape._ops.codecs import Compression, CompressionLike
from hvdtape._ops.reduction.options import gradient_options
from hvdtape._training import saving
from hvdtape._training.embedding import files
from hvdtape._training.hook import Hook, HookOptions, hook_of
from hvdtape._training.optimizers import optimizers_of, scales_loss
from hvdtape._training.sharded.whole_state import gathered
from hvdtape._training.state.inventory import take_inventory
from hvdtape._training.state.sync import settle_windows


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
    process_set: Among = None,
    scale_local_gradients: bool = False,
    shard_optimizer_state: bool = False,
) -> keras.Optimizer:
    """Hooks a Keras optimizer, so that it reduces its gradients before it clips or applies them.

    Its `apply` and `apply_gradients` then take `skip_gradients_aggregation` and `weight`. It
    gains `aggregate_gradients(grads_and_vars)`, which only reduces, and
    `register_local_var(variable)`, which keeps a variable's gradient on this rank.

    Args:
        optimizer: The outermost optimizer: a `LossScaleOptimizer`, if you use one. It may be of
            Keras 2.
        compression: As for `DistributedGradientTape`.
        op: As for the tape.
        sparse_as_dense: As for the tape.
        backward_passes_per_step: How many calls are summed into one update.
        average_aggregated_gradients: Whether to divide that sum by the number of calls.
        skip_gradients_aggregation: Whether the gradients come reduced, unless a call says
            otherwise. Then nothing in the optimizer reduces them, under `tf.distribute` too.
        bucket_bytes: As for the tape.
        process_set: As for the tape.
        scale_local_gradients: As for the tape.
        shard_optimizer_state: Whether each rank keeps and updates only its part of the optimizer's
            state. To save it, see `gathered_state`.

    Returns:
        The optimizer to use. Under a `mixed_float16` policy it is a `LossScaleOptimizer`
        around yours, which `compile()` would otherwise add outside the hook.

    Examples:
        >>> w = keras.Variable(0.0)
        >>> optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        >>> _ = optimizer.apply([tf.constant(hvd.rank() + 1.0)], [w])
        >>> float(w)
        -1.5
    """
    options = hook_options(
        compression=compression,
        op=op,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        skip_gradients_aggregation=skip_gradients_aggregation,
        bucket_bytes=bucket_bytes,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        shard_optimizer_state=shard_optimizer_state,
    )
    return hook_outermost(optimizer, options)


def PartialDistributedOptimizer(
    optimizer: keras.Optimizer,
    *,
    local_layers: Layers = None,
    scale_local_gradients: bool = True,
    **options: Keyword,
) -> keras.Optimizer:
    """Hooks an optimizer that leaves some layers' gradients on their own rank.

    Args:
        optimizer: As for `DistributedOptimizer`.
        local_layers: Built layers, whose weights differ from rank to rank.
        scale_local_gradients: Whether their gradients are divided by the number of ranks.
        **options: The other options of `DistributedOptimizer`.

    Returns:
        The optimizer to use.

    Examples:
        >>> own = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> own.build([None, 1])
        >>> optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(1.0), local_layers=own)
        >>> _ = optimizer.apply([tf.constant([[hvd.rank() + 1.0]])], own.weights)
        >>> hvd.allgather_object(own.kernel.numpy().item())
        [-0.5, -1.0]
    """
    variables = weights_of(local_layers)
    hooked = DistributedOptimizer(optimizer, scale_local_gradients=scale_local_gradients, **options)
    for variable in variables:
        hooked.register_local_var(variable)
    return hooked


@contextlib.contextmanager
def gathered_state(
    optimizer: keras.Optimizer | keras.Model, *, root_rank: int | None = None
) -> Iterator[None]:
    """A context that all ranks enter, and in which any one can read, save or export the state.

    Sharded tables and optimizer state are gathered a block at a time, into a temporary file. In the
    middle of an accumulation window, each rank gets the mean of all ranks' sums.

    Args:
        optimizer: A model, or the optimizer that trains it.
        root_rank: The only rank that will read the state, which saves the others the file.

    Returns:
        The context manager.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> x = hvd.shard(np.arange(4.0)[:, None])
        >>> history = hvd.distribute(model, shard_optimizer_state=True).fit(x, x, verbose=0)
        >>> with hvd.gathered_state(model.optimizer):
        ...     if hvd.rank() == 0:
        ...         model.save("model.keras")
    """
    keras2.refuse(optimizer, "hvd.gathered_state")
    if isinstance(optimizer, keras.Model):
        models, optimizers = [optimizer], optimizers_of(optimizer)
    elif isinstance(optimizer, keras.Optimizer):
        models, optimizers = saving.models_of(optimizer), [optimizer]
    else:
        raise TypeError(f"{optimizer!r} is no model or optimizer of Keras 3. Pass one of those.")
    for found in (hook for hook in map(hook_of, optimizers) if hook and hook.window):
        strategy = keras_compat.optimizer_strategy(found.optimizer)
        workers = current.workers(strategy, found.options.process_set)
        settle_windows(workers, take_inventory([], [found.optimizer]), root=0)
    trained = (v for found in optimizers for v in keras_compat.optimized_variables(found))
    weights = [*trained, *(weight for model in models for weight in model.weights)]
    tables = sorted((v for v in weights if as_rows(v) is not None), key=creation_number)
    for model in files.models_with(tables) if tables else ():
        files.prepare_saves(model)
        model.predict_function = None  # Its lookups would wait for the other ranks.
    wholes, receivers = take_inventory(tables, optimizers).wholes, None
    if wholes and root_rank is not None:
        receivers = [current.place_of_root(root_rank, wholes[0].processes, None)]
    with gathered(wholes, receivers):
        yield


def hook_outermost(optimizer: keras.Optimizer, options: HookOptions) -> keras.Optimizer:
    if keras2.owns(optimizer):
        from hvdtape._training.keras2 import hook as for_keras_2

        return for_keras_2.hook(optimizer, options)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"optimizer={optimizer!r} is no Keras 3 optimizer. Pass an instance, such as "
            "keras.optimizers.Adam()."
        )
    current.processes(keras_compat.optimizer_strategy(optimizer))
    mixed = keras.mixed_precision.global_policy().name == "mixed_float16"
    add_scaling = mixed and not scales_loss(optimizer) and not hook_of(optimizer)
    if add_scaling:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    hook(optimizer, options, add_scaling)
    return optimizer


def hook(optimizer: keras.Optimizer, options: HookOptions, added_scaling: bool = False) -> None:
    if options.shard_optimizer_state:
        _require_steady_ranks(optimizer)
    Hook(optimizer, options, functools.partial(current.route, options.process_set), added_scaling)


def _require_steady_ranks(optimizer: keras.Optimizer) -> None:
    if keras_compat.optimizer_strategy(optimizer).num_replicas_in_sync > 1:
        raise ValueError(
            "shard_optimizer_state cannot work under a tf.distribute strategy, whose replicas all "
            "hold the same variables. Start one process per device with horovodrun."
        )
    if current.in_elastic_job():
        raise ValueError(
            "shard_optimizer_state cannot work in an elastic job, because a lost worker's part of "
            "the state would be lost with it. Leave it out, or restart from BackupAndRestore, "
            "whose backups fit any number of ranks."
        )


def hook_options(
    *,
    compression: CompressionLike = None,
    op: str | None = None,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    skip_gradients_aggregation: bool = False,
    bucket_bytes: int | None = None,
    process_set: Among = None,
    scale_local_gradients: bool = False,
    shard_optimizer_state: bool = False,
) -> HookOptions:
    return HookOptions(
        gradient_options(op, compression, sparse_as_dense, bucket_bytes),
        whole_number("backward_passes_per_step", backward_passes_per_step),
        switch("average_aggregated_gradients", average_aggregated_gradients),
        switch("skip_gradients_aggregation", skip_gradients_aggregation),
        None if current.is_global(process_set) else process_set,
        switch("scale_local_gradients", scale_local_gradients),
        switch("shard_optimizer_state", shard_optimizer_state),
    )
