"""NCCL, called from the native library. Another backend carries the headers, on the host."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._base.ops import Sum
from hvdtape._base.placement import current_device, on_host, outside_xla, will_be_split
from hvdtape._communicator.backends.backend import ProcessBackend
from hvdtape._communicator.backends.nccl_transports import (
    Link,
    NcclGraphTransport,
    NcclProgramTransport,
    NcclTransport,
)
from hvdtape._communicator.calls import Call
from hvdtape._communicator.gpus import Gpu
from hvdtape._communicator.locality import Exchange
from hvdtape._communicator.programs import ProgramCall
from hvdtape._communicator.transport import Checks, GraphTransport, Transport
from hvdtape._communicator.wire import Pacing, Wire
from hvdtape._native import nccl, ops
from hvdtape._native.ledger import Cost


class NcclBackend(ProcessBackend):
    def __init__(self, host: ProcessBackend, gpu: Gpu, is_elastic: bool) -> None:
        super().__init__(host.engine, host.ledger)
        self.device = gpu.device
        with _as_op_errors():
            version = nccl.load(gpu.ordinal)
        self.description = f"hvdtape's own NCCL {version}; headers through {host.description}"
        self._host, self._is_elastic = host, is_elastic
        rank, size = int(host.engine.rank), host.engine.size
        self._group = nccl.NcclGroup(host.ledger.number, rank, size, may_abort=is_elastic)
        self._link = Link(self._group.number, gpu.device)

    def connect(self, exchange: Exchange) -> None:
        with _as_op_errors():
            own = nccl.make_id() if self.engine.rank == 0 else None
            self._group.connect(exchange("the start of NCCL", own)[0])

    @property
    def on_host(self) -> ProcessBackend:
        return self._host

    def direct_transport(self) -> Transport:
        return NcclTransport(self._link, self._host.direct_transport())

    def program_transport(
        self, call: ProgramCall, inputs: Sequence[tf.Tensor] = ()
    ) -> NcclProgramTransport:
        return NcclProgramTransport(self._link, self._host.direct_transport(), call, inputs)

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        # Its ops would wait for inputs that are on the GPU, so it is given none.
        return self._host.graph_transport(checks, call, ())

    def checked_wire(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> Wire:
        transport: Transport
        if call.is_static and self.compiles_calls():
            transport = self.program_transport(ProgramCall(self, checks, call), inputs)
        else:
            transport = NcclGraphTransport(self._link, self.graph_transport(checks, call, inputs))
        return self.wire_over(transport, call.key)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return NcclWire(transport, prefix, self.ledger, self.traces)

    def compiles_calls(self) -> bool:
        if not will_be_split():
            return False
        spec, own = map(tf.DeviceSpec.from_string, (current_device(), self.device))
        return (spec.device_type, spec.device_index or 0) == (own.device_type, own.device_index)

    def announce(self, checks: Checks, call: Call, cost: Cost) -> tf.Tensor:
        header = self.graph_transport(checks, call, ())
        token = header.agreement(())
        header.end((), cost)
        with outside_xla():
            return self._link.relay(token)

    def conclude(self, checks: Checks, token: tf.Tensor, launched: tf.Operation) -> None:
        with outside_xla(), tf.control_dependencies([launched]):
            token = self._link.relay(token)
        with on_host(), tf.control_dependencies(self.seal([self._link.relay_to_host(token)])):
            checks.order.pass_on(token)

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """In a program it raises at a later call, since the host would have to wait for it."""
        if not self.compiles_calls():
            return super().require(condition, message)
        self.program_transport(ProgramCall(self)).check(~condition, self.ledger.index(message))
        return []

    def seal(self, received: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """A rank that aborts passes on garbage, which the others' kernels take for its terms. So
        each waits for its GPU, and says on the host that it has not aborted."""
        if not (self._is_elastic and received):
            return []
        with on_host():
            (settled,) = ops.run("Settle", received[0], [self._group.number])
            return [self.engine.allreduce(settled[None], "hvdtape_seal", Sum, 1)]

    def relay(self, token: tf.Tensor) -> tf.Tensor:
        with outside_xla():
            return self._link.relay(token)

    def settle(self) -> None:
        with _as_op_errors():
            self._group.settle()

    def find_failure(self) -> str | None:
        try:
            self._group.check()
        except OSError as error:
            return str(error)
        return None

    def set_interruptible(self, interruptible: bool) -> None:
        self._host.set_interruptible(interruptible)

    def leave(self) -> None:
        self._group.abort()
        self._host.leave()

    def close(self) -> None:
        self._group.close()
        self._host.close()
        super().close()


class NcclWire(Wire):
    # A wave costs one launch. Awaiting one holds up the backward pass if the link is slow, so that
    # is done only to save much memory.
    pacing = Pacing(
        most_waves=32, waves_under_way=2, bytes_under_way=128 << 20, closes_buckets=True
    )

    @property
    def sums_float16(self) -> bool:
        return True

    @property
    def prefers_allreduce(self) -> bool:
        return True

    @property
    def _most_uncounted_bytes(self) -> float:
        return -1  # NCCL must be told every length.


@contextlib.contextmanager
def _as_op_errors() -> Iterator[None]:
    """As the same failure is raised in a step, and as an elastic job catches it."""
    try:
        yield
    except OSError as error:
        raise tf.errors.UnknownError(None, None, str(error)) from None
