"""Makes the ranks' variables equal, and checks that they are."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from hvdtape._collectives.tensors import check_root
from hvdtape._reduction.options import check_horovod_keywords
from hvdtape._reduction.packing import pack, unpack
from hvdtape._reduction.plan import DEFAULT_BUCKET_BYTES, Item, plan_buckets
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group, once_per_process
from hvdtape._runtime.uncompiled import outside_xla
from hvdtape._runtime.wire import Wire
from hvdtape._variables import assign_locally, is_seed, is_variable, label, local_copies, unwrap


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Any], root_rank: int = 0, inplace: bool = False, **horovod_keywords: Any
) -> None:
    """Assigns the values of `root_rank` to every rank's variables.

    Keras's random seed states are left out, so that dropout masks stay different.
    `inplace` is Horovod's, and changes nothing.
    """
    check_horovod_keywords("broadcast_variables", horovod_keywords)
    chosen = _shared(variables)
    group = _group_of(chosen)
    check_root(root_rank, group)
    if group:
        once_per_process(lambda: assign_from(group, chosen, root_rank))


@tf.autograph.experimental.do_not_convert
def assert_in_sync(variables: Iterable[Any]) -> None:
    """Raises on every rank, naming the variables whose bits differ between ranks or replicas.

    Only a checksum of each is sent. Keras's random seed states are left out.
    """
    chosen = _shared(variables)
    group = _group_of(chosen)
    once_per_process(lambda: require_equal(group, chosen))


def assign_from(group: Group, variables: Sequence[Any], root: int) -> None:
    def send(wire: Wire, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        items = tuple(Item(t.shape.num_elements(), t.dtype.size, t.dtype) for t in tensors)
        buckets = plan_buckets(items, DEFAULT_BUCKET_BYTES)
        vectors = [wire.broadcast(pack(b, tensors, b.family), root) for b in buckets]
        return unpack(buckets, vectors, tensors)

    call = _call("broadcast_variables", variables, ("root_rank", str(root)))
    values = group.run(call, send, [local_copies(v)[0].read_value() for v in variables])
    for variable, value in zip(variables, values, strict=True):
        assign_locally(variable, value)


def require_equal(group: Group | None, variables: Sequence[Any]) -> None:
    if not variables or (group is None and all(len(local_copies(v)) == 1 for v in variables)):
        return
    with outside_xla():
        names = differing(group, variables)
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


def differing(group: Group | None, variables: Sequence[Any]) -> tf.Tensor:
    """The names of the variables that differ, as one string, which is empty if none does."""
    copies = [local_copies(variable) for variable in variables]
    replicas = max(map(len, copies))
    with tf.device("/CPU:0"):
        sums = [[_checksum(copy) for copy in found] * (replicas // len(found)) for found in copies]
        table = tf.transpose(tf.convert_to_tensor(sums))
        if group:
            table = group.run(_call("assert_in_sync", variables), Wire.allgather, table)
        names = tf.constant([repr(label(variable)) for variable in variables])
        differs = tf.reduce_any(table != table[:1], axis=0)
        return tf.strings.reduce_join(tf.boolean_mask(names, differs), separator=", ")


def _checksum(variable: tf.Variable) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(tf.expand_dims(variable, 0))[0], tf.int64)


def _shared(variables: Iterable[Any]) -> list[Any]:
    found = [variables] if is_variable(variables) else tf.nest.flatten(list(variables))
    for variable in found:
        if not is_variable(variable):
            raise TypeError(
                f"`variables` holds a {type(variable).__name__}. Pass variables, such as "
                "model.variables and optimizer.variables."
            )
    return [variable for variable in found if not is_seed(variable)]


def _group_of(variables: Sequence[Any]) -> Group | None:
    """A strategy's variables span its workers, also outside its scope."""
    strategies = (getattr(unwrap(v), "distribute_strategy", None) for v in variables)
    return world.host_group(next(filter(None, strategies), None))


def _call(name: str, variables: Sequence[Any], *settings: tuple[str, str]) -> Call:
    tensors = tuple(f"{unwrap(v).dtype.name}{list(v.shape)}" for v in variables)
    return Call(name, settings, tensors, labels=tuple(map(label, variables)))
