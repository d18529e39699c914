"""What a backend offers. It makes a wire for each call, and nothing above asks which it is."""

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
from hvdtape._native.ledger import Ledger

Booked: TypeAlias = tf.Tensor | tf.Operation | None


class Backend:
    """An engine's own collectives, as those of a strategy are."""

    def __init__(self, engine: Engine, ledger: Ledger) -> None:
        self.engine = engine
        """What carries headers and notes."""
        self.ledger = ledger
        self.traces = Traces(capacity=512)

    def wire(self, prefix: str) -> Wire:
        """For a call that the members have agreed on. `prefix` begins its messages' keys."""
        return self.wire_over(self.direct_transport(), prefix)

    def direct_transport(self) -> Transport:
        return Transport(self.engine)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return Wire(transport, prefix, self.ledger, self.traces)

    def compiles_calls(self) -> bool:
        """Whether a dense reduction that is traced now can be a part of its XLA program."""
        return False

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """Raises on every member, where all have the same condition. Returns what to wait for."""
        return require(condition, message, ValueError)

    @contextlib.contextmanager
    def is_cycle_ending(self, counter: tf.Variable, period: int) -> Iterator[tf.Tensor]:
        """Whether the next count is a multiple of `period`. The body must count once."""
        yield (counter + 1) % period == 0

    def settle(self) -> None:
        """Waits for all that has been started, and raises unless it has arrived whole."""

    def close(self) -> None:
        self.traces.clear()


class ProcessBackend(Backend, abc.ABC):
    """Between a launcher's processes, whose every call has a header."""

    description: str
    """For `hvdtape doctor`."""

    @property
    def on_host(self) -> "ProcessBackend":
        """For a call whose tensors are to stay in host memory."""
        return self

    @abc.abstractmethod
    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        """Of the headers, and of the messages in host memory."""

    def checked_wire(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> Wire:
        """For a call in a graph."""
        return self.wire_over(self.graph_transport(checks, call, inputs), call.key)

    def take_part(self, call: Call, own_keys: bool, send: Callable[[Call, Wire], None]) -> None:
        """For a rank that has joined. `send` makes a call with values that change no result."""
        send(call, wire := self.wire(call.key if own_keys else call.slug))
        self.seal(wire.transport.received())

    def seal(self, received: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """For a job that would go on without a lost rank. What this returns exists only if no
        member has been left with a partial sum."""
        return []

    def keep_books(self, add_ops: Callable[[], Booked]) -> Booked:
        """Adds ops on the host that read nothing of a step's. Returns what stands for their end."""
        with on_host():
            return add_ops()

    def find_failure(self) -> str | None:
        """For any thread. What has gone wrong in the background, if anything."""
        return None

    def set_interruptible(self, interruptible: bool) -> None:
        """Says whether SIGINT is to end a wait."""

    def leave(self) -> None:
        """For any thread. The collective under way, and all later ones, raise."""
