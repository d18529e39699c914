"""Collectives on Python objects. They unpickle what other ranks send, so those must be trusted."""

import pickle
from typing import TypeVar

import tensorflow as tf

from hvdtape._collectives.tensors import broadcast_bytes, check_root
from hvdtape._job import current
from hvdtape._reduction.options import check_horovod_keywords
from hvdtape._runtime.calls import Call

Object = TypeVar("Object")


@tf.autograph.experimental.do_not_convert
def broadcast_object(
    obj: Object, root_rank: int = 0, name: str | None = None, **horovod_keywords: object
) -> Object:
    """Returns the object of `root_rank`. In a `tf.function`, it runs once, during tracing."""
    check_horovod_keywords("broadcast_object", horovod_keywords)
    hosts = current.hosts()
    check_root(root_rank, hosts)
    if hosts is None:
        return obj
    data = pickle.dumps(obj) if hosts.engine.rank == root_rank else b""
    with tf.init_scope():
        return pickle.loads(broadcast_bytes(hosts, data, root_rank, "broadcast_object"))


@tf.autograph.experimental.do_not_convert
def allgather_object(
    obj: Object, name: str | None = None, **horovod_keywords: object
) -> list[Object]:
    """Returns every rank's object, in rank order. In a `tf.function`, it runs during tracing."""
    check_horovod_keywords("allgather_object", horovod_keywords)
    hosts = current.hosts()
    if hosts is None:
        return [obj]
    with tf.init_scope():
        messages = hosts.exchange(Call("allgather_object"), pickle.dumps(obj))
    return [pickle.loads(message) for message in messages]
