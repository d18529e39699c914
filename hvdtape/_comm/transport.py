"""When the messages of one call leave, and what keeps them behind the call's header."""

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
"""A native op that waits for this host's ranks. It takes a token, and its first result is one."""


class Transport:
    """Sends at once. The members have agreed already, or cannot disagree."""

    gate: tf.Tensor | int = 0
    """An int32 zero. In a graph, it exists once the call before has ended."""

    def __init__(self, engine: Engine, has_graph_ops: bool = True) -> None:
        self.engine = engine
        self._has_graph_ops = has_graph_ops
        self._received: list[tf.Tensor] = []
        self._flushed = 0

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """That of the messages' ops."""
        return outside_xla()

    def start(
        self, message: Message, inputs: Sequence[tf.Tensor], early: bool
    ) -> Pending[tf.Tensor]:
        """`early` lets it leave before the ranks have agreed. Its result then needs `confirm`."""
        self._received.append(self._send(message, inputs, early))
        return finished(self._received[-1])

    def flush(self) -> None:
        """Under XLA, lets what has been started leave while the step goes on."""
        if will_be_split() and (messages := self._received[self._flushed :]):
            cut_after(messages)
        self._flushed = len(self._received)

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Runs it in its turn, and returns all but the token. If the header has yet to leave, that
        waits until the `ready` tensors exist."""
        results = self._among_host(collective, ready)
        self._received += results[:1]
        return results

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor, once the ranks are known to agree."""
        return tensor

    def agreed(self) -> Sequence[tf.Tensor | tf.Operation]:
        """What an op must wait for, to run after the ranks have agreed. No message may follow."""
        return []

    def received(self) -> list[tf.Tensor]:
        """What the end of the call must wait for."""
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
    """Adds one call of a launcher's processes to a graph, with its header."""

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
        """An int32 zero that exists once the ranks have agreed.

        If the header has yet to leave, it waits for the `ready` tensors. So a step that fails
        before it has anything to send, as when its data ends, sends no header.
        """
