"""Collectives on Python objects. They unpickle what other ranks send, so those must be trusted."""

import pickle
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtape._collectives.tensors import check_root
from hvdtape._reduction.options import check_horovod_keywords
from hvdtape._reduction.plan import MAX_MESSAGE_BYTES
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group
from hvdtape._runtime.wire import Wire


@tf.autograph.experimental.do_not_convert
def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, **horovod_keywords: Any
) -> Any:
    """Returns the object of `root_rank`. In a `tf.function`, it runs once, during tracing."""
    check_horovod_keywords("broadcast_object", horovod_keywords)
    group = world.host_group()
    check_root(root_rank, group)
    if group is None:
        return obj
    data = pickle.dumps(obj) if group.engine.rank == root_rank else b""
    with tf.init_scope():
        return pickle.loads(broadcast_bytes(group, data, root_rank, "broadcast_object"))


@tf.autograph.experimental.do_not_convert
def allgather_object(obj: Any, name: str | None = None, **horovod_keywords: Any) -> list[Any]:
    """Returns every rank's object, in rank order. In a `tf.function`, it runs during tracing."""
    check_horovod_keywords("allgather_object", horovod_keywords)
    group = world.host_group()
    if group is None:
        return [obj]
    with tf.init_scope():
        messages = group.exchange(Call("allgather_object"), pickle.dumps(obj))
    return [pickle.loads(message) for message in messages]


def broadcast_bytes(group: Group, data: bytes, root: int, name: str) -> bytes:
    call = Call(name, (("root_rank", str(root)),))
    length = int(group.exchange(call, str(len(data)).encode())[root])
    array = np.frombuffer(data, np.uint8) if data else np.zeros(length, np.uint8)

    def send(wire: Wire, _: None) -> bytes:
        parts = np.array_split(array, length // MAX_MESSAGE_BYTES + 1) if length else []
        return b"".join(wire.broadcast(tf.constant(p), root).numpy().tobytes() for p in parts)

    with tf.device("/CPU:0"):
        return bytes(group.run(call, send, None))
