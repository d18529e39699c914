"""The ways in which the messages of one call reach an engine."""

import abc
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._base.errors import is_horovod_style
from hvdtape._base.log import logger
from hvdtape._base.placement import GPU, HOST, current_device, on_host
from hvdtape._communicator.background import Background
from hvdtape._communicator.calls import Call
from hvdtape._communicator.headers import Headers, log_call
from hvdtape._communicator.messages import EarlyMessage, Message
from hvdtape._communicator.order import Order
from hvdtape._communicator.python_ops import python_op
from hvdtape._engines.protocol import Engine
from hvdtape._native.group import Group
from hvdtape._native.ledger import Ledger

_Send = Callable[..., tf.Tensor]
HostCollective = Callable[[tf.Tensor | int], list[tf.Tensor]]
"""A native op that waits for this host's ranks. It takes a token, and its first result is one."""


class Transport:
    """Sends at once. The members have agreed already, or cannot disagree."""

    gate: tf.Tensor | int = 0
    """An int32 zero. In a graph, it exists once the call before has ended."""

    def __init__(self, engine: Engine, has_graph_ops: bool = True) -> None:
        self.engine = engine
        self._has_graph_ops = has_graph_ops

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        """`early` lets it leave before the ranks have agreed. Its result then needs `confirm`."""
        send = functools.partial(message.send, self.engine)
        direct = self._has_graph_ops or tf.executing_eagerly()
        return send(*inputs) if direct else _in_python(send, inputs, message.key)

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Runs it in its turn, and returns all but the token. If the header has yet to leave, that
        waits until the `ready` tensors exist."""
        with tf.device(HOST):
            return collective(0)[1:]

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor, once the ranks are known to agree."""
        return tensor


class Checks(NamedTuple):
    """The parts of a communicator that check and watch a call."""

    headers: Headers
    order: Order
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

    @abc.abstractmethod
    def end(
        self, received: Sequence[tf.Tensor], is_reduction: bool, bytes_sent: int | tf.Tensor
    ) -> None:
        """Counts the call once all has come, and then lets the next one begin."""


