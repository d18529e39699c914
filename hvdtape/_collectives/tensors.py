"""Differentiable collectives on tensors."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtape._compression import Compression, parse_compression
from hvdtape._ops import Average, ReduceOp, Sum, parse_op
from hvdtape._reduction.adjoint import with_adjoint
from hvdtape._reduction.dense import weigh
from hvdtape._reduction.options import Options, check_horovod_keywords
from hvdtape._reduction.reducer import scale
from hvdtape._reduction.shares import current_weight
from hvdtape._reduction.tensors import reduce_tensors, shape_of
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group
from hvdtape._runtime.wire import Wire, reducible

_HALF_CODECS = {tf.float16: Compression.fp16, tf.bfloat16: Compression.bf16}


@tf.autograph.experimental.do_not_convert
def allreduce(tensor: Any, average: bool | None = None, **options: Any) -> Any:
    """Reduces a tensor or `tf.IndexedSlices` over all ranks. Takes `grouped_allreduce`'s options.

    Returns:
        The same value on every rank, in the dtype of `tensor`.
    """
    return grouped_allreduce([tensor], average, **options)[0]


@tf.autograph.experimental.do_not_convert
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    *,
    op: Any = None,
    compression: Any = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    **horovod_keywords: Any,
) -> list[Any]:
    """Reduces several tensors in one call, packing the small ones.

    Args:
        tensors: Tensors or `tf.IndexedSlices`, of the same shapes and dtypes on every rank.
        average: The older way to choose between `Average` (True) and `Sum` (False).
        op: `Average` (the default), `Sum`, `Min` or `Max`. An average of integers rounds down.
        compression: The wire format of floats that are summed or averaged.
        prescale_factor: Multiplies each tensor before the reduction.
        postscale_factor: Multiplies each result.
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
    compression = parse_compression(compression)
    dtypes = {value.dtype for value in values}
    if compression is Compression.none and len(dtypes) == 1:
        # Whoever casts to 16 bits wants them on the wire. The codec still sums in float32.
        compression = _HALF_CODECS.get(dtypes.pop(), compression)
    options = Options(op, compression)
    weight = current_weight(op) if op in (Sum, Average) else None
    values = [_times(value, prescale_factor) for value in values]

    def adjoint(cotangents: list[tf.Tensor]) -> list[tf.Tensor]:
        if op not in (Sum, Average):
            raise LookupError(f"allreduce with op={op.value!r} has no gradient.")
        totals = iter(_reduce_cotangents([c for c in cotangents if c is not None], op))
        return [None if c is None else weigh(next(totals), weight) for c in cotangents]

    totals = with_adjoint(lambda: reduce_tensors(values, options, weight), values, adjoint)
    return [_times(total, postscale_factor) for total in totals]


@tf.autograph.experimental.do_not_convert
def allgather(tensor: Any, name: str | None = None, **horovod_keywords: Any) -> tf.Tensor:
    """Joins the ranks' tensors along the first axis, whose length may differ between them.

    A scalar counts as a vector of one.
    """
    check_horovod_keywords("allgather", horovod_keywords)
    tensor = tf.convert_to_tensor(tensor)
    tensor = tensor[None] if tensor.shape.rank == 0 else tensor
    for group in world.groups():
        tensor = _allgather(group, tensor)
    return tensor


@tf.autograph.experimental.do_not_convert
def broadcast(
    tensor: Any, root_rank: int = 0, name: str | None = None, **horovod_keywords: Any
) -> tf.Tensor:
    """Returns the tensor of `root_rank`. Every rank passes one of the same shape and dtype."""
    check_horovod_keywords("broadcast", horovod_keywords)
    tensor = tf.convert_to_tensor(tensor)
    groups = world.groups()
    check_root(root_rank, groups[-1] if groups else None)
    for group in groups:
        tensor = _broadcast(group, tensor, int(root_rank) if group is groups[-1] else 0)
    return tensor


@tf.autograph.experimental.do_not_convert
def barrier(**horovod_keywords: Any) -> None:
    """Waits until every rank has called it."""
    check_horovod_keywords("barrier", horovod_keywords)
    for group in world.groups():
        group.run(Call("barrier"), lambda wire, one: wire.allreduce(one, Sum), tf.ones([1]))


def check_root(root_rank: Any, group: Group | None) -> None:
    size = group.size if group else 1
    if not isinstance(root_rank, numbers.Integral) or not 0 <= int(root_rank) < size:
        raise ValueError(f"root_rank={root_rank!r} is no rank. Pass one from 0 to {size - 1}.")


def _allgather(group: Group, tensor: tf.Tensor) -> tf.Tensor:
    def gather(value: tf.Tensor) -> tf.Tensor:
        call = Call("allgather", tensors=(f"rows of {value.dtype.name}",))
        return group.run(call, Wire.allgather, value, shapes=lambda v: [shape_of(v)[1:]])

    def adjoint(cotangents: list[tf.Tensor]) -> list[tf.Tensor]:
        rows = shape_of(tensor)[:1]
        start = tf.reduce_sum(gather(rows)[: group.engine.rank])
        return [_reduce_cotangents(cotangents, Sum, group)[0][start : start + rows[0]]]

    return with_adjoint(lambda: [gather(tensor)], [tensor], adjoint)[0]


def _broadcast(group: Group, tensor: tf.Tensor, root: int) -> tf.Tensor:
    call = Call("broadcast", (("root_rank", str(root)),), (tensor.dtype.name,))

    def forward() -> list[tf.Tensor]:
        send = functools.partial(Wire.broadcast, root=root)
        return [group.run(call, send, tensor, shapes=lambda value: [shape_of(value)])]

    def adjoint(cotangents: list[tf.Tensor]) -> list[tf.Tensor]:
        is_root = tf.cast(tf.equal(group.engine.rank, root), tf.float32)
        return [weigh(_reduce_cotangents(cotangents, Sum, group)[0], is_root)]

    return with_adjoint(forward, [tensor], adjoint)[0]


def _reduce_cotangents(
    cotangents: list[tf.Tensor], op: ReduceOp, group: Group | None = None
) -> list[tf.Tensor]:
    """In `fit` each rank's loss counts by its share, which the gradient gets again later."""
    weight = current_weight()
    totals = reduce_tensors(cotangents, Options(op), weight, [group] if group else None)
    return (
        totals if weight is None else [weigh(t, tf.math.reciprocal_no_nan(weight)) for t in totals]
    )


def _times(value: Any, factor: float) -> Any:
    if isinstance(factor, numbers.Real) and factor == 1:
        return value
    if not value.dtype.is_floating:
        raise TypeError(f"A tensor of {value.dtype.name} cannot be scaled. Cast it to a float.")
    return scale(value, tf.cast(factor, value.dtype))
