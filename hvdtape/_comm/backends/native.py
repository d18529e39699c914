"""What the backends whose codecs are the native library's have in common."""

import tensorflow as tf

from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.payloads import Terms
from hvdtape._comm.wire import Wire
from hvdtape._native import ops
from hvdtape._native.group import Group


class GroupBackend(ProcessBackend):
    group: Group | None
    """The members on this host, if there are several and they share memory."""

    def set_interruptible(self, interruptible: bool) -> None:
        if self.group:
            self.group.set_interruptible(interruptible)

    def leave(self) -> None:
        if self.group:
            self.group.leave()

    def close(self) -> None:
        if self.group:
            self.group.close()
        super().close()


class NativeWire(Wire):
    def _reduction(
        self, encoding: ops.Encoding, dtype: tf.DType, terms: Terms
    ) -> ops.KernelOptions:
        salt = terms.number * self.size + int(self.rank)
        return ops.KernelOptions(encoding, dtype, terms.op, terms.divisor, salt)

    def _count_as_ring(self, tensor: tf.Tensor, reduction: ops.KernelOptions) -> None:
        self._count(tensor, 2 * (self.size - 1) / self.size, reduction.encoded_bytes)
