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
from hvdtape._compat.ops import Max, ReduceOp
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import assign_locally, label, local_copies, unwrap
from hvdtape._ops.collectives.tensors import root_setting
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.packing import pack, unpack
from hvdtape._ops.reduction.plan import DEFAULT_BUCKET_BYTES, Item, plan_buckets
from hvdtape._ops.reduction.reducer import reduce_tensors

_COPIED_BYTES = 32 << 20


def assign_from(communicator: Communicator, variables: Sequence[Variable], root: int) -> None:
    """Broadcasts variables a few at a time, so that the model's state is never held twice. Each
    call describes all of them, so ranks that disagree raise before any variable has changed."""

    def send(wire: Wire, tensors: Tensors) -> Tensors:
        items = [Item(t.shape.num_elements(), t.dtype.size, t.dtype) for t in tensors]
        buckets = plan_buckets(items, DEFAULT_BUCKET_BYTES)
        vectors = [wire.broadcast(pack(b, tensors, b.family), root) for b in buckets]
        return unpack(buckets, [vector.done() for vector in vectors], tensors)

    def assign(call: Call, group: Sequence[Variable]) -> None:
        values = communicator.run(call, send, [local_copies(v)[0].read_value() for v in group])
        for variable, value in zip(group, values, strict=True):
            assign_locally(variable, value)

    whole = call_on("broadcast_variables", variables, *root_setting(communicator, root))
    whole = dataclasses.replace(whole, is_static=True)
    for number, group in enumerate(_in_groups(variables)):
        part = (("part", str(number)),) * bool(number)
        assign(dataclasses.replace(whole, settings=whole.settings + part), group)
        if number and tf.executing_eagerly():
            # glibc seldom reuses the freed buffers, so return them to the system.
            ctypes.CDLL(None).malloc_trim(0)


def assign_reduced(
    communicator: Communicator, variables: Sequence[Variable], op: ReduceOp, factor: float
) -> None:
    """Sets variables to their mean or maximum over all replicas. `factor` weights this member."""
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


def call_on(name: str, variables: Sequence[Variable], *settings: tuple[str, str]) -> Call:
    tensors = tuple(f"{unwrap(v).dtype.name}{list(v.shape)}" for v in variables)
    return Call(name, settings, tensors, labels=tuple(map(label, variables)))
