"""The reducer. The tape, the hook and `grouped_allreduce` all end up here."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.calls import Call, MismatchError, TensorOrder
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._comm.weights import Weight, weigh
from hvdtape._comm.wire import Wire
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import Adasum, Average, Max, ReduceOp, Sum
from hvdtape._compat.placement import outside_xla, will_be_split
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import as_rows, creation_number, is_overwritten, label, unwrap
from hvdtape._ops.codecs import Compression
from hvdtape._ops.codecs.codec import Codec, Gradients, GroupReduce
from hvdtape._ops.reduction import trial
from hvdtape._ops.reduction.adasum import reduce_by_adasum
from hvdtape._ops.reduction.adjoint import with_adjoint
from hvdtape._ops.reduction.dense import fitting, reduce_dense
from hvdtape._ops.reduction.given_weights import Weighing, reciprocal
from hvdtape._ops.reduction.operands import (
    DENSE,
    SPARSE,
    Operand,
    conform,
    fill_missing,
    flatten,
    kinds_of,
    unflatten,
)
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.sparse import densify, merge_repeats, reduce_sparse

_CHEAPER_THAN_A_CUT_BYTES = 1 << 20


def reduce_gradients(
    route: Route,
    gradients: Sequence[Gradient],
    variables: Sequence[Variable],
    options: ReduceOptions,
    weighing: Weighing,
) -> list[Gradient]:
    """Returns the gradients reduced over all replicas and ranks."""
    is_trial = trial.current is not None
    if is_trial:
        options = dataclasses.replace(options, codec=Compression.none)
    pairs = list(zip(gradients, variables, strict=True))
    # A table's gradient has come to its owner in the backward pass, and is not sent again.
    arrived = {
        place: _at_owner(route, options, *pair)
        for place, pair in enumerate(pairs)
        if as_rows(pair[1]) is not None and not is_trial
    }
    values = [
        None if place in arrived else _normalize(route, options, *pair)
        for place, pair in enumerate(pairs)
    ]
    if not route.hops:  # With several members, the reduction merges repeated rows itself.
        values = [merge_repeats(v) if isinstance(v, tf.IndexedSlices) else v for v in values]
    if not values or not (route.hops or weighing.weight_sum is not None):
        return values
    if route.hops and not is_trial:
        route.hops[-1].watch(variables, options.horovod_style)
    operands, labels = tuple(map(Operand.of_variable, variables)), tuple(map(label, variables))
    creation = tuple(map(creation_number, variables))

    def reduce(local: list[Gradient], options: ReduceOptions = options) -> list[Gradient]:
        reduction = ReductionPlan("gradients", operands, options, labels, creation)
        local = list(map(conform, local, operands, labels))
        if weighing.weight_sum is None:
            totals, factor = _reduce(route, reduction, local, weighing.weight, variables), None
        else:
            totals, factor = _weighted_average(route, reduction, local, weighing, variables)
        return [scale(arrived[i], factor) if i in arrived else t for i, t in enumerate(totals)]

    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        if options.op is Adasum:
            raise LookupError("Adasum has no gradient.")
        # These are not a step's gradients, so they must not enter a codec's state.
        return reduce(cotangents, dataclasses.replace(options, codec=Compression.none))

    if tf_compat.a_tape_is_recording():
        return with_adjoint(lambda: reduce(values), values, adjoint)
    return reduce(values)


def sends_dense(route: Route, options: ReduceOptions, variable: Variable) -> bool:
    """Whether a sparse gradient is made dense before it is sent. Under XLA that keeps the step one
    program, which pays if the table is small, or is shared whole in each step anyway."""
    table = unwrap(variable)
    is_small = (table.shape.num_elements() or 0) * table.dtype.size <= _CHEAPER_THAN_A_CUT_BYTES
    pays = (is_small or options.shards_state) and will_be_split() and bool(route.hops)
    return options.sparse_as_dense or pays


def reduce_tensors(
    route: Route, values: Sequence[Gradient], options: ReduceOptions, weight: Weight | None = None
) -> list[Gradient]:
    """Reduces values that belong to no variable. The result has no gradient."""
    if not route.hops or not values:
        return list(values)
    reduction = ReductionPlan("allreduce", tuple(map(Operand.of_value, values)), options)
    return _reduce(route, reduction, list(values), weight)


def local_factor(route: Route, op: ReduceOp | None, given: Weight | None) -> tf.Tensor | None:
    """Returns the factor that scales a local variable's gradient as an average over ranks would."""
    if route.workers.is_alone:
        return None
    if given:
        (total,) = reduce_tensors(route, [given.factor], ReduceOptions(Sum))
        return tf.math.divide_no_nan(given.factor, total)
    weight = route.weight(op)
    return (weight.factor if weight else tf.constant(1.0)) / route.workers.size


