"""MPI, on host memory. Its calls block, so in a graph each message is a Python op."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.calls import Call
from hvdtape._comm.headers import log_call
from hvdtape._comm.messages import Message
from hvdtape._comm.python_ops import message_op
from hvdtape._comm.transport import Checks, GraphTransport, HostCollective, Transport
from hvdtape._compat.errors import is_horovod_style
from hvdtape._compat.placement import on_host
from hvdtape._native.ledger import Cost


class MpiBackend(ProcessBackend):
    description = "MPI"

    def direct_transport(self) -> Transport:
        return Transport(self.engine, has_graph_ops=False)

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        return _PythonTransport(checks, call, inputs)


class _PythonTransport(GraphTransport):
    """Sends each message from a Python op. The first of them also sends the header."""

    def __init__(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> None:
        super().__init__(checks, call, inputs)
        self._sent: list[tf.Tensor] = []
        self.gate = checks.order.enter()

    def agreement(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        with on_host(), tf.control_dependencies(ready):
            if not self._sent:
                return self._add(lambda zero: zero, [self.gate], "header")
            with tf.control_dependencies(self._sent[-1:]):
                return tf.identity(self.gate)

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        with on_host(), tf.control_dependencies(after):
            self._checks.order.pass_on(self._checks.ledger.end_call(self.agreement(()), 0, cost))

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        return self._add(functools.partial(message.send, self.engine), inputs, message.key)

    def _among_host(
        self, collective: HostCollective, ready: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        ledger = self._checks.ledger
        with on_host(), tf.control_dependencies(ready):
            token, ticket, _ = ledger.begin(self.agreement(()), self._call.name)
            token, *results = collective(token)
            self._sent.append(ledger.end_wait(token, ticket))
        return results

    def _add(
        self, send: Callable[..., tf.Tensor], inputs: Sequence[tf.Tensor], name: str
    ) -> tf.Tensor:
        checks, call, is_first = self._checks, self._call, not self._sent

        def run(*values: tf.Tensor) -> tf.Tensor:
            with checks.ledger.waiting(call.name, begins=is_first):
                if is_first:
                    checks.headers.agree(call, own_keys=True, eager=False)
                    log_call(call)
                return send(*values)

        with tf.control_dependencies(self._sent[-1:] or [self.gate]):
            self._sent.append(message_op(run, inputs, name, is_first and is_horovod_style()))
        return self._sent[-1]
