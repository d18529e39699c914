"""Host memory over an engine, with the native library's codecs.

A bucket is cut into a shard for each rank. On every host one rank, the shard's courier, sends the
host's sum of it to that owner, and gets the whole sum back. So a host sends the same bytes however
many ranks it has, and hosts may differ in size.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.backends.native import GroupBackend, NativeWire
from hvdtape._comm.calls import Call
from hvdtape._comm.locality import Locality
from hvdtape._comm.messages import Message
from hvdtape._comm.payloads import Format, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.transport import Checks, GraphTransport, Transport
from hvdtape._comm.wire import Wire
from hvdtape._compat.placement import on_host
from hvdtape._native import ops

_LEAST_EXACT_BYTES = 32 << 10  # Below this, one message beats two.


class HostsBackend(GroupBackend):
    def __init__(self, between: ProcessBackend, locality: Locality) -> None:
        super().__init__(between.engine, between.ledger)
        self.hosts, self.group = locality.hosts, locality.group
        self.description = (
            f"shared memory within each of {len(self.hosts)} hosts, and the backend between them"
            if self.hosts
            else f"the backend alone, with no shared memory, because {locality.obstacle}"
        )
        self._between = between

    def direct_transport(self) -> Transport:
        return self._between.direct_transport()

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        return self._between.graph_transport(checks, call, inputs)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return _HostsWire(transport, prefix, self)


class _HostsWire(NativeWire):
    def __init__(self, transport: Transport, prefix: str, backend: HostsBackend) -> None:
        super().__init__(transport, prefix, backend.ledger, backend.traces)
        self._hosts, self._group = backend.hosts, backend.group

    def reduce(self, codec: Format, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        is_large = (values.shape.num_elements() or 0) * values.dtype.size >= _LEAST_EXACT_BYTES
        # For small or uncompressed tensors, the engine's own allreduce is as fast.
        if codec.encoding and (codec.encoding != "exact" or (self._hosts and is_large)):
            reduction = self._reduction(codec.encoding, values.dtype, terms)
            return self._by_couriers(reduction, values, terms.factor)
        return super().reduce(codec, values, terms)

    def _by_couriers(
        self, reduction: ops.KernelOptions, vector: tf.Tensor, factor: tf.Tensor
    ) -> Pending[tf.Tensor]:
        rank, size, group, gate = int(self.rank), self.size, self._group, self.transport.gate
        hosts = self._hosts or [[member] for member in range(size)]
        local_ranks = {member: local for host in hosts for local, member in enumerate(host)}
        couriers = [local_ranks[owner] % (group.size if group else 1) for owner in range(size)]
        rows = -(-vector.shape[0] // (ops.BLOCK * size))
        shard_bytes = rows * reduction.row_bytes
        cargo_bytes = couriers.count(local_ranks[rank]) * shard_bytes
        settings = reduction.settings(self._ledger.number, group.number if group else 0, rows)

        def within_host(op: str, alone: str, *inputs: tf.Tensor, like: tf.TensorSpec) -> tf.Tensor:
            run = functools.partial(
                ops.run, settings=settings + couriers, inputs=inputs, results=[like]
            )
            if group:
                return self.transport.among_host(functools.partial(run, op), [vector])[0]
            with on_host():
                return run(alone, gate)[1]

        def sum_shard(parts: tf.Tensor, copies: int) -> tf.Tensor:
            with on_host():
                inputs = [parts, tf.constant(copies, tf.int64)]
                return ops.run("Sum", gate, settings, inputs, [_bytes(copies * shard_bytes)])[1]

        def unload(cargo: tf.Tensor) -> tf.Tensor:
            like = tf.TensorSpec(vector.shape, vector.dtype)
            return within_host("Gather", "Decode", cargo, vector, like=like)

        cargo = within_host("Scatter", "Encode", factor, vector, like=_bytes(cargo_bytes))
        # With one rank to a host, each carries every shard, so plain collectives do.
        if not self._hosts:
            there = self.alltoall(cargo)
            return there.followed_by(lambda parts: self.allgather(sum_shard(parts, 1))).then(unload)
        self._count_as_ring(vector, reduction)
        to_owners = [shard_bytes * (courier == local_ranks[rank]) for courier in couriers]
        own_couriers = {host[local_ranks[rank] % len(host)] for host in hosts}
        back = [shard_bytes * (member in own_couriers) for member in range(size)]
        there = self._send_parts(cargo, to_owners, len(hosts) * shard_bytes)
        return there.followed_by(
            lambda parts: self._send_parts(sum_shard(parts, len(hosts)), back, cargo_bytes)
        ).then(unload)

    def _send_parts(
        self, vector: tf.Tensor, lengths: Sequence[int], incoming: int
    ) -> Pending[tf.Tensor]:
        message = Message("alltoall", f"{next(self._keys)}_parts", splits=tuple(lengths))
        return self._start(message, [vector], 0, tf.TensorShape([incoming]))


def _bytes(count: int) -> tf.TensorSpec:
    return tf.TensorSpec([count], tf.uint8)
