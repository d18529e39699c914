"""Horovod, whose collectives are graph ops that match by key. It may have NCCL of its own."""

import functools
import logging
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.horovod import HorovodEngine
from hvdtape._comm.headers import log_call
from hvdtape._comm.messages import EarlyMessage, Message
from hvdtape._comm.transport import Checks, GraphTransport
from hvdtape._compat.log import logger
from hvdtape._compat.ops import Sum
from hvdtape._compat.placement import GPU, HOST, current_device, on_host
from hvdtape._native.ledger import Cost
from hvdtape._native.ops import NativeOp


class HorovodBackend(ProcessBackend):
    engine: HorovodEngine
    description = "Horovod"

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        return _KeyedTransport(checks, call, inputs, self.engine.has_nccl)


class ElasticHorovodOnGpus(HorovodBackend):
    def seal(self, received: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sends one more message on the host, which fails if a worker was lost. Horovod then aborts
        NCCL, and returns the partial sum with no error."""
        with on_host(), tf.control_dependencies(received):
            return [self.engine.allreduce(tf.identity([0]), "hvdtape_seal", Sum, 1)]


class _KeyedTransport(GraphTransport):
    """Sends a call's first messages together with its header, which saves a round trip.

    The keys of these early messages contain the call's digest, so they match only the same call.
    """

    def __init__(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor], has_nccl: bool
    ) -> None:
        super().__init__(checks, call, inputs)
        self._early: list[EarlyMessage] = []
        self.gate = checks.order.enter()
        # The device is fixed now, because a rank that answers an early message must use the same
        # kind.
        device = current_device()
        self._device = device if "CPU" in device or has_nccl else HOST
        self._first_input: list[tf.Tensor] = []
        self._agreed: tf.Tensor | None = None
        self._host_token: tf.Tensor | None = None

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        tensor, *counts = inputs
        device = HOST if message.on_host else self._device
        self._first_input = self._first_input or [tensor]
        if early and self._agreed is None and tensor.shape.is_fully_defined():
            host_or_gpu = GPU if "GPU" in device else HOST
            shape = tensor.shape.as_list()
            self._early.append(EarlyMessage(message, tensor.dtype.name, shape, host_or_gpu))
            gate = self.gate
        else:
            gate = self.agreement(())
        with tf.device(device):
            # This makes the message wait for `gate`, without a copy or a sync, since an axis is
            # read on the host. It also keeps Grappler from folding Horovod's ops, which look pure
            # to it.
            gated = tf.squeeze(tf.expand_dims(tensor, gate), [0])
            return message.send(self.engine, gated, *counts)

    def _run_native(self, op: NativeOp) -> list[tf.Tensor]:
        token = self.agreement(op.inputs) if self._host_token is None else self._host_token
        with on_host():
            self._host_token, *results = op.run(token)
        return results

    def confirm(self, tensor: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([self.agreement(())]):
            return tf.identity(tensor)

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        agreed, ledger = self.agreement(()), self._checks.ledger
        with on_host():
            with tf.control_dependencies(self._inputs):
                marked = ledger.mark_inputs_ready(self.gate, self._ticket)
            with tf.control_dependencies([agreed, *after]):
                ended = ledger.end_call(marked, self._ticket, cost)
            self._checks.order.pass_on(ended)

    def agreement(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        """Adds the ops that compare the headers. No early message can be sent after this."""
        if self._agreed is None:
            checks, call, early = self._checks, self._call, self._early

            def resolve() -> None:
                checks.headers.resolve(call, early, eager=False)

            with on_host(), tf.control_dependencies(self._first_input or ready):
                token = tf.identity(self.gate)
            differ, self._ticket = checks.headers.differ_in_graph(call, token)
            self._agreed = checks.background.run_if(differ, resolve)
            if logger.isEnabledFor(logging.DEBUG):
                with on_host(), tf.control_dependencies([self._agreed]):
                    tf.py_function(functools.partial(log_call, call), [], [])
        return self._agreed
