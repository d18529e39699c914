"""Makes the members' variables equal, and checks that they are."""

import ctypes
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.route import Route
from hvdtape._comm.weights import Weight
from hvdtape._comm.wire import Wire
from hvdtape._compat.checks import require
from hvdtape._compat.ops import Max, ReduceOp
from hvdtape._compat.placement import HOST, on_host
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import assign_locally, label, local_copies, unwrap
from hvdtape._ops.collectives.tensors import root_setting
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.packing import pack, unpack
from hvdtape._ops.reduction.plan import DEFAULT_BUCKET_BYTES, Item, plan_buckets
from hvdtape._ops.reduction.reducer import reduce_tensors

_COPIED_BYTES = 32 << 20


def assign_from(communicator: Communicator, variables: Sequence[Variable], root: int) -> None:
    """A few variables at a time, so that no second copy of a model's state exists. Each call
    describes them all, so ranks that disagree raise before any has changed."""

    def send(wire: Wire, tensors: Tensors) -> Tensors:
        items = [Item(t.shape.num_elements(), t.dtype.size, t.dtype) for t in tensors]
        buckets = plan_buckets(items, DEFAULT_BUCKET_BYTES)
        vectors = [wire.broadcast(pack(b, tensors, b.family), root) for b in buckets]
        return unpack(buckets, [vector.done() for vector in vectors], tensors)

    def assign(call: Call, group: Sequence[Variable]) -> None:
        values = communicator.run(call, send, [local_copies(v)[0].read_value() for v in group])
        for variable, value in zip(group, values, strict=True):
            assign_locally(variable, value)

    whole = _call("broadcast_variables", variables, *root_setting(communicator, root))
    whole = dataclasses.replace(whole, is_static=True)
    for number, group in enumerate(_in_groups(variables)):
        part = (("part", str(number)),) * bool(number)
        assign(dataclasses.replace(whole, settings=whole.settings + part), group)
        if number and tf.executing_eagerly():
            # The C library seldom reuses the aligned buffers that the variables have given up.
            ctypes.CDLL(None).malloc_trim(0)


def assign_reduced(
    communicator: Communicator, variables: Sequence[Variable], op: ReduceOp, factor: float
) -> None:
    """Gives every replica the mean or the maximum. In a mean, this member's count by `factor`."""
    combine = tf.reduce_max if op is Max else tf.reduce_mean
    weight = None if factor == 1 else Weight(tf.constant(factor, tf.float32))
    for group in _in_groups(variables):
        own = [combine(tf.stack(local_copies(variable)), axis=0) for variable in group]
        totals = reduce_tensors(Route(workers=communicator), own, ReduceOptions(op), weight)
        for variable, total in zip(group, totals, strict=True):
            assign_locally(variable, total)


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


def require_equal(communicator: Communicator, variables: Sequence[Variable]) -> None:
    alone = communicator.is_alone and all(len(local_copies(v)) == 1 for v in variables)
    if alone or not variables:
        return
    with on_host():
        labels = tf.constant([repr(label(variable)) for variable in variables])
        found = tf.boolean_mask(labels, differs(communicator, variables))
        names = tf.strings.reduce_join(found, separator=", ")
        message = tf.strings.join([
            "These variables differ between ranks: ",
            names,
            ". Broadcast them before the first step (hvd.broadcast_variables), and reduce every "
            "gradient, with hvd.DistributedGradientTape or hvd.DistributedOptimizer.",
        ])  # fmt: skip
        require(names == "", message, RuntimeError)


def differs(communicator: Communicator, variables: Sequence[Variable]) -> tf.Tensor:
    """For each variable, whether its bits differ between members or replicas."""
    table = gather_checksums(communicator, variables)
    with tf.device(HOST):
        return tf.reduce_any(table != table[:1], axis=0)


def gather_checksums(communicator: Communicator, variables: Sequence[Variable]) -> tf.Tensor:
    """A column for each variable, and a row for each replica of each member."""
    copies = [local_copies(variable) for variable in variables]
    replicas = max(map(len, copies))
    with tf.device(HOST):
        sums = [[_checksum(copy) for copy in found] * (replicas // len(found)) for found in copies]
        table = tf.transpose(tf.convert_to_tensor(sums))
        call = dataclasses.replace(_call("assert_in_sync", variables), on_host=True)
        return communicator.run(call, lambda wire, own: [wire.gather_rows(*own).done()], [table])[0]


def _checksum(variable: tf.Variable) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(tf.expand_dims(variable, 0))[0], tf.int64)


def _call(name: str, variables: Sequence[Variable], *settings: tuple[str, str]) -> Call:
    tensors = tuple(f"{unwrap(v).dtype.name}{list(v.shape)}" for v in variables)
    return Call(name, settings, tensors, labels=tuple(map(label, variables)))
