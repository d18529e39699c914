"""Reduces a bucket in host memory over an engine, with the native library's codecs.

The bucket is cut into a shard for each rank. On every host one rank, the shard's courier, sends
the host's sum of it to that owner, and gets the whole sum back. So a host sends the same bytes
however many ranks it has, and hosts may differ in size.
"""

import functools

import tensorflow as tf

from hvdtape._base.placement import on_host
from hvdtape._codecs.codec import Transfer
from hvdtape._communicator.wire import Wire
from hvdtape._native import ops

_LEAST_EXACT_BYTES = 32 << 10  # Below this, one message beats two.


def is_worthwhile(wire: Wire, reduction: ops.Reduction, vector: tf.Tensor) -> bool:
    """Otherwise the engine's own allreduce does as well."""
    if wire.locality.is_one_host:
        return False
    is_large = vector.shape[0] * vector.dtype.size >= _LEAST_EXACT_BYTES
    return reduction.encoding != "exact" or (bool(wire.locality.hosts) and is_large)


def reduce_between_hosts(
    wire: Wire, reduction: ops.Reduction, vector: tf.Tensor, factor: tf.Tensor | None
) -> Transfer:
    rank, group = int(wire.engine.rank), wire.locality.group
    hosts = wire.locality.hosts or [[member] for member in range(wire.size)]
    local_ranks = {member: local for host in hosts for local, member in enumerate(host)}
    couriers = [local_ranks[owner] % (group.size if group else 1) for owner in range(wire.size)]
    rows = -(-vector.shape[0] // (ops.BLOCK * wire.size))
    shard_bytes = rows * reduction.row_bytes
    cargo_bytes = couriers.count(local_ranks[rank]) * shard_bytes
    settings = reduction.settings(wire.ledger.number, group.number if group else 0, rows)

    def within_host(op: str, op_alone: str, *inputs: tf.Tensor, result: tf.TensorSpec) -> tf.Tensor:
        run = functools.partial(
            ops.run, settings=settings + couriers, inputs=inputs, results=[result]
        )
        if group:
            return wire.among_host(functools.partial(run, op), [vector])[0]
        with on_host():
            return run(op_alone, wire.gate)[1]

    def sum_shard(parts: tf.Tensor, copies: int) -> tf.Tensor:
        with on_host():
            inputs = [parts, tf.constant(copies, tf.int64)]
            return ops.run("Sum", wire.gate, settings, inputs, [_bytes(copies * shard_bytes)])[1]

    factor = tf.constant(1.0) if factor is None else factor
    cargo = within_host("Scatter", "Encode", factor, vector, result=_bytes(cargo_bytes))
    if wire.locality.hosts:
        wire.count_as_ring(vector, reduction)
        to_owners = [shard_bytes * (courier == local_ranks[rank]) for courier in couriers]
        parts = wire.send_parts(cargo, to_owners, len(hosts) * shard_bytes)
        yield
        own_couriers = {host[local_ranks[rank] % len(host)] for host in hosts}
        back = [shard_bytes * (member in own_couriers) for member in range(wire.size)]
        cargo = wire.send_parts(sum_shard(parts, len(hosts)), back, cargo_bytes)
    else:  # Every rank carries every shard, for which the engines have faster collectives.
        parts = wire.alltoall(cargo)
        yield
        cargo = wire.allgather(sum_shard(parts, 1), rows=cargo_bytes)
    yield
    like = tf.TensorSpec(vector.shape, vector.dtype)
    return within_host("Gather", "Decode", cargo, vector, result=like)


def _bytes(count: int) -> tf.TensorSpec:
    return tf.TensorSpec([count], tf.uint8)
