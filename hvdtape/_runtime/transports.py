"""The ways in which the messages of one call reach an engine."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._engines.protocol import Engine, ProcessEngine
from hvdtape._errors import is_horovod_style
from hvdtape._log import logger
from hvdtape._placement import GPU, HOST, current_device, on_host
from hvdtape._runtime.background import Background
from hvdtape._runtime.calls import Call
from hvdtape._runtime.headers import Headers
from hvdtape._runtime.messages import EarlyMessage, Message
from hvdtape._runtime.order import Order
from hvdtape._runtime.progress import Progress
from hvdtape._runtime.python_ops import python_op
from hvdtape._runtime.stopwatch import now_in_graph

_Send = Callable[..., tf.Tensor]


class Transport:
    """Sends at once. The members have agreed already, or cannot disagree."""

    def __init__(self, engine: Engine, has_graph_ops: bool = True) -> None:
        self._engine = engine
        self._has_graph_ops = has_graph_ops

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        """`early` lets it leave before the ranks have agreed. Its result then needs `confirm`."""
        send = functools.partial(message.send, self._engine)
        direct = self._has_graph_ops or tf.executing_eagerly()
        return send(*inputs) if direct else _in_python(send, inputs, message.key)

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor, once the ranks are known to agree."""
        return tensor


class Checks(NamedTuple):
    """The parts of a communicator that check and watch a call."""

    engine: ProcessEngine
    headers: Headers
    order: Order
    progress: Progress
    background: Background


class PythonTransport(Transport):
    """For a graph on an engine that blocks. The header goes in the first message's op."""

    def __init__(self, checks: Checks, call: Call) -> None:
        super().__init__(checks.engine)
        self._checks = checks
        self._call = call
        self._sent: list[tf.Tensor] = []
        self._gate = checks.order.enter()

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        return self._add(functools.partial(message.send, self._engine), inputs, message.key)

    def end(self, inputs: Sequence[tf.Tensor], received: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns what the call's end must wait for."""
        return (
            self._sent[-1] if self._sent else self._add(lambda zero: zero, [self._gate], "header")
        )

    def _add(self, send: _Send, inputs: Sequence[tf.Tensor], name: str) -> tf.Tensor:
        checks, call, is_first = self._checks, self._call, not self._sent

        def run(*values: tf.Tensor) -> tf.Tensor:
            with checks.progress.waiting(call.name, begins=is_first):
                if is_first:
                    checks.headers.agree(call, own_keys=True, eager=False)
                    log_call(call)
                return send(*values)

        with tf.control_dependencies(self._sent[-1:] or [self._gate]):
            self._sent.append(_in_python(run, inputs, name, is_first and is_horovod_style()))
        return self._sent[-1]


class KeyedTransport(Transport):
    """For a graph on Horovod. Early messages leave together with the header, in one round.

    Their keys hold the call's digest, so they can meet only those of the same call.
    """

    def __init__(self, checks: Checks, call: Call) -> None:
        super().__init__(checks.engine)
        self._checks = checks
        self._call = call
        self._early: list[EarlyMessage] = []
        self._gate = checks.order.enter()
        # Fixed now, because the ranks that answer an early message must use the same kind.
        device = current_device()
        self._device = device if "CPU" in device or checks.engine.has_nccl else HOST
        self._first_input: list[tf.Tensor] = []
        self._agreed: tf.Tensor | None = None

    def send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        tensor, *counts = inputs
        device = HOST if message.on_host else self._device
        self._first_input = self._first_input or [tensor]
        if early and self._agreed is None and tensor.shape.is_fully_defined():
            host_or_gpu = GPU if "GPU" in device else HOST
            shape = tensor.shape.as_list()
            self._early.append(EarlyMessage(message, tensor.dtype.name, shape, host_or_gpu))
            gate = self._gate
        else:
            gate = self._agreement()
        with tf.device(device):
            # An axis is read on the host, so this neither copies nor touches the device. It also
            # keeps the graph optimizer from folding Horovod's ops, which look pure to it.
            gated = tf.squeeze(tf.expand_dims(tensor, gate), [0])
            return message.send(self._engine, gated, *counts)

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([self._agreement()]):
            return tf.identity(tensor)

    def end(self, inputs: Sequence[tf.Tensor], received: Sequence[tf.Tensor]) -> tf.Operation:
        """Returns what the call's end must wait for."""
        agreed, progress = self._agreement(), self._checks.progress
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies([t for t in inputs if getattr(t, "graph", None) is graph]):
            waiting = now_in_graph()
        with tf.control_dependencies([agreed, *received]):
            progress.stopwatch.add_in_graph(self._call.name, self._began, waiting, now_in_graph())
            return progress.end_in_graph(self._lock)

    def _agreement(self) -> tf.Tensor:
        """An int32 zero that exists once the ranks have agreed. No early message may follow."""
        if self._agreed is None:
            checks, call = self._checks, self._call
            # A step that fails before it has anything to send, as its data ends, sends no header.
            with on_host(), tf.control_dependencies(self._first_input):
                ready = tf.identity(self._gate)
            with tf.control_dependencies([ready]):
                self._lock = checks.progress.begin_in_graph(call.name)
                self._began = now_in_graph()
            early = self._early

            def resolve() -> None:
                checks.headers.resolve(call, early, eager=False)

            differ = checks.headers.differ_in_graph(call, ready)
            self._agreed = checks.background.run_if(differ, resolve)
            if logger.isEnabledFor(logging.DEBUG):
                with on_host(), tf.control_dependencies([self._agreed]):
                    tf.py_function(functools.partial(log_call, call), [], [])
        return self._agreed


def log_call(call: Call) -> None:
    logger.debug("%s of %d tensors %s", call.name, len(call.tensors), call.settings)


def _in_python(
    send: _Send, inputs: Sequence[tf.Tensor], name: str, horovod_style: bool = False
) -> tf.Tensor:
    with tf.device(HOST):
        dtypes = [inputs[0].dtype]
        return python_op(lambda *values: [send(*values)], inputs, dtypes, horovod_style, name)[0]
