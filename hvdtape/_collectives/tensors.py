"""Gathers and broadcasts tensors and bytes."""

import functools
import numbers
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hvdtape._placement import HOST
from hvdtape._reduction.plan import MAX_MESSAGE_BYTES
from hvdtape._runtime.calls import Call
from hvdtape._runtime.communicator import Communicator, Tensors
from hvdtape._runtime.wire import Wire


def allgather(communicator: Communicator, tensor: tf.Tensor, name: str | None = None) -> tf.Tensor:
    def call(known: tf.Tensor) -> Call:
        rows = f"rows of {_describe(known.dtype, known.shape[1:])}"
        return Call("allgather", tensors=(rows,)).named(name)

    shape = tensor.shape if tensor.shape.rank is None else [None, *tensor.shape[1:]]
    return _move(communicator, call, Wire.allgather, tensor, tensor.shape[1:], shape)


def broadcast(
    communicator: Communicator, tensor: tf.Tensor, root: int, name: str | None = None
) -> tf.Tensor:
    def call(known: tf.Tensor) -> Call:
        tensors = (_describe(known.dtype, known.shape),)
        return Call("broadcast", (("root_rank", str(root)),), tensors).named(name)

    send = functools.partial(Wire.broadcast, root=root)
    return _move(communicator, call, send, tensor, tensor.shape, tensor.shape)


def broadcast_bytes(communicator: Communicator, data: bytes, root: int, name: str) -> bytes:
    call = Call(name, (("root_rank", str(root)),))
    length = int(communicator.exchange(call, str(len(data)).encode())[root])
    array = np.frombuffer(data, np.uint8) if data else np.zeros(length, np.uint8)
    parts = np.array_split(array, length // MAX_MESSAGE_BYTES + 1) if length else []

    def send(wire: Wire, _: Tensors) -> Tensors:
        return [wire.broadcast(tf.constant(part), root) for part in parts]

    with tf.device(HOST):
        return b"".join(part.numpy().tobytes() for part in communicator.run(call, send, []))


def check_root(root_rank: int, communicator: Communicator | None) -> None:
    size = communicator.size if communicator else 1
    if not isinstance(root_rank, numbers.Integral) or not 0 <= int(root_rank) < size:
        raise ValueError(f"root_rank={root_rank!r} is no rank. Pass one from 0 to {size - 1}.")


def _describe(dtype: tf.DType, shape: tf.TensorShape) -> str:
    return f"{dtype.name}{shape.as_list() if shape.rank is not None else ''}"


def _move(
    communicator: Communicator,
    call: Callable[[tf.Tensor], Call],
    send: Callable[[Wire, tf.Tensor], tf.Tensor],
    tensor: tf.Tensor,
    compared_shape: tf.TensorShape,
    result_shape: tf.TensorShape,
) -> tf.Tensor:
    def run(inputs: Tensors) -> Tensors:
        return communicator.run(call(inputs[0]), lambda wire, own: [send(wire, own[0])], inputs)

    if compared_shape.is_fully_defined():
        return run([tensor])[0]
    result = tf.TensorSpec(result_shape, tensor.dtype)
    return communicator.with_known_shapes(run, [tensor], [result])[0]