def without_idle_maxima(
    route: Route, gradients: Sequence[Gradient], variables: Sequence[Variable]
) -> list[Gradient]:
    """Zeroes an idle rank's gradients that are reduced by a maximum, to which no weight applies."""
    active = route.weight(Sum) if any(map(is_overwritten, variables)) else None
    pairs = zip(gradients, variables, strict=True)
    return [scale(g, active.factor) if active and is_overwritten(v) else g for g, v in pairs]


def scale(gradient: Gradient, factor: tf.Tensor | None) -> Gradient:
    if gradient is None or factor is None:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = weigh(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return weigh(tf.convert_to_tensor(gradient), factor)


def _at_owner(
    route: Route, options: ReduceOptions, gradient: Gradient, variable: Variable
) -> Gradient:
    """Completes the gradient of a `ShardedEmbedding`, which arrives as the ranks' mean."""
    if (table := getattr(variable, "table", None)) is None:  # No optimizer would know the table.
        raise ValueError(
            f"{label(variable)!r} is the TensorFlow variable inside a ShardedEmbedding. Pass the "
            "one that the layer's trainable_weights has."
        )
    if options.op is Adasum or route.replicas or route.workers is not table.processes:
        raise ValueError(
            f"The table of {table.name!r} is trained by a sum or an average over the ranks that "
            "share it. Give the layer the process_set of the tape or the optimizer, and use no "
            "Adasum and no tf.distribute strategy."
        )
    table.is_reduced = True
    gradient = merge_repeats(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
    return scale(gradient, tf.constant(float(route.size)) if options.op is Sum else None)


def _normalize(
    route: Route, options: ReduceOptions, gradient: Gradient, variable: Variable
) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return densify(gradient) if sends_dense(route, options, variable) else gradient
    if gradient is None or isinstance(gradient, tf.Tensor):
        return gradient
    return tf.convert_to_tensor(gradient)


@dataclasses.dataclass(frozen=True)
class ReductionPlan:
    """Everything about a reduction that is decided at trace time. Equal plans send equal
    messages."""

    name: str
    operands: tuple[Operand, ...]
    options: ReduceOptions
    labels: tuple[str, ...] = ()
    creation: tuple[int, ...] = ()
    kinds: str = ""
    is_weighted: bool = False
    may_be_joined: bool = False

    def call(self) -> Call:
        tensors = tuple(map(str, self.operands))
        order = TensorOrder.of_variables(self.labels, self.creation)
        options = self.options
        join_plan = json.dumps(
            [self.operands, options.op, repr(options.codec), options.bucket_bytes]
        )
        call = Call(
            self.name,
            options.settings(),
            tensors,
            self.kinds,
            self.labels,
            join_plan=join_plan if options.codec.can_be_joined else None,
            is_static=SPARSE not in self.kinds,
        )
        return dataclasses.replace(call, order=order).named(options.given_name)

    def with_codec(self, codec: Codec) -> "ReductionPlan":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, codec=codec))

    def specs(self) -> list[tf.TensorSpec]:
        pairs = zip(self.operands, self.kinds, strict=True)
        specs = [spec for operand, kind in pairs for spec in operand.specs(kind)]
        return specs + [tf.TensorSpec([], tf.float32)] * self.is_weighted

    def send(
        self,
        wire: Wire,
        flat: Tensors,
        is_needed: Callable[[], tf.Tensor] | None = None,
        group_reduce: GroupReduce | None = None,
    ) -> Tensors:
        weight = Weight(flat[-1], is_needed) if self.is_weighted else None
        options, take = self.options, iter(flat).__next__
        assert options.op
        op, divisor = (Sum, wire.size) if options.op is Average else (options.op, 1)
        parts = [[take() for _ in range({DENSE: 1, SPARSE: 2}.get(k, 0))] for k in self.kinds]
        dense = [index for index, kind in enumerate(self.kinds) if kind == DENSE]
        if op is Adasum:
            adaptive = [index for index in dense if not self.operands[index].overwritten]
            dense = [index for index in dense if self.operands[index].overwritten]
            totals = reduce_by_adasum(wire, [parts[i][0] for i in adaptive], options.codec, weight)
            for index, total in zip(adaptive, totals, strict=True):
                parts[index] = [total]
        if group_reduce:
            found = group_reduce(wire, self._gradients(parts, weight, divisor))
            dense = [index for index in dense if index not in found]
            for index, total in found.items():
                parts[index] = [total]
        totals = reduce_dense(
            wire,
            [parts[index][0] for index in dense],
            [Max if self.operands[index].overwritten else op for index in dense],
            [Compression.none if self.operands[index].exact else options.codec for index in dense],
            divisor=divisor,
            bucket_bytes=options.bucket_bytes,
            weight=weight,
        )
        for index, total in zip(dense, totals, strict=True):
            parts[index] = [total]
        reduce = functools.partial(reduce_sparse, codec=options.codec, divisor=divisor)
        for index, kind in enumerate(self.kinds):
            if kind == SPARSE:
                most_rows = (self.operands[index].shape or [None])[0]
                parts[index] = list(reduce(wire, *parts[index], weight=weight, most_rows=most_rows))
        if options.op is Average and options.codec.can_be_joined and self.may_be_joined:
            self._leave_out_joined(wire, parts)
        return [tensor for part in parts for tensor in part]

    def _leave_out_joined(self, wire: Wire, parts: list[Tensors]) -> None:
        factor = functools.cache(wire.join_factor)
        for part, operand, kind in zip(parts, self.operands, self.kinds, strict=True):
            if part and part[0].dtype.is_floating and not operand.overwritten:
                codec, _ = fitting(
                    Compression.none if operand.exact else self.options.codec, part[0].dtype
                )
                is_done = kind == DENSE and wire.applies_join_factor(codec)
                if not is_done and (found := factor()) is not None:
                    with outside_xla() if kind == SPARSE else contextlib.nullcontext():
                        part[0] *= tf.cast(found, part[0].dtype)

    def compressible(self) -> list[int]:
        """Returns the indices of the dense floats that are summed, and so may be compressed."""
        return [
            index
            for index, (operand, kind) in enumerate(zip(self.operands, self.kinds, strict=True))
            if kind == DENSE
            and "float" in operand.dtype
            and not (operand.overwritten or operand.exact)
        ]

    def _gradients(self, parts: list[Tensors], weight: Weight | None, divisor: int) -> Gradients:
        dense = {index: parts[index][0] for index in self.compressible()}
        others = [part[0] for index, part in enumerate(parts) if part and index not in dense]
        floats = [tensor for tensor in others if tensor.dtype.is_floating]
        weight_sum = parts[-1][0][0] if self.operands[-1].exact else None
        return Gradients(dense, floats, weight, divisor, weight_sum)


