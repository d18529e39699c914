"""NCCL, called from the native library. Another backend carries the headers, on the host."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from hvdtape._comm.backends.backend import Booked, ProcessBackend
from hvdtape._comm.backends.compiling import CompilingBackend
from hvdtape._comm.backends.native import NativeBackend
from hvdtape._comm.backends.nccl_transports import (
    Link,
    NcclGraphTransport,
    NcclProgramTransport,
    NcclTransport,
)
from hvdtape._comm.calls import Call
from hvdtape._comm.consensus import Exchange
from hvdtape._comm.gpus import Gpu
from hvdtape._comm.host import call_from, trace_bookkeeping
from hvdtape._comm.programs import Epilogue, ProgramCall
from hvdtape._comm.transport import Checks, GraphTransport, Transport
from hvdtape._comm.weights import Weight, weigh
from hvdtape._comm.wire import Pacing, Wire
from hvdtape._compat.errors import is_horovod_style
from hvdtape._compat.log import logger
from hvdtape._compat.ops import Sum
from hvdtape._compat.placement import (
    current_device,
    is_in_control_flow,
    on_host,
    outside_xla,
    will_be_split,
)
from hvdtape._compat.traces import Traced
from hvdtape._native import nccl, ops
from hvdtape._native.ledger import Cost


class NcclBackend(CompilingBackend):
    def __init__(self, host: ProcessBackend, gpu: Gpu, is_elastic: bool) -> None:
        super().__init__(host.engine, host.ledger)
        self.device = gpu.device
        with _as_op_errors():
            version = nccl.load(gpu.ordinal)
        self.description = f"hvdtape's own NCCL {version}; headers through {host.description}"
        self._host, self._is_elastic = host, is_elastic
        self._functions = weakref.WeakValueDictionary[Hashable, Traced]()
        rank, size = int(host.engine.rank), host.engine.size
        self._group = nccl.NcclGroup(host.ledger.number, rank, size, may_abort=is_elastic)
        self._link = Link(self._group.number, gpu.device, itertools.cycle(range(ops.SLOTS)))

    def connect(self, exchange: Exchange) -> None:
        with _as_op_errors():
            own = nccl.make_id() if self.engine.rank == 0 else None
            self._group.connect(exchange("the start of NCCL", own)[0])

    @property
    def on_host(self) -> ProcessBackend:
        return self._host

    def direct_transport(self) -> Transport:
        return NcclTransport(self._link, self._host.direct_transport())

    @property
    def agrees_in_program(self) -> bool:
        return isinstance(self._host, NativeBackend)

    @property
    def launches_from_python(self) -> bool:
        return self.agrees_in_program and not self._is_elastic

    def program_transport(self, call: ProgramCall) -> NcclProgramTransport:
        return NcclProgramTransport(self._link, self._host.direct_transport(), call)

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        # The host's ops get no inputs, since they would have to wait for the GPU to compute them.
        return self._host.graph_transport(checks, call, ())

    def checked_wire(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> Wire:
        if not call.is_static:
            return self.wire_over(self._with_counts(checks, call), call.key)
        if self.compiles_calls():
            return super().checked_wire(checks, call, inputs)
        agree = functools.partial(self._agree, checks, call)
        conclude = functools.partial(self._conclude, checks)
        transport = NcclGraphTransport(self._link, self._host.direct_transport(), agree, conclude)
        return self.wire_over(transport, call.key)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return NcclWire(transport, prefix, self.ledger, self.traces)

    def compiles_calls(self) -> bool:
        if not will_be_split():
            return False
        spec, own = map(tf.DeviceSpec.from_string, (current_device(), self.device))
        return (spec.device_type, spec.device_index or 0) == (own.device_type, own.device_index)

    def announce(self, checks: Checks, call: Call | None) -> tuple[tf.Operation, Epilogue]:
        return self._agree(checks, call), lambda: self._conclude(checks, (), Cost(calls=0))

    def _agree(
        self, checks: Checks, call: Call | None, ready: Sequence[tf.Tensor] = ()
    ) -> tf.Operation:
        def agree() -> None:
            header = call and self.graph_transport(checks, call, ())
            with on_host():
                if header:
                    token = header.agreement(())
                else:
                    (token,) = ops.run("Expect", checks.order.token(), [self.ledger.number])
                # After NCCL has failed, no step may start, since it would spoil the weights.
                healthy = ops.run("Settle", token, [self._group.number, False])
            header.end(healthy, Cost(calls=0)) if header else checks.order.leave(healthy)

        key = (
            call and (call, call.labels, call.order),
            is_horovod_style(),
            logger.getEffectiveLevel(),
        )
        with tf.control_dependencies(ready):
            return self._call(key, agree)

    def _conclude(self, checks: Checks, after: Sequence[tf.Operation], cost: Cost) -> None:
        def count() -> None:
            with on_host():
                token = checks.order.token()
                with tf.control_dependencies(self.seal([token])):
                    checks.order.pass_on(self.ledger.end_call(token, 0, cost))

        with tf.control_dependencies(after):
            self._call(cost, count)

    def _call(self, key: Hashable, add_ops: Callable[[], None]) -> tf.Operation:
        """Adds the ops as one cached function, since a model's layers make many equal calls."""
        function = self._functions[key] = self._functions.get(key) or trace_bookkeeping(add_ops)
        return call_from(self.device, function)

    def _with_counts(self, checks: Checks, call: Call) -> Transport:
        """Returns the transport for a call whose lengths are known only at run time. The host must
        wait for the GPU to learn them, so its header need not run ahead."""
        host = self.graph_transport(checks, call, ())

        def conclude(after: Sequence[tf.Tensor], cost: Cost) -> None:
            host.end([*after, *self.seal(after)], cost)

        return NcclGraphTransport(self._link, host, host.agreement, conclude)

    def keep_books(self, add_ops: Callable[[], Booked]) -> Booked:
        return call_from(self.device, trace_bookkeeping(add_ops))

    @contextlib.contextmanager
    def is_cycle_ending(self, counter: tf.Variable, period: int) -> Iterator[tf.Tensor]:
        """Keeps a copy of the count on the host, which then need not wait for the GPU to read
        it."""
        if not self.compiles_calls() or (self.agrees_in_program and is_in_control_flow()):
            with super().is_cycle_ending(counter, period) as is_ending:
                yield is_ending
            return
        settings = [id(counter), period]
        with outside_xla(), tf.device(self.device):
            (phase,) = ops.run_on_device("Recall", 0, settings, [counter.read_value()])
            is_ending = phase == period - 1
        yield is_ending
        with outside_xla(), tf.device(self.device):
            ops.run_on_device("Note", phase, settings, [counter.read_value()])

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """In an XLA program, raises at a later call instead, so that the host need not wait for the
        GPU."""
        if not self.compiles_calls():
            return super().require(condition, message)
        call = ProgramCall(self)
        self.program_transport(call).check(~condition, self.ledger.index(message))
        call.end()
        return []

    def seal(self, received: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Has each rank wait for its GPU, and confirm on the host that it has not aborted. A rank
        that aborts sends garbage, which the others' kernels would add to their sums."""
        if not (self._is_elastic and received):
            return []
        with on_host(), tf.control_dependencies(received):
            (settled,) = ops.run("Settle", 0, [self._group.number, True])
            return [self.engine.allreduce(settled[None], "hvdtape_seal", Sum, 1)]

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
    # Each wave costs one launch. Waiting for a wave holds up the backward pass on a slow link, so a
    # step does that only when it saves much memory.
    pacing = Pacing(most_waves=32, waves_under_way=2, bytes_under_way=64 << 20, closes_buckets=True)

    @property
    def sums_float16(self) -> bool:
        return True

    @property
    def prefers_allreduce(self) -> bool:
        return True

    def weigh(self, tensor: tf.Tensor, weight: Weight | None) -> tf.Tensor:
        # Multiplying is faster on a GPU than asking the host whether it is needed.
        return weigh(tensor, weight and weight.factor)

    @property
    def _most_uncounted_bytes(self) -> float:
        return -1  # NCCL must be told every length.


@contextlib.contextmanager
def _as_op_errors() -> Iterator[None]:
    """Raises NCCL's failures as TensorFlow errors, as a step does, so that elastic jobs catch
    them."""
    try:
        yield
    except OSError as error:
        raise tf.errors.UnknownError(None, None, str(error)) from None
