"""MPI, called from the native library. A wave travels in the background, as on NCCL."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from hvdtape._comm.backends.native import Batch, NativeBackend, NativeWire
from hvdtape._comm.engines.mpi import allows_threads
from hvdtape._comm.locality import Locality
from hvdtape._comm.pending import Pending
from hvdtape._comm.transport import Transport
from hvdtape._comm.wire import Pacing, Wire
from hvdtape._native.ledger import Ledger
from hvdtape._native.mpi import MpiGroup
from hvdtape._native.ops import SLOTS, KernelOptions, NativeOp

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiBackend(NativeBackend):
    description = "MPI"

    def __init__(self, comm: "MPI.Intracomm", ledger: Ledger) -> None:
        self._mpi = MpiGroup(comm, allows_threads())
        super().__init__(self._mpi, ledger)
        self.hosts: Sequence[Sequence[int]] = ()
        self.slots = itertools.cycle(range(SLOTS))

    def use_hosts(self, locality: Locality) -> None:
        """From now on, the ranks of each host sum their values before one of them sends."""
        self.description, self.hosts = locality.describe("MPI"), locality.hosts
        self._mpi.set_couriers(locality.group, *locality.couriers(self._mpi.rank, self._mpi.size))
        self.groups = [self._mpi, *filter(None, [locality.group])]

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return MpiWire(transport, prefix, self)


class MpiWire(NativeWire):
    # Waiting for a wave holds up the backward pass, but then enough is queued to keep a link busy.
    pacing = Pacing(most_waves=32, waves_under_way=2, bytes_under_way=64 << 20)

    def __init__(self, transport: Transport, prefix: str, backend: MpiBackend) -> None:
        super().__init__(transport, prefix, backend)
        self._slots = backend.slots

    def _start_batch(self, batch: Batch) -> Pending[list[tf.Tensor]]:
        settings = batch.reduction.settings(self._ledger.number, self._group, next(self._slots))
        self.transport.run_native(NativeOp("Send", settings, [batch.factor, *batch.tensors]))
        return self._awaiting(NativeOp.overwriting("Receive", settings, tensors=batch.tensors))

    def _start_parts(
        self,
        reduction: KernelOptions,
        pieces: list[int],
        inputs: Sequence[tf.Tensor],
        results: Sequence[tf.TensorSpec],
    ) -> Pending[list[tf.Tensor]]:
        settings = reduction.settings(self._ledger.number, self._group, next(self._slots)) + pieces
        self.transport.run_native(NativeOp("Sendparts", settings, inputs))
        return self._awaiting(NativeOp("Receiveparts", settings, (), results))

    def _awaiting(self, op: NativeOp) -> Pending[list[tf.Tensor]]:
        return Pending(lambda: self.transport.run_native(op))
