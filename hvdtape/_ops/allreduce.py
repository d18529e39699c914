"""`allreduce`, and `join`, which lets it go on without some ranks."""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from hvdtape._comm.calls import JOIN, Call
from hvdtape._comm.communicator import Tensors
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._comm.wire import reducible
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import Adasum, Average, Product, Sum, parse_op
from hvdtape._compat.types import Gradient, Keyword
from hvdtape._ops import integers
from hvdtape._ops.arguments import Among, TensorLike, times
from hvdtape._ops.codecs import Compression, CompressionLike, parse_compression
from hvdtape._ops.cotangents import across, linear, on_present, reducing
from hvdtape._ops.reduction.adjoint import with_adjoint
from hvdtape._ops.reduction.joined import neutral, take_part
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors, scale
from hvdtape._ops.tensors import allgather_over

Reducible: TypeAlias = TensorLike | tf.IndexedSlices
_HALF_CODECS = {tf.float16: Compression.fp16, tf.bfloat16: Compression.bf16}


@tf.autograph.experimental.do_not_convert
def allreduce(tensor: Reducible, op: str = Average, **options: Keyword) -> Gradient:
    """Reduces a tensor over all ranks. By default, it takes the average.

    Args:
        tensor: A tensor or `tf.IndexedSlices`, of the same shape and dtype on every rank.
        op: As for `grouped_allreduce`.
        **options: Those of `grouped_allreduce`.

    Returns:
        The same value on every rank, in the dtype of `tensor`.

    Examples:
        >>> float(hvd.allreduce(hvd.rank() + 1.0))
        1.5
        >>> float(hvd.allreduce(hvd.rank() + 1.0, hvd.Sum))
        3.0
    """
    return grouped_allreduce([tensor], op, **options)[0]


@tf.autograph.experimental.do_not_convert
def grouped_allreduce(
    tensors: Sequence[Reducible],
    op: str = Average,
    *,
    compression: CompressionLike = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Among = None,
) -> list[Gradient]:
    """Reduces several tensors in one call, packing the small ones.

    Args:
        tensors: Tensors or `tf.IndexedSlices`, of the same shapes and dtypes on every rank.
        op: `Average` (the default), `Sum`, `Min`, `Max`, `Product` or `Adasum`. An average of
            integers rounds down.
        compression: The wire format of floats that are summed or averaged.
        prescale_factor: Multiplies each tensor before the reduction.
        postscale_factor: Multiplies each result.
        name: Lets the ranks notice that they have swapped two calls.
        process_set: The ranks that take part, if not all do.

    Returns:
        The results, which are the same on every rank.

    Examples:
        >>> [int(total) for total in hvd.grouped_allreduce([1, hvd.rank()], op=hvd.Sum)]
        [2, 1]
    """
    op = parse_op(op)
    values = [t if isinstance(t, tf.IndexedSlices) else tf.convert_to_tensor(t) for t in tensors]
    for value in values:
        reducible(value.dtype)
        if isinstance(value, tf.IndexedSlices) and op not in (Sum, Average):
            raise ValueError(f"op={op.value!r} needs dense tensors. Use tf.convert_to_tensor.")
        if op is Adasum and value.dtype.is_integer:
            raise TypeError(f"Adasum cannot reduce {value.dtype.name}. Cast it to a float.")
    codec = parse_compression(compression)
    dtypes = {value.dtype for value in values}
    if codec is Compression.none and len(dtypes) == 1:
        # Tensors that were cast to 16 bits travel as such, with a codec that avoids overflow.
        codec = _HALF_CODECS.get(dtypes.pop(), codec)
    route, options = current.route(process_set), ReduceOptions(op, codec, given_name=name)
    dense = (value for value in values if isinstance(value, tf.Tensor))
    route.workers.count_reduced_by_hand(sum(v.shape.num_elements() or 0 for v in dense))
    weight = route.weight(op) if op in (Sum, Average, Adasum) else None
    scaled = [times(value, prescale_factor) for value in values]
    values = integers.widen(scaled, route.size) if op is Average else scaled

    def weighed(cotangents: list[Gradient]) -> list[Gradient]:
        return [scale(total, weight and weight.factor) for total in reducing(route, op)(cotangents)]

    def adjoint(given: list[Gradient]) -> list[Gradient]:
        if op is not Product:
            raise LookupError(f"allreduce with op={op.value!r} has no gradient.")
        add = functools.partial(linear, route, reducing(route, Sum), reducing(route, Sum))
        pairs = zip(across(route, add, given, values), values, strict=True)
        return [c if c is None else c * _product_of_others(route, v) for c, v in pairs]

    if op in (Sum, Average):
        with tf_compat.stop_recording():
            totals = reduce_tensors(route, values, options, weight)
        again = on_present(lambda own: reduce_tensors(route, own, ReduceOptions(op), weight))
        totals = linear(route, again, weighed, values, totals)
    else:
        if op is not Adasum and (active := route.weight(Sum)):
            values = [tf.where(active.factor > 0, v, neutral(v.dtype, op)) for v in values]
        totals = with_adjoint(
            lambda: reduce_tensors(route, values, options, weight), values, adjoint
        )
    totals = integers.narrow(totals, scaled, route) if op is Average else totals
    return [times(total, postscale_factor) for total in totals]


def _product_of_others(route: Route, own: tf.Tensor) -> tf.Tensor:
    """Returns the product of the other members' values. Zeros are counted separately, because they
    cannot be divided out of the whole product."""
    # Only this form can be differentiated again.
    if route.hops and tf_compat.a_tape_watches([own]):
        (rows,), _ = allgather_over(route, [own[None]])
        place = sum(
            hop.engine.rank * math.prod(h.size for h in route.hops[:i])
            for i, hop in enumerate(route.hops)
        )
        others = tf.tensor_scatter_nd_update(rows, [[place]], tf.ones_like(own)[None])
        return tf.reduce_prod(others, axis=0)
    is_zero = tf.cast(own == 0, own.dtype)
    (product,) = reduce_tensors(route, [own + is_zero], ReduceOptions(Product))
    (zeros,) = reduce_tensors(route, [is_zero], ReduceOptions(Sum))
    return tf.where(zeros > is_zero, tf.zeros_like(own), product / (own + is_zero))


@tf.autograph.experimental.do_not_convert
def join(*, process_set: Among = None) -> tf.Tensor:
    """Waits until every rank has called it. Meanwhile the others reduce among themselves.

    This rank's weights fall behind, so broadcast them afterwards. `lockstep` needs no broadcast.

    Args:
        process_set: The ranks that take part, if not all do.

    Returns:
        The rank that joined last, as an int32 scalar.

    Examples:
        >>> if hvd.rank() == 1:
        ...     assert hvd.allreduce(6.0) == 6
        >>> int(hvd.join())
        1
    """
    return join_as(JOIN, process_set)


def join_as(call: Call, process_set: Among) -> tf.Tensor:
    processes = current.processes_only("join", process_set)
    if not isinstance(processes, ProcessCommunicator):
        return tf.constant(current.job().topology.rank)

    def wait(_: Tensors) -> Tensors:
        return [tf.constant(processes.join(call, functools.partial(take_part, processes)))]

    return processes.with_known_shapes(wait, [], [tf.TensorSpec([], tf.int32)])[0]