def _weighted_average(
    route: Route,
    reduction: ReductionPlan,
    values: list[Gradient],
    weighing: Weighing,
    variables: Sequence[Variable],
) -> tuple[list[Gradient], tf.Tensor]:
    """Returns the averages, and the factor by which they were divided by the weights' mean."""
    options, weight = reduction.options, weighing.weight
    settings = (*options.extra_settings, ("weight", "given"))
    with_sum = ReductionPlan(
        reduction.name,
        (*reduction.operands, Operand((2,), "float32", exact=True)),
        dataclasses.replace(options, op=Average, extra_settings=settings),
        (*reduction.labels, "weight"),
        (*reduction.creation, 0),
    )

    def scaled(found: list[Gradient], factor: tf.Tensor | None) -> list[Gradient]:
        pairs = zip(found, with_sum.operands, strict=False)
        return [value if operand.overwritten else scale(value, factor) for value, operand in pairs]

    values = [*values, weighing.weight_sum]
    if route.hops:
        *totals, weight_sum = _reduce(route, with_sum, values, weight, variables)
    else:
        *totals, weight_sum = scaled(values, weight and weight.factor)
    factor = reciprocal(weight_sum, route.workers)
    return scaled(totals, factor), factor


def _reduce(
    route: Route,
    reduction: ReductionPlan,
    values: list[Gradient],
    weight: Weight | None,
    variables: Sequence[Variable] = (),
) -> list[Gradient]:
    for communicator in route.hops:
        # Only the last hop crosses hosts, so only it is compressed, and counted as a reduction.
        is_last = communicator is route.hops[-1]
        options = dataclasses.replace(
            reduction.options,
            op=reduction.options.op or communicator.default_op,
            codec=reduction.options.codec if is_last else Compression.none,
        )
        may_be_joined = isinstance(communicator, ProcessCommunicator)
        hop = dataclasses.replace(reduction, options=options, may_be_joined=may_be_joined)
        reduce = functools.partial(_reduce_by_kind, communicator, hop, is_last, weight, variables)
        totals, weight = communicator.as_member(reduce, values), None
        if trial.current:
            trial.current.see_reduction(values, totals)
        values = totals
    return values