class SharedMemoryTransport(GraphTransport):
    """For ranks that are all on one host. Each op takes the token of the one before."""

    def __init__(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor], group: Group
    ) -> None:
        super().__init__(checks, call, inputs)
        self._group = group
        self._token: tf.Tensor | None = None

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        with tf.control_dependencies([token := self._turn(self._inputs)]):
            result = message.send(self.engine, *inputs)
        with on_host(), tf.control_dependencies([result]):
            self._token = tf.identity(token)
        return result

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with on_host():
            self._token, *results = collective(self._turn(ready))
        return results

    def end(
        self, received: Sequence[tf.Tensor], is_reduction: bool, bytes_sent: int | tf.Tensor
    ) -> None:
        token, ledger = self._turn(self._inputs), self._checks.ledger
        with on_host():
            self._checks.order.pass_on(
                ledger.end_call(token, self._ticket, is_reduction, bytes_sent)
            )

    def _turn(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        """A step that fails before it has those tensors sends no header."""
        if self._token is None:
            headers, order = self._checks.headers, self._checks.order
            with on_host(), tf.control_dependencies(ready):
                agreed = headers.agree_in_graph(self._call, self._group, order.token())
            self._token, self._ticket = agreed
        return self._token


class PythonTransport(GraphTransport):
    """For an engine that blocks. The header goes in the first message's op."""

    def __init__(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> None:
        super().__init__(checks, call, inputs)
        self._sent: list[tf.Tensor] = []
        self.gate = checks.order.enter()

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        return self._add(functools.partial(message.send, self.engine), inputs, message.key)

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        ledger = self._checks.ledger
        with on_host(), tf.control_dependencies(ready):
            with tf.control_dependencies([self._last_sent()]):
                token, ticket, _ = ledger.begin(self.gate, self._call.name)
            token, *results = collective(token)
            self._sent.append(ledger.end_wait(token, ticket))
        return results

    def end(
        self, received: Sequence[tf.Tensor], is_reduction: bool, bytes_sent: int | tf.Tensor
    ) -> None:
        with on_host(), tf.control_dependencies([self._last_sent()]):
            ended = self._checks.ledger.end_call(0, 0, is_reduction, bytes_sent)
            self._checks.order.pass_on(ended)

    def _last_sent(self) -> tf.Tensor:
        return self._sent[-1] if self._sent else self._add(lambda zero: zero, [self.gate], "header")

    def _add(self, send: _Send, inputs: Sequence[tf.Tensor], name: str) -> tf.Tensor:
        checks, call, is_first = self._checks, self._call, not self._sent

        def run(*values: tf.Tensor) -> tf.Tensor:
            with checks.ledger.waiting(call.name, begins=is_first):
                if is_first:
                    checks.headers.agree(call, own_keys=True, eager=False)
                    log_call(call)
                return send(*values)

        with tf.control_dependencies(self._sent[-1:] or [self.gate]):
            self._sent.append(_in_python(run, inputs, name, is_first and is_horovod_style()))
        return self._sent[-1]


class KeyedTransport(GraphTransport):
    """For Horovod. Early messages leave together with the header, in one round.

    Their keys hold the call's digest, so they can meet only those of the same call.
    """

    def __init__(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor], has_nccl: bool
    ) -> None:
        super().__init__(checks, call, inputs)
        self._early: list[EarlyMessage] = []
        self.gate = checks.order.enter()
        # Fixed now, because the ranks that answer an early message must use the same kind.
        device = current_device()
        self._device = device if "CPU" in device or has_nccl else HOST
        self._first_input: list[tf.Tensor] = []
        self._agreed: tf.Tensor | None = None
        self._host_token: tf.Tensor | None = None

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        tensor, *counts = inputs
        device = HOST if message.on_host else self._device
        self._first_input = self._first_input or [tensor]
        if early and self._agreed is None and tensor.shape.is_fully_defined():
            host_or_gpu = GPU if "GPU" in device else HOST
            shape = tensor.shape.as_list()
            self._early.append(EarlyMessage(message, tensor.dtype.name, shape, host_or_gpu))
            gate = self.gate
        else:
            gate = self._agreement()
        with tf.device(device):
            # An axis is read on the host, so this neither copies nor touches the device. It also
            # keeps the graph optimizer from folding Horovod's ops, which look pure to it.
            gated = tf.squeeze(tf.expand_dims(tensor, gate), [0])
            return message.send(self.engine, gated, *counts)

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._first_input = self._first_input or list(ready)
        token = self._agreement() if self._host_token is None else self._host_token
        with on_host():
            self._host_token, *results = collective(token)
        return results

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([self._agreement()]):
            return tf.identity(tensor)

    def end(
        self, received: Sequence[tf.Tensor], is_reduction: bool, bytes_sent: int | tf.Tensor
    ) -> None:
        agreed, ledger = self._agreement(), self._checks.ledger
        with on_host():
            with tf.control_dependencies(self._inputs):
                marked = ledger.mark_inputs_ready(self.gate, self._ticket)
            with tf.control_dependencies([agreed, *received]):
                ended = ledger.end_call(marked, self._ticket, is_reduction, bytes_sent)
            self._checks.order.pass_on(ended)

    def _agreement(self) -> tf.Tensor:
        """An int32 zero that exists once the ranks have agreed. No early message may follow."""
        if self._agreed is None:
            checks, call, early = self._checks, self._call, self._early

            def resolve() -> None:
                checks.headers.resolve(call, early, eager=False)

            # A step that fails before it has anything to send, as its data ends, sends no header.
            with on_host(), tf.control_dependencies(self._first_input):
                ready = tf.identity(self.gate)
            differ, self._ticket = checks.headers.differ_in_graph(call, ready)
            self._agreed = checks.background.run_if(differ, resolve)
            if logger.isEnabledFor(logging.DEBUG):
                with on_host(), tf.control_dependencies([self._agreed]):
                    tf.py_function(functools.partial(log_call, call), [], [])
        return self._agreed


def _in_python(
    send: _Send, inputs: Sequence[tf.Tensor], name: str, horovod_style: bool = False
) -> tf.Tensor:
    with tf.device(HOST):
        dtypes = [inputs[0].dtype]
        return python_op(lambda *values: [send(*values)], inputs, dtypes, horovod_style, name)[0]
