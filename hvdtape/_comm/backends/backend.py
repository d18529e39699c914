"""The interface of a backend. It makes a wire for each call, and nothing above asks which it is."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.engines.protocol import Engine
from hvdtape._comm.transport import Checks, GraphTransport, Transport
from hvdtape._comm.wire import Wire
from hvdtape._compat.checks import require
from hvdtape._compat.placement import on_host
from hvdtape._compat.traces import Traces
from hvdtape._native.group import NativeGroup
from hvdtape._native.ledger import Ledger

Booked: TypeAlias = tf.Tensor | tf.Operation | None


class Backend:
    """Sends by an engine's own collectives. This base class serves a `tf.distribute` strategy."""

    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self.engine = engine
        """The engine that carries headers and notes."""
        self.ledger = ledger
        self.traces = Traces(capacity=512)

    def wire(self, prefix: str) -> Wire:
        """Returns the wire for a call that the members have agreed on. Its keys begin with
        `prefix`."""
        return self.wire_over(self.direct_transport(), prefix)

    def direct_transport(self) -> Transport:
        return Transport(self.engine)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return Wire(transport, prefix, self.ledger, self.traces)

    def compiles_calls(self) -> bool:
        """Whether a dense reduction that is traced now can be a part of its XLA program."""
        return False

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """Raises unless `condition` holds, which is equal on all members. Returns the ops to wait
        for."""
        return require(condition, message, ValueError)

    @contextlib.contextmanager
    def is_cycle_ending(self, counter: tf.Variable, period: int) -> Iterator[tf.Tensor]:
        """Yields whether the counter's next value is a multiple of `period`. The body must add 1 to
        it."""
        yield (counter + 1) % period == 0

    def settle(self) -> None:
        """Waits for all that has been started, and raises unless it has arrived whole."""

    def close(self) -> None:
        self.traces.clear()


class ProcessBackend(Backend, abc.ABC):
    """A backend between a launcher's processes. Each of its calls starts with a header."""

    description: str
    """The name that `hvdtape doctor` shows."""
    groups: Sequence[NativeGroup] = ()
    """The groups in host memory that it owns."""

    @property
    def on_host(self) -> "ProcessBackend":
        """The backend to use for a call whose tensors are to stay in host memory."""
        return self

    @abc.abstractmethod
    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        """Returns the transport for a graph's header, and for its messages in host memory."""

    def checked_wire(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> Wire:
        """Returns the wire for a call in a graph, which first has the ranks compare their
        headers."""
        return self.wire_over(self.graph_transport(checks, call, inputs), call.key)

    def take_part(self, call: Call, own_keys: bool, send: Callable[[Call, Wire], None]) -> None:
        """Takes part in a call on a rank that has joined. `send` sends values that change no
        result."""
        send(call, wire := self.wire(call.key if own_keys else call.slug))
        self.seal(wire.transport.received())

    def seal(self, received: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Guards an elastic job against a partial sum. The returned tensors exist only if the
        collective was whole on every member."""
        return []

    def keep_books(self, add_ops: Callable[[], Booked]) -> Booked:
        """Adds bookkeeping ops on the host, which read none of a step's tensors. Returns their last
        op."""
        with on_host():
            return add_ops()

    def find_failure(self) -> str | None:
        """Describes a failure in the background, or returns None. Any thread may call it."""
        return None

    def set_interruptible(self, interruptible: bool) -> None:
        """Says whether SIGINT is to end a wait."""
        for group in self.groups:
            group.set_interruptible(interruptible)

    def leave(self) -> None:
        """Fails the current collective and all later ones. Any thread may call it."""
        for group in self.groups:
            group.leave()

    def close(self) -> None:
        for group in self.groups:
            group.close()
        super().close()
