"""Reduces tensors that belong to no variable, so their shapes are compared at run time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtape._compression import Compression
from hvdtape._ops import Average, Sum
from hvdtape._reduction.dense import reduce_dense
from hvdtape._reduction.options import Options
from hvdtape._reduction.plan import MAX_MESSAGE_BYTES
from hvdtape._reduction.reducer import scale
from hvdtape._reduction.sparse import reduce_sparse
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group, ProcessGroup
from hvdtape._runtime.wire import Wire


def reduce_tensors(
    values: list[Any], options: Options, weight: Any = None, groups: list[Group] | None = None
) -> list[Any]:
    """Reduces with no gradient, by default over every group."""
    values = [scale(value, weight) for value in values]
    groups = world.groups() if groups is None else groups
    for group in groups if values else ():
        last = group is groups[-1]
        chosen = options if last else dataclasses.replace(options, compression=Compression.none)
        dense = all(isinstance(value, tf.Tensor) for value in values)
        if tf.executing_eagerly() and len(values) > 1 and dense and groups == [group]:
            values = _in_one_graph(group, chosen)(values)
        else:
            values = _allreduce(group, chosen, values, last)
    return values


@functools.lru_cache(maxsize=16)
def _in_one_graph(group: Group, options: Options) -> Callable[[list[Any]], list[Any]]:
    """Packing op by op would be slow."""
    reduce = functools.partial(_allreduce, group, options)
    return tf.function(reduce, autograph=False) if isinstance(group, ProcessGroup) else reduce


def _allreduce(group: Group, options: Options, values: list[Any], last: bool = True) -> list[Any]:
    op = Sum if options.op is Average else options.op or Sum
    divisor = group.size if options.op is Average else 1
    dense = [i for i, value in enumerate(values) if isinstance(value, tf.Tensor)]

    def send(wire: Wire, inputs: list[Any]) -> list[Any]:
        totals = reduce_dense(
            wire,
            [inputs[i] for i in dense],
            [op] * len(dense),
            compression=options.compression,
            divisor=divisor,
            bucket_bytes=options.bucket_bytes,
        )
        found = dict(zip(dense, totals, strict=True))
        return [
            found[i] if i in found else reduce_sparse(wire, value, options.compression, divisor)
            for i, value in enumerate(inputs)
        ]

    def shapes(inputs: list[Any]) -> list[tf.Tensor]:
        return [shape_of(v) if isinstance(v, tf.Tensor) else shape_of(v.values)[1:] for v in inputs]

    settings = (*options.settings(), ("packed", str(_is_packed([values[i] for i in dense]))))
    kinds = tuple("sparse " * (i not in dense) + v.dtype.name for i, v in enumerate(values))
    call = Call("allreduce", settings, kinds)
    return list(group.run(call, send, values, shapes=shapes, reductions=int(last)))


def _is_packed(tensors: list[tf.Tensor]) -> bool:
    """Whether the messages differ from those of a trace that does not know the shapes."""
    if not all(tensor.shape.is_fully_defined() for tensor in tensors):
        return False
    return len(tensors) > 1 or any(t.shape.num_elements() * 8 > MAX_MESSAGE_BYTES for t in tensors)


def shape_of(tensor: tf.Tensor) -> tf.Tensor:
    return tf.shape(tensor, tf.int64)
