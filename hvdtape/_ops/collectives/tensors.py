"""Gathers and broadcasts tensors and bytes."""

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.wire import Wire
from hvdtape._compat.placement import HOST


def allgather(
    communicator: Communicator, tensors: Tensors, name: str | None = None
) -> tuple[Tensors, tf.Tensor]:
    """Returns the gathered tensors, and each member's row count, with a column for each tensor."""

    def send(wire: Wire, inputs: Tensors) -> Tensors:
        gathered, counts = wire.gather_counted(inputs)
        return [*(rows.done() for rows in gathered), counts]

    def run(inputs: Tensors) -> Tensors:
        call = Call("allgather", tensors=tuple(map(describe_rows, inputs))).named(name)
        return communicator.run(call, send, inputs)

    if all(tensor.shape[1:].is_fully_defined() for tensor in tensors):
        *gathered, counts = run(tensors)
    else:
        table = tf.TensorSpec([communicator.size, len(tensors)], tf.int64)
        specs = [*map(any_rows_of, tensors), table]
        *gathered, counts = communicator.with_known_shapes(run, tensors, specs)
    return gathered, counts


def broadcast(
    communicator: Communicator, tensor: tf.Tensor, root: int, name: str | None = None
) -> tf.Tensor:
    def send(wire: Wire, inputs: Tensors) -> Tensors:
        return [wire.broadcast(inputs[0], root).done()]

    def run(inputs: Tensors) -> Tensors:
        call = Call(
            "broadcast", root_setting(communicator, root), (describe(inputs[0]),), is_static=True
        )
        return communicator.run(call.named(name), send, inputs)

    if tensor.shape.is_fully_defined():
        return run([tensor])[0]
    return communicator.with_known_shapes(run, [tensor], [tf.TensorSpec.from_tensor(tensor)])[0]


def broadcast_bytes(communicator: Communicator, data: bytes, root: int, name: str) -> bytes:
    call = Call(name, root_setting(communicator, root), on_host=True)
    length = int(communicator.exchange(call, str(len(data)).encode())[root])
    array = np.frombuffer(data, np.uint8) if data else np.zeros(length, np.uint8)

    def send(wire: Wire, _: Tensors) -> Tensors:
        return [wire.broadcast(tf.constant(array), root).done()] if length else []

    with tf.device(HOST):
        return b"".join(part.numpy().tobytes() for part in communicator.run(call, send, []))


def root_setting(communicator: Communicator, root: int) -> tuple[tuple[str, str]]:
    return (("root_rank", str(communicator.members[root])),)


def describe(tensor: tf.Tensor) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"


def describe_rows(tensor: tf.Tensor) -> str:
    return f"rows of {tensor.dtype.name}{list(tensor.shape[1:])}"


def any_rows_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tf.TensorShape([None]).concatenate(tensor.shape[1:]), tensor.dtype)