def _reduce_by_kind(
    communicator: Communicator,
    reduction: ReductionPlan,
    is_last: bool,
    weight: Weight | None,
    variables: Sequence[Variable],
    values: list[Gradient],
) -> list[Gradient]:
    """Gives sparse values a call of their own, if the dense ones can then stay in their XLA
    program."""
    kinds, reduce = kinds_of(values), functools.partial(_reduce_over, communicator, reduction)
    is_mixed = DENSE in kinds and SPARSE in kinds
    if not (is_mixed and reduction.options.codec.encoding and communicator.compiles_calls()):
        return reduce(is_last, weight, variables, values)

    def only(wanted: str) -> list[Gradient]:
        return [v if kind == wanted else None for v, kind in zip(values, kinds, strict=True)]

    dense = reduce(is_last, weight, variables, only(DENSE))
    sparse = reduce(False, weight, variables, only(SPARSE))
    return [s if d is None else d for d, s in zip(dense, sparse, strict=True)]


def _reduce_over(
    communicator: Communicator,
    reduction: ReductionPlan,
    is_last: bool,
    weight: Weight | None,
    variables: Sequence[Variable],
    values: list[Gradient],
) -> list[Gradient]:
    kinds, options = kinds_of(values), reduction.options
    allows_state = (
        bool(variables)
        and options.op is not Adasum
        and isinstance(communicator, ProcessCommunicator)
    )

    def run(flat: Tensors, operands: tuple[Operand, ...]) -> Tensors:
        exact = dataclasses.replace(
            reduction, operands=operands, kinds=kinds, is_weighted=bool(weight)
        )
        is_needed = weight.is_needed if weight and not tf.executing_eagerly() else None

        def reduce(codec: Codec, group_reduce: GroupReduce | None) -> Tensors:
            chosen = exact if codec is options.codec else exact.with_codec(codec)
            call = communicator.traces.get(chosen, chosen.call)
            if (
                not group_reduce
            ):  # A cached graph, or a rank that has joined, would lack a stateful codec's state.
                communicator.codecs[repr(codec)] = codec
            body = functools.partial(chosen.send, is_needed=is_needed, group_reduce=group_reduce)
            signature = None if group_reduce else chosen
            return communicator.run(call, body, flat, is_reduction=is_last, signature=signature)

        trained = None
        if allows_state and options.codec.keeps_state:
            places = communicator.traces.get((exact, "compressible"), exact.compressible)
            trained = {place: variables[place] for place in places}
        return options.codec.with_state(trained, reduce)

    def run_as_shaped(flat: Tensors) -> Tensors:
        operands = tuple(
            operand if operand.is_known(kind) else Operand.of_value(value, operand.overwritten)
            for operand, kind, value in zip(
                reduction.operands, kinds, unflatten(flat, values), strict=True
            )
        )
        return run(flat, operands)

    flat = flatten(values) + ([weight.factor] if weight else [])
    try:
        if all(map(Operand.is_known, reduction.operands, kinds)):
            return unflatten(run(flat, reduction.operands), values)
        specs = [
            spec
            for operand, kind, value in zip(reduction.operands, kinds, values, strict=True)
            for spec in (operand if value is None else Operand.of_value(value)).specs(kind)
        ]
        return unflatten(communicator.with_known_shapes(run_as_shaped, flat, specs), values)
    except MismatchError as error:
        if not error.kinds or not reduction.labels:
            raise
        filled = fill_missing(values, reduction.operands, error.kinds)
    return _reduce_over(communicator, reduction, is_last, weight, variables, filled)
