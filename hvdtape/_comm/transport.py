"""A transport decides when a call's messages are sent, and orders them behind its header."""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.background import Background
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.protocol import Engine
from hvdtape._comm.headers import Headers
from hvdtape._comm.messages import Message
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.python_ops import message_op
from hvdtape._comm.sequencer import CallSequencer
from hvdtape._compat.placement import HOST, cut_after, outside_xla, will_be_split
from hvdtape._native.ledger import Cost, Ledger

HostCollective = Callable[[tf.Tensor | int], list[tf.Tensor]]
"""A native op over this host's ranks. It takes a token, and returns the next as its first
result."""


class Transport:
    """The base class sends at once. Its members have already agreed, or cannot disagree."""

    gate: tf.Tensor | int = 0
    """An int32 zero. In a graph, it is computed only after the previous call has ended."""

    def __init__(self, engine: Engine, has_graph_ops: bool = True) -> None:
        self.engine = engine
        self._has_graph_ops = has_graph_ops
        self._received: list[tf.Tensor] = []
        self._flushed = 0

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

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Runs a native collective in its turn, and returns its results without the token. If the
        header has not been sent yet, it is sent once the `ready` tensors exist."""
        results = self._among_host(collective, ready)
        self._received += results[:1]
        return results

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor, delayed until the ranks are known to agree."""
        return tensor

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
        send = functools.partial(message.send, self.engine)
        direct = self._has_graph_ops or tf.executing_eagerly()
        return send(*inputs) if direct else message_op(send, inputs, message.key)

    def _among_host(
        self, collective: HostCollective, ready: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        with tf.device(HOST):
            return collective(0)[1:]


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
