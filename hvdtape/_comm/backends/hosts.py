"""Host memory over Horovod, with the native library's codecs.

`_native/src/shards.h` explains the steps. A host sends the same bytes however many ranks it has,
and hosts may differ in size.
"""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.backends.horovod import HorovodBackend
from hvdtape._comm.engines.horovod import HorovodEngine
from hvdtape._comm.locality import Locality
from hvdtape._comm.messages import Collective, Message
from hvdtape._comm.payloads import Format, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.transport import Transport
from hvdtape._comm.wire import Wire
from hvdtape._compat.placement import on_host
from hvdtape._native.ledger import Ledger
from hvdtape._native.ops import KernelOptions, NativeOp

_LEAST_EXACT_BYTES = 32 << 10  # Below this, one message beats two.


class HostsBackend(HorovodBackend):
    def __init__(self, engine: HorovodEngine, ledger: Ledger, locality: Locality) -> None:
        super().__init__(engine, ledger)
        self.locality, self.hosts = locality, locality.hosts
        self.groups = list(filter(None, [locality.group]))
        self.description = locality.describe("Horovod")

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return _HostsWire(transport, prefix, self)


class _HostsWire(Wire):
    def __init__(self, transport: Transport, prefix: str, backend: HostsBackend) -> None:
        super().__init__(transport, prefix, backend.ledger, backend.traces)
        self._locality = backend.locality

    def reduce(self, codec: Format, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        is_large = (values.shape.num_elements() or 0) * values.dtype.size >= _LEAST_EXACT_BYTES
        is_exact = codec.encoding == "exact"
        # For small or uncompressed tensors, Horovod's own allreduce is as fast.
        if not codec.encoding or (is_exact and not (self._locality.hosts and is_large)):
            return super().reduce(codec, values, terms)
        reduction = self._kernel_options(codec.encoding, values.dtype, terms)
        sizes = terms.sizes if terms.sizes and not is_exact else [values.shape[0]]
        return self._by_couriers(reduction, values, sizes, terms.factor)

    def _by_couriers(
        self, reduction: KernelOptions, bucket: tf.Tensor, sizes: Sequence[int], factor: tf.Tensor
    ) -> Pending[tf.Tensor]:
        rank, size, group = int(self.rank), self.size, self._locality.group
        couriers, sources = self._locality.couriers(rank, size)
        shards = reduction.shard_bytes(sizes, size)
        carried = [
            length * (couriers[owner] == couriers[rank]) for owner, length in enumerate(shards)
        ]
        settings = reduction.settings(self._ledger.number, group.number if group else 0)
        settings += [rank, size, *couriers, *sizes]
        self._fixed_bytes += round(sum(shards) * 2 * (size - 1) / size)

        def on_own(name: str, *inputs: tf.Tensor, like: tf.TensorSpec) -> tf.Tensor:
            with on_host():
                return NativeOp(name, settings, inputs, [like]).run(self.transport.gate)[1]

        def within_host(
            name: str, alone: str, *inputs: tf.Tensor, like: tf.TensorSpec
        ) -> tf.Tensor:
            if not group:
                return on_own(alone, *inputs, like=like)
            return self.transport.run_native(NativeOp(name, settings, inputs, [like]))[0]

        def send_back(parts: tf.Tensor) -> Pending[tf.Tensor]:
            # With one rank to a host, each carries every shard, and so all need the same sum.
            copies = len(sources) if self._locality.hosts else 1
            total = on_own(
                "Sum", parts, tf.constant(copies, tf.int64), like=_bytes(copies * shards[rank])
            )
            if not self._locality.hosts:
                return self._send_parts("allgather", total, shards, sum(carried))
            lengths = [shards[rank] * (member in sources) for member in range(size)]
            return self._send_parts("alltoall", total, lengths, sum(carried))

        def unload(cargo: tf.Tensor) -> tf.Tensor:
            # If the ranks disagree, the cargo is their answer of zeros, and has another length.
            like = tf.TensorSpec(bucket.shape, bucket.dtype)
            return within_host("Gather", "Decode", self.confirm(cargo), bucket, like=like)

        cargo = within_host("Scatter", "Encode", factor, bucket, like=_bytes(sum(carried)))
        there = self._send_parts("alltoall", cargo, carried, len(sources) * shards[rank])
        return there.followed_by(send_back).then(unload)

    def _send_parts(
        self, collective: Collective, vector: tf.Tensor, lengths: Sequence[int], incoming: int
    ) -> Pending[tf.Tensor]:
        message = Message(collective, f"{next(self._keys)}_parts", splits=tuple(lengths))
        return self._start(message, [vector], 0, tf.TensorShape([incoming]))


def _bytes(count: int) -> tf.TensorSpec:
    return tf.TensorSpec([count], tf.uint8)
