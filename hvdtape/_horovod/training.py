"""The tape and the optimizer of `horovod.tensorflow`."""

import dataclasses

import keras
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._comm.job.process_sets import ProcessSet, global_process_set
from hvdtape._comm.route import Route
from hvdtape._compat.ops import Average
from hvdtape._compat.types import Keyword, Nest
from hvdtape._compat.variables import is_variable
from hvdtape._horovod.compression import Compression
from hvdtape._horovod.conventions import horovod_style
from hvdtape._ops.arguments import Among, Layers, weights_of
from hvdtape._ops.codecs import CompressionLike
from hvdtape._ops.reduction.reducer import reduce_tensors
from hvdtape._training import tape
from hvdtape._training.hook import HookOptions
from hvdtape._training.optimizer import hook_options, hook_outermost


def _or_alone(process_set: Among) -> Among:
    """Returns the set, or a set of one for a rank outside it, which in Horovod keeps its
    gradients."""
    is_outside = isinstance(process_set, ProcessSet) and process_set.included() is False
    return current.ALONE if is_outside else process_set


class _Tape(tape.DistributedGradientTape):
    @tf.autograph.experimental.do_not_convert
    def __init__(self, gradtape: tf.GradientTape, **options: Keyword) -> None:
        super().__init__(gradtape, **options)
        self._options = dataclasses.replace(self._options, horovod_style=True)

    @horovod_style
    def gradient(
        self,
        target: Nest,
        sources: Nest,
        output_gradients: Nest = None,
        use_generic_names: bool = False,
        **options: Keyword,
    ) -> Nest:
        """Horovod also reduces the gradients of plain tensors."""
        flat = tf.nest.flatten(sources)
        found = super().gradient(target, flat, output_gradients, **options)
        plain = [
            index
            for index, source in enumerate(flat)
            if not (is_variable(source) or source in self._local or found[index] is None)
        ]
        totals = reduce_tensors(self._route(), [found[index] for index in plain], self._options)
        for index, total in zip(plain, totals, strict=True):
            found[index] = total
        return tf.nest.pack_sequence_as(sources, found)

    def _route(self) -> Route:
        return current.route(_or_alone(self.process_set))


@horovod_style
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: Among = global_process_set,
    scale_local_gradients: bool = True,
) -> tape.DistributedGradientTape:
    """Wraps a tape, so that its gradients are reduced, those of plain tensors too.

    It takes the arguments of `hvdtape.DistributedGradientTape`, and ignores `device_dense`,
    `device_sparse`, `gradient_predivide_factor`, `num_groups` and `groups`.

    Returns:
        The tape to use.

    Examples:
        >>> x = tf.constant(1.0)
        >>> with tf.GradientTape() as tape:
        ...     tape.watch(x)
        ...     loss = x * hvd.rank()
        >>> float(hvd.DistributedGradientTape(tape).gradient(loss, x))
        0.5
    """
    return _Tape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


@horovod_style
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: Among = global_process_set,
    local_layers: Layers = None,
    scale_local_gradients: bool = True,
) -> tape.DistributedGradientTape:
    """Wraps a tape, and leaves the gradients of `local_layers` on their own rank.

    It takes the arguments of `hvdtape.DistributedGradientTape`, and ignores `device_dense`,
    `device_sparse`, `gradient_predivide_factor`, `num_groups` and `groups`.

    Returns:
        The tape to use.

    Examples:
        >>> own = keras.layers.Dense(1)
        >>> own.build([None, 1])
        >>> with hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=own) as tape:
        ...     loss = own.bias * 2.0 * hvd.rank()
        >>> print(hvd.allgather(tape.gradient(loss, own.bias)).numpy())
        [0. 1.]
    """
    made = DistributedGradientTape(
        gradtape,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in weights_of(local_layers):
        made.register_local_source(variable)
    return made


def DistributedOptimizer(
    optimizer: keras.Optimizer,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: str = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: Among = global_process_set,
    scale_local_gradients: bool = True,
) -> keras.Optimizer:
    """Hooks a Keras optimizer, so that it reduces its gradients.

    It takes the arguments of `hvdtape.DistributedOptimizer`, and ignores `name`, `use_locking`,
    `device_dense`, `device_sparse`, `gradient_predivide_factor`, `num_groups` and `groups`.

    Returns:
        The optimizer to use.

    Examples:
        >>> w, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        >>> optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
        >>> _ = optimizer.apply_gradients([(tf.constant(hvd.rank() + 1.0), w)])
        >>> float(w)
        -3.0
    """
    options = options_of(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        backward_passes_per_step=backward_passes_per_step,
        op=op,
        average_aggregated_gradients=average_aggregated_gradients,
        process_set=_or_alone(process_set),
        scale_local_gradients=scale_local_gradients,
    )
    return hook_outermost(optimizer, options)


def options_of(**options: Keyword) -> HookOptions:
    hook = hook_options(**options)
    reduction = dataclasses.replace(hook.reduction, horovod_style=True)
    return dataclasses.replace(hook, reduction=reduction)
