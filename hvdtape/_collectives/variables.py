"""Makes the members' variables equal, and checks that they are."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._collectives.tensors import root_setting
from hvdtape._placement import HOST, outside_xla
from hvdtape._reduction.packing import pack, unpack
from hvdtape._reduction.plan import DEFAULT_BUCKET_BYTES, Item, plan_buckets
from hvdtape._runtime.calls import Call
from hvdtape._runtime.communicator import Communicator, Tensors
from hvdtape._runtime.wire import Wire
from hvdtape._types import Variable
from hvdtape._variables import assign_locally, label, local_copies, unwrap

_COPIED_BYTES = 32 << 20


def assign_from(communicator: Communicator, variables: Sequence[Variable], root: int) -> None:
    """A few variables at a time, so that no second copy of a model's state exists. Each call
    describes them all, so ranks that disagree raise before any has changed."""

    def send(wire: Wire, tensors: Tensors) -> Tensors:
        items = [Item(t.shape.num_elements(), t.dtype.size, t.dtype) for t in tensors]
        buckets = plan_buckets(items, DEFAULT_BUCKET_BYTES)
        vectors = [wire.broadcast(pack(b, tensors, b.family), root) for b in buckets]
        return unpack(buckets, vectors, tensors)

    def assign(call: Call, group: Sequence[Variable]) -> None:
        values = communicator.run(call, send, [local_copies(v)[0].read_value() for v in group])
        for variable, value in zip(group, values, strict=True):
            assign_locally(variable, value)

    whole = _call("broadcast_variables", variables, *root_setting(communicator, root))
    for number, group in enumerate(_in_groups(variables)):
        part = (("part", str(number)),) * bool(number)
        assign(dataclasses.replace(whole, settings=whole.settings + part), group)


def _in_groups(variables: Sequence[Variable]) -> list[list[Variable]]:
    groups: list[list[Variable]] = [[]]
    filled = 0
    for variable in variables:
        size = (unwrap(variable).shape.num_elements() or 0) * unwrap(variable).dtype.size
        if filled + size > _COPIED_BYTES and filled:
            groups.append([])
            filled = 0
        groups[-1].append(variable)
        filled += size
    return groups


def require_equal(communicator: Communicator | None, variables: Sequence[Variable]) -> None:
    alone = communicator is None and all(len(local_copies(v)) == 1 for v in variables)
    if alone or not variables:
        return
    with outside_xla():
        names = differing(communicator, variables, checksums(variables))
        message = tf.strings.join([
            "These variables differ between ranks: ",
            names,
            ". Broadcast them before the first step (hvd.broadcast_variables), and reduce every "
            "gradient, with hvd.DistributedGradientTape or hvd.DistributedOptimizer.",
        ])  # fmt: skip
        if not tf.executing_eagerly():
            tf.debugging.Assert(names == "", [message])
        elif names != "":
            raise RuntimeError(message.numpy().decode())


def checksums(variables: Sequence[Variable]) -> tf.Tensor:
    """A column for each variable, and a row for each of this process's replicas."""
    copies = [local_copies(variable) for variable in variables]
    replicas = max(map(len, copies))
    with tf.device(HOST):
        sums = [[_checksum(copy) for copy in found] * (replicas // len(found)) for found in copies]
        return tf.transpose(tf.convert_to_tensor(sums))


def differing(
    communicator: Communicator | None, variables: Sequence[Variable], table: tf.Tensor
) -> tf.Tensor:
    """The names of the variables whose checksums differ, as one string, which may be empty."""
    with tf.device(HOST):
        if communicator:
            call = _call("assert_in_sync", variables)
            (table,) = communicator.run(call, lambda wire, own: [wire.allgather(*own)], [table])
        names = tf.constant([repr(label(variable)) for variable in variables])
        differs = tf.reduce_any(table != table[:1], axis=0)
        return tf.strings.reduce_join(tf.boolean_mask(names, differs), separator=", ")


def _checksum(variable: tf.Variable) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(tf.expand_dims(variable, 0))[0], tf.int64)


def _call(name: str, variables: Sequence[Variable], *settings: tuple[str, str]) -> Call:
    tensors = tuple(f"{unwrap(v).dtype.name}{list(v.shape)}" for v in variables)
    return Call(name, settings, tensors, labels=tuple(map(label, variables)))
