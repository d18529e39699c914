"""The distributed gradient tape."""

import contextlib
import itertools

import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._comm.route import Route
from hvdtape._compat.numbers import switch
from hvdtape._compat.seeds import seeded_by_rank
from hvdtape._compat.types import Gradient, Keyword, Nest, Variable
from hvdtape._compat.variables import VariableSet, is_variable, unwrap
from hvdtape._ops.arguments import Among, Layers, weights_of
from hvdtape._ops.codecs import Compression, CompressionLike
from hvdtape._ops.reduction import crossings
from hvdtape._ops.reduction.given_weights import Weighing, weighing, without_zero
from hvdtape._ops.reduction.options import gradient_options
from hvdtape._ops.reduction.reducer import (
    local_factor,
    reduce_gradients,
    scale,
    without_idle_maxima,
)
from hvdtape._training.marks import Coverage, Mark, expect_reduced, mark, note_trained_locally
from hvdtape._training.unhooked import guard_optimizers


class DistributedGradientTape(tf.GradientTape):
    """A `tf.GradientTape` whose gradients of variables are reduced over all ranks and replicas.

    Gradients of plain tensors belong to this rank's data and stay local, as do Jacobians.

    Args:
        gradtape: A tape to wrap, as in Horovod. By default a new one is made.
        persistent: As for `tf.GradientTape`.
        watch_accessed_variables: As for `tf.GradientTape`.
        compression: The wire format; see `Compression`.
        op: `Sum`, `Average` or `Adasum`. By default, gradients are averaged across processes and
            summed across a strategy's replicas, which is how Keras scales the loss.
        sparse_as_dense: Whether to make `tf.IndexedSlices` dense before sending them.
        bucket_bytes: How many bytes of small gradients travel together.
        process_set: The ranks that train together, if not all do.
        scale_local_gradients: Whether a local source's gradient is divided by the number of
            ranks. That suits a variable which all of them use, such as a part of a table.

    Examples:
        >>> w = tf.Variable(1.0)
        >>> with hvd.DistributedGradientTape(compression="fp16") as tape:
        ...     loss = w * (hvd.rank() + 1)
        >>> float(tape.gradient(loss, w))
        1.5
    """

    @tf.autograph.experimental.do_not_convert
    def __init__(
        self,
        gradtape: tf.GradientTape | None = None,
        *,
        persistent: bool = False,
        watch_accessed_variables: bool = True,
        compression: CompressionLike = Compression.none,
        op: str | None = None,
        sparse_as_dense: bool = False,
        bucket_bytes: int | None = None,
        process_set: Among = None,
        scale_local_gradients: bool = False,
    ) -> None:
        self._options = gradient_options(op, compression, sparse_as_dense, bucket_bytes)
        if gradtape is None:
            gradtape = tf.GradientTape(persistent, watch_accessed_variables)
        elif isinstance(gradtape, DistributedGradientTape):
            raise ValueError("`gradtape` already reduces its gradients. Use it as it is.")
        elif not isinstance(gradtape, tf.GradientTape):
            raise TypeError(
                f"gradtape={gradtape!r} is no tf.GradientTape. Pass other arguments by keyword."
            )
        elif persistent or not watch_accessed_variables:
            raise ValueError(
                "`persistent` and `watch_accessed_variables` cannot change a tape that exists. "
                "Pass them to the tf.GradientTape that you wrap."
            )
        self._rank, self._entered = current.processes().rank, contextlib.ExitStack()
        self.process_set = process_set
        self.scale_local_gradients = switch("scale_local_gradients", scale_local_gradients)
        self._wrapped = gradtape
        self._local = VariableSet()

    def register_local_source(self, source: Variable) -> None:
        """Keeps this variable's gradient on this rank."""
        self._local.add(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Nest,
        sources: Nest,
        output_gradients: Nest = None,
        unconnected_gradients: tf.UnconnectedGradients | str = tf.UnconnectedGradients.NONE,
        *,
        weight: tf.types.experimental.TensorLike | None = None,
        use_generic_names: bool = False,
    ) -> Nest:
        """Computes the gradients and reduces them. Every rank calls it, with the same variables.

        Args:
            target: As for `tf.GradientTape.gradient`.
            sources: Variables or tensors, alone or in any nest of lists and dicts.
            output_gradients: As for `tf.GradientTape.gradient`.
            unconnected_gradients: As for `tf.GradientTape.gradient`.
            weight: This rank's number of samples or tokens, by which the average is weighted.
            use_generic_names: Horovod's; it changes nothing, since variables never match by name.

        Returns:
            The gradients, in the structure of `sources`.

        Examples:
            >>> w, (slope, samples) = tf.Variable(1.0), [(1, 3), (5, 1)][hvd.rank()]
            >>> with hvd.DistributedGradientTape() as tape:
            ...     loss = w * slope
            >>> float(tape.gradient(loss, w, weight=samples))
            2.0
        """
        flat, route = tf.nest.flatten(sources), self._route()
        local = [source in self._local for source in flat]
        shared = [i for i, source in enumerate(flat) if is_variable(source) and not local[i]]
        # This comes before the backward pass, in which `fit` weighs each loss according to the op.
        op, trains = self._options.op, any(map(is_variable, flat))
        weighed = weighing(route, op, weight) if trains else Weighing(None)
        backward = crossings.BackwardPass(op, weighed.given)
        with crossings.during(backward, weighed.weight) if trains else contextlib.nullcontext():
            gradients = self._wrapped.gradient(
                target, list(map(unwrap, flat)), output_gradients, unconnected_gradients
            )
        if backward.has_crossed:
            weighed = without_zero(route, weighed)
        scales = self.scale_local_gradients and any(local)
        factor = local_factor(route, op, weighed.given) if scales else None
        for source, is_local in zip(flat, local, strict=True):
            if is_variable(source):
                note_trained_locally(source, is_local)
        for index in itertools.compress(range(len(flat)), local):
            gradients[index] = scale(gradients[index], factor)
            mark(gradients[index], Mark.LOCAL)
        if shared:
            own, variables = ([items[i] for i in shared] for items in (gradients, flat))
            own = without_idle_maxima(route, own, variables)
            totals = reduce_gradients(route, own, variables, self._options, weighed)
            coverage = Coverage.of(route, op)
            for index, total in zip(shared, totals, strict=True):
                gradients[index] = total
                mark(total, Mark.REDUCED, coverage)
            if route.hops:
                expect_reduced(variables)
            if route.replicas:
                guard_optimizers(variables)
        return tf.nest.pack_sequence_as(sources, gradients)

    @tf.autograph.experimental.do_not_convert
    def get_local_and_global_gradients(
        self,
        target: Nest,
        sources: Nest,
        output_gradients: Nest = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Variable, Gradient]], list[tuple[Variable, Gradient]]]:
        """Returns pairs of a source and its gradient: those of local sources, and the others."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients), strict=True))
        local = [pair for pair in pairs if pair[0] in self._local]
        return local, [pair for pair in pairs if pair[0] not in self._local]

    def _route(self) -> Route:
        return current.route(self.process_set)

    def __enter__(self) -> "DistributedGradientTape":
        self._wrapped.__enter__()
        self._entered.enter_context(seeded_by_rank(self._rank))
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.close()
        self._wrapped.__exit__(*exception)

    @tf.autograph.experimental.do_not_convert
    def watch(self, tensor: Nest) -> None:
        self._wrapped.watch(tf.nest.map_structure(unwrap, tensor))

    def stop_recording(self) -> contextlib.AbstractContextManager[None]:
        return self._wrapped.stop_recording()

    def reset(self) -> None:
        self._wrapped.reset()

    def watched_variables(self) -> tuple[tf.Variable, ...]:
        return self._wrapped.watched_variables()

    @tf.autograph.experimental.do_not_convert
    def jacobian(self, target: Nest, sources: Nest, *args: object, **kwargs: object) -> Nest:
        sources = tf.nest.map_structure(unwrap, sources)
        return self._wrapped.jacobian(target, sources, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def batch_jacobian(self, *args: object, **kwargs: object) -> Nest:
        return self._wrapped.batch_jacobian(*args, **kwargs)


@tf.autograph.experimental.do_not_convert
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape | None = None,
    *,
    local_layers: Layers = None,
    scale_local_gradients: bool = True,
    **options: Keyword,
) -> DistributedGradientTape:
    """Makes a tape that leaves some layers' gradients on their own rank.

    Args:
        gradtape: As for `DistributedGradientTape`.
        local_layers: Built layers, whose weights differ from rank to rank.
        scale_local_gradients: Whether their gradients are divided by the number of ranks.
        **options: The other options of `DistributedGradientTape`.

    Returns:
        A `DistributedGradientTape`.

    Examples:
        >>> own = keras.layers.Dense(1)
        >>> own.build([None, 1])
        >>> with hvd.PartialDistributedGradientTape(local_layers=own) as tape:
        ...     loss = own.bias * (hvd.rank() + 1.0)
        >>> hvd.allgather_object(tape.gradient(loss, own.bias).numpy().item())
        [0.5, 1.0]
    """
    tape = DistributedGradientTape(gradtape, scale_local_gradients=scale_local_gradients, **options)
    for variable in weights_of(local_layers):
        tape.register_local_source(variable)
    return tape
