"""Differentiable collectives on tensors."""

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from hvdtape._codecs import Compression, CompressionLike, parse_compression
from hvdtape._collectives import tensors as moves
from hvdtape._job import current
from hvdtape._ops import Average, ReduceOp, Sum, parse_op
from hvdtape._reduction.adjoint import with_adjoint
from hvdtape._reduction.options import Options, check_horovod_keywords
from hvdtape._reduction.reducer import reduce_tensors, scale
from hvdtape._runtime.calls import Call
from hvdtape._runtime.communicator import Communicator, Route
from hvdtape._runtime.weights import weigh
from hvdtape._runtime.wire import reducible
from hvdtape._types import Gradient, Keyword

TensorLike: TypeAlias = tf.types.experimental.TensorLike
Reducible: TypeAlias = TensorLike | tf.IndexedSlices
_HALF_CODECS = {tf.float16: Compression.fp16, tf.bfloat16: Compression.bf16}


@tf.autograph.experimental.do_not_convert
def allreduce(tensor: Reducible, average: bool | None = None, **options: Keyword) -> Gradient:
    """Reduces a tensor or `tf.IndexedSlices` over all ranks. Takes `grouped_allreduce`'s options.

    Returns:
        The same value on every rank, in the dtype of `tensor`.
    """
    return grouped_allreduce([tensor], average, **options)[0]


@tf.autograph.experimental.do_not_convert
def grouped_allreduce(
    tensors: Sequence[Reducible],
    average: bool | None = None,
    *,
    op: str | None = None,
    compression: CompressionLike = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    **horovod_keywords: object,
) -> list[Gradient]:
    """Reduces several tensors in one call, packing the small ones.

    Args:
        tensors: Tensors or `tf.IndexedSlices`, of the same shapes and dtypes on every rank.
        average: The older way to choose between `Average` (True) and `Sum` (False).
        op: `Average` (the default), `Sum`, `Min` or `Max`. An average of integers rounds down.
        compression: The wire format of floats that are summed or averaged.
        prescale_factor: Multiplies each tensor before the reduction.
        postscale_factor: Multiplies each result.
        name: Lets the ranks notice that they have swapped two calls.
    """
    check_horovod_keywords("allreduce", horovod_keywords)
    if op is not None and average is not None:
        raise ValueError("`op` and `average` say the same thing. Pass only `op`.")
    op = parse_op(op) if op is not None else Sum if average is False else Average
    values = [t if isinstance(t, tf.IndexedSlices) else tf.convert_to_tensor(t) for t in tensors]
    for value in values:
        reducible(value.dtype)
        if isinstance(value, tf.IndexedSlices) and op not in (Sum, Average):
            raise ValueError(f"op={op.value!r} needs dense tensors. Use tf.convert_to_tensor.")
    codec = parse_compression(compression)
    dtypes = {value.dtype for value in values}
    if codec is Compression.none and len(dtypes) == 1:
        # Whoever casts to 16 bits wants them on the wire. The codec keeps the sum from overflowing.
        codec = _HALF_CODECS.get(dtypes.pop(), codec)
    route, options = current.route(), Options(op, codec, given_name=name)
    if route.hosts:
        dense = (value for value in values if isinstance(value, tf.Tensor))
        route.hosts.count_reduced_by_hand(sum(v.shape.num_elements() or 0 for v in dense))
    weight = route.weight(op) if op in (Sum, Average) else None
    values = [_times(value, prescale_factor) for value in values]

    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        if op not in (Sum, Average):
            raise LookupError(f"allreduce with op={op.value!r} has no gradient.")
        totals = iter(_reduce_cotangents([c for c in cotangents if c is not None], op))
        return [
            None if c is None else weigh(next(totals), weight and weight.factor) for c in cotangents
        ]

    totals = with_adjoint(lambda: reduce_tensors(route, values, options, weight), values, adjoint)
    return [_times(total, postscale_factor) for total in totals]


@tf.autograph.experimental.do_not_convert
def allgather(tensor: TensorLike, name: str | None = None, **horovod_keywords: object) -> tf.Tensor:
    """Joins the ranks' tensors along the first axis, whose length may differ between them.

    A scalar counts as a vector of one.
    """
    check_horovod_keywords("allgather", horovod_keywords)
    tensor = tf.convert_to_tensor(tensor)
    tensor = tensor[None] if tensor.shape.rank == 0 else tensor
    for communicator in current.route().hops:
        tensor = allgather_over(communicator, tensor, name)
    return tensor


@tf.autograph.experimental.do_not_convert
def broadcast(
    tensor: TensorLike, root_rank: int = 0, name: str | None = None, **horovod_keywords: object
) -> tf.Tensor:
    """Returns the tensor of `root_rank`. Every rank passes one of the same shape and dtype."""
    check_horovod_keywords("broadcast", horovod_keywords)
    tensor = tf.convert_to_tensor(tensor)
    hops = current.route().hops
    moves.check_root(root_rank, hops[-1] if hops else None)
    for communicator in hops:
        root = int(root_rank) if communicator is hops[-1] else 0
        tensor = _broadcast(communicator, tensor, root, name)
    return tensor


@tf.autograph.experimental.do_not_convert
def barrier(**horovod_keywords: object) -> None:
    """Waits until every rank has called it."""
    check_horovod_keywords("barrier", horovod_keywords)
    for communicator in current.route().hops:
        communicator.run(Call("barrier"), lambda wire, _: [wire.allreduce(tf.ones([1]), Sum)], [])


def allgather_over(
    communicator: Communicator, tensor: tf.Tensor, name: str | None = None
) -> tf.Tensor:
    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        rows = tf.shape(tensor, tf.int64)[:1]
        start = tf.reduce_sum(moves.allgather(communicator, rows)[: communicator.engine.rank])
        return [_reduce_cotangents(cotangents, Sum, communicator)[0][start : start + rows[0]]]

    return with_adjoint(lambda: [moves.allgather(communicator, tensor, name)], [tensor], adjoint)[0]


def _broadcast(
    communicator: Communicator, tensor: tf.Tensor, root: int, name: str | None
) -> tf.Tensor:
    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        is_root = tf.cast(tf.equal(communicator.engine.rank, root), tf.float32)
        return [weigh(_reduce_cotangents(cotangents, Sum, communicator)[0], is_root)]

    return with_adjoint(
        lambda: [moves.broadcast(communicator, tensor, root, name)], [tensor], adjoint
    )[0]


def _reduce_cotangents(
    cotangents: list[Gradient], op: ReduceOp, only: Communicator | None = None
) -> list[tf.Tensor]:
    """In `fit` each rank's loss counts by its weight, which the gradient gets again later."""
    route = current.route()
    weight = route.weight(None)
    weighted = [scale(cotangent, weight and weight.factor) for cotangent in cotangents]
    totals = reduce_tensors(Route(hosts=only) if only else route, weighted, Options(op))
    undo = weight and tf.math.reciprocal_no_nan(weight.factor)
    return [weigh(total, undo) for total in totals]


def _times(value: tf.Tensor | tf.IndexedSlices, factor: float) -> Gradient:
    if isinstance(factor, numbers.Real) and factor == 1:
        return value
    if not value.dtype.is_floating:
        raise TypeError(f"A tensor of {value.dtype.name} cannot be scaled. Cast it to a float.")
    return scale(value, tf.cast(factor, value.dtype))
