"""Ranks that are all on one host, and reduce in its memory."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm import ownership
from hvdtape._comm.backends.native import NativeBackend, NativeWire
from hvdtape._comm.ownership import Part, Wholes
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.transport import Transport
from hvdtape._comm.wire import Pacing, Wire, reducible
from hvdtape._native.ops import NativeOp


class SharedMemoryBackend(NativeBackend):
    description = "shared memory alone"

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return SharedMemoryWire(transport, prefix, self)


class SharedMemoryWire(NativeWire):
    # With one wave in flight, a step can apply and free gradients before it has them all.
    pacing = Pacing(most_waves=32, least_wave_bytes=16 << 20, waves_under_way=1)

    def share(
        self, parts: Sequence[Part], own: Sequence[tf.Tensor], dtype: tf.DType
    ) -> Pending[Wholes]:
        wide = reducible(dtype)  # XLA's custom calls take no 16-bit floats.
        awaited = ownership.awaited_by(int(self.rank), parts)
        op = NativeOp(
            "Share",
            [self._ledger.number, self._group, *self._describe(parts, awaited, wide)],
            [tf.cast(values, wide) for values in own],
            [tf.TensorSpec([sum(piece.size for piece in row)], wide) for row in awaited.values()],
        )
        size = sum(part.size for part in parts if part.owner == self.rank)
        self._fixed_bytes += size * wide.size * (self.size - 1)
        pairs = zip(awaited, self.transport.run_native(op), strict=True)
        return finished({number: tf.cast(whole, dtype) for number, whole in pairs})
