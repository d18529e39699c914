"""Takes part in the others' reductions for a rank that has joined, and adds nothing to them."""

import json

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Max, Min, Product, ReduceOp
from hvdtape._ops.codecs import NAMES, parse_compression
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.operands import Operand
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import ReductionPlan


def take_part(communicator: Communicator, call: Call, wire: Wire) -> None:
    assert call.join_plan
    listed, name, codec, bucket_bytes = json.loads(call.join_plan)
    operands, op = tuple(Operand(tuple(shape), *rest) for shape, *rest in listed), ReduceOp(name)
    options = ReduceOptions(op, _find_codec(communicator, codec), bucket_bytes=bucket_bytes)
    inputs = [
        _neutral(spec, Max if operand.overwritten else op)
        for operand, kind in zip(operands, call.kinds, strict=True)
        for spec in operand.specs(kind)
    ]
    ReductionPlan(call.name, operands, options, kinds=call.kinds).send(wire, inputs)


def _find_codec(communicator: Communicator, name: str) -> Codec:
    if isinstance(used := communicator.codecs.get(name), Codec):
        return used
    if (short := name.removeprefix("Compression.")) in NAMES:
        return parse_compression(short)
    raise RuntimeError(
        f"This rank has joined, and the others compress with {name}, which it cannot take "
        "part in. Give every rank at least one step. With PowerSGD, do not join: go on with "
        "weight=0."
    )


def _neutral(spec: tf.TensorSpec, op: ReduceOp) -> tf.Tensor:
    return tf.fill([size or 0 for size in spec.shape], neutral(spec.dtype, op))


def neutral(dtype: tf.DType, op: ReduceOp) -> tf.Tensor:
    """Returns the op's identity element."""
    return tf.constant({Product: 1, Min: dtype.max, Max: dtype.min}.get(op, 0), dtype)
