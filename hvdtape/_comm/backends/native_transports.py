"""Sends a call by the native library's ops for host memory, in a graph or in an XLA program."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.backends.compiling import ProgramTransport
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.native import NativeEngine
from hvdtape._comm.messages import Message
from hvdtape._comm.programs import ProgramCall
from hvdtape._comm.transport import Checks, GraphTransport
from hvdtape._compat.placement import on_host
from hvdtape._native import ops
from hvdtape._native.ledger import Cost


class TokenTransport(GraphTransport):
    """Keeps native ops in order, by passing each the token that the one before returned."""

    def __init__(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> None:
        super().__init__(checks, call, inputs)
        self._token: tf.Tensor | None = None

    def agreement(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        """Compares the headers in one op. If they differ, that calls `Headers.review`."""
        if self._token is None:
            settings = self._checks.headers.agreement_settings(self._call)
            with on_host(), tf.control_dependencies(ready):
                agreed = ops.run("Agree", self._checks.order.token(), settings, (), [ops.TICKET])
            self._token, self._ticket = agreed
        return self._token

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        token, ledger = self.agreement(self._inputs), self._checks.ledger
        with on_host(), tf.control_dependencies(after):
            self._checks.order.pass_on(ledger.end_call(token, self._ticket, cost))

    def received(self) -> list[tf.Tensor]:
        return []  # The token already depends on all that was received.

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        with tf.control_dependencies([token := self.agreement(self._inputs)]):
            result = message.send(self.engine, *inputs)
        with on_host(), tf.control_dependencies([result]):
            self._token = tf.identity(token)
        return result

    def _run_native(self, op: ops.NativeOp) -> list[tf.Tensor]:
        with on_host():
            self._token, *results = op.run(self.agreement(op.inputs))
        return results


class NativeProgramTransport(ProgramTransport):
    engine: NativeEngine

    def __init__(self, engine: NativeEngine, ledger: int, call: ProgramCall) -> None:
        super().__init__(engine)
        self.call, self._settings = call, [ledger, engine.group.number]

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        """As `Message.send`, for results whose shapes must be known now."""
        (tensor,), engine = inputs, self.engine
        if message.collective == "allreduce":
            return self.call.add(engine.allreduce_op(tensor, message.op, message.divisor))[0]
        if message.collective == "reducescatter":
            parts = self._send(message._replace(collective="alltoall"), inputs, early)
            return tf.add_n(tf.split(parts, engine.size))
        if tensor.dtype == tf.float16:  # On a CPU, XLA would widen it for a custom call.
            return tf.bitcast(
                self._send(message, [tf.bitcast(tensor, tf.int16)], early), tf.float16
            )
        name, shape, sent = "Allgather", tensor.shape, [tensor]
        if message.collective == "allgather":
            shape = [sum(message.splits) or shape[0] * engine.size, *shape[1:]]
        elif message.collective == "alltoall":
            each = shape.num_elements() * tensor.dtype.size // engine.size
            name, sent = "Alltoall", [tensor, tf.constant([each] * engine.size, tf.int64)]
        elif engine.rank != message.root:
            sent = [tf.zeros([0], tensor.dtype)]
        result = tf.TensorSpec(shape, tensor.dtype)
        return self.call.add(ops.NativeOp(name, self._settings, sent, [result]))[0]
