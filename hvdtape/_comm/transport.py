"""A transport decides when a call's messages are sent, and orders them behind its header."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.background import Background
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.protocol import Engine
from hvdtape._comm.headers import Headers
from hvdtape._comm.messages import Message
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.sequencer import CallSequencer
from hvdtape._compat.placement import HOST, cut_after, outside_xla, will_be_split
from hvdtape._native.ledger import Cost, Ledger
from hvdtape._native.ops import NativeOp


class Transport:
    """The base class sends at once. Its members have already agreed, or cannot disagree."""

    gate: tf.Tensor | int = 0
    """An int32 zero. In a graph, it is computed only after the previous call has ended."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._received: list[tf.Tensor] = []
        self._flushed = 0
        self.await_turn: Callable[[], None] = lambda: None
        """Runs before each op that sends or waits."""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the messages' ops are to be made."""
        return outside_xla()

    def start(
        self, message: Message, inputs: Sequence[tf.Tensor], early: bool
    ) -> Pending[tf.Tensor]:
        """Starts a message. An `early` one may leave before the ranks have agreed on the call, and
        its result must then pass through `confirm`."""
        self._received.append(self._send(message, inputs, early))
        return finished(self._received[-1])

    def flush(self) -> None:
        """Under XLA, ends the program here, so that the messages leave while the step goes on."""
        if will_be_split() and (messages := self._received[self._flushed :]):
            cut_after(messages)
        self._flushed = len(self._received)

    def run_native(self, op: NativeOp) -> list[tf.Tensor]:
        """Runs a native collective in its turn, and returns its results without the token."""
        results = self._run_native(op)
        self._received += results[:1]
        return results

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor, delayed until the ranks are known to agree."""
        return tensor

    def join_factor(self, ledger: Ledger) -> tf.Tensor | None:
        """Returns the factor that corrects a finished average for the ranks that have joined."""
        return ledger.join_factor(self.agreed())

    def agreed(self) -> Sequence[tf.Tensor | tf.Operation]:
        """Returns what an op must depend on to run after the ranks have agreed. No message may
        follow."""
        return []

    def received(self) -> list[tf.Tensor]:
        """Returns the tensors that the end of the call must wait for."""
        return self._received

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        """In a graph, counts the call once those tensors exist, and lets the next one begin."""

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        self.await_turn()
        return message.send(self.engine, *inputs)

    def _run_native(self, op: NativeOp) -> list[tf.Tensor]:
        self.await_turn()
        with tf.device(HOST):
            return op.run(0)[1:]


class Checks(NamedTuple):
    """The parts of a communicator that check and watch a call."""

    headers: Headers
    order: CallSequencer
    ledger: Ledger
    background: Background


class GraphTransport(Transport, abc.ABC):
    """The transport of one call in a graph, between a launcher's processes. It adds the header."""

    def __init__(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> None:
        super().__init__(checks.headers.engine)
        self._checks = checks
        self._call = call
        graph = tf.compat.v1.get_default_graph()
        self._inputs = [tensor for tensor in inputs if getattr(tensor, "graph", None) is graph]

    def agreed(self) -> Sequence[tf.Tensor | tf.Operation]:
        return [self.agreement(self._inputs)]

    @abc.abstractmethod
    def agreement(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns an int32 zero that is computed once the ranks have agreed.

        If the header has not been sent yet, it waits for the `ready` tensors. So a step that fails
        before it has anything to send, as when its data ends, sends no header.
        """
