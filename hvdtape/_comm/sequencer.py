"""Keeps a graph's calls in the order in which they were written, on every rank."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.host import HostVariable
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import on_host

CLOSED = (
    "This was set up before hvd.shutdown(), or for a process set that was removed, and can no "
    "longer reach its ranks. Make the tf.function again."
)


class CallSequencer:
    """Chains calls through a variable, whose uses TensorFlow keeps in program order. Each call
    reads it first, and writes it last.

    TensorFlow keeps no such order in the backward pass of a `tf.function`, so each read also
    depends on the graph's last write.
    """

    def __init__(self) -> None:
        self._closed = HostVariable(np.array(0, np.int32))
        self.is_closed = False

    def enter(self) -> tf.Tensor:
        """Returns an int32 zero that exists once the previous call has ended.

        The assertion in it also waits for the user's earlier assertions, so a step that fails on
        one of those has sent nothing.
        """
        with on_host():
            closed = self.token()
            is_open = tf.raw_ops.Assert(condition=tf.equal(closed, 0), data=[CLOSED])
            with tf.control_dependencies([is_open]):
                return tf.identity(closed)

    def leave(self, after: Sequence[tf.Tensor | tf.Operation]) -> None:
        with on_host(), tf.control_dependencies(after):
            self.pass_on(0)

    def token(self) -> tf.Tensor:
        """As `enter`, but with no assertion, since a native op knows when its group is closed."""
        with tf.control_dependencies(self._last_write()):
            return self._closed.in_graph.read_value()

    def pass_on(self, token: tf.Tensor | int) -> None:
        """As `leave`, after the op that gave this token."""
        self._last_write()[:] = [self._closed.in_graph.assign_add(token, read_value=False)]

    def _last_write(self) -> list[tf.Operation]:
        """Returns a list of one op or none, which the graph that is being traced keeps."""
        graph = tf.compat.v1.get_default_graph()
        if not getattr(graph, "name", "").startswith("__backward_"):
            return []
        graph.hvdtape_last_writes = getattr(graph, "hvdtape_last_writes", {})
        return graph.hvdtape_last_writes.setdefault(self, [])

    def forget_traces(self) -> None:
        """Has every `tf.function` that holds a call traced again at its next use."""
        if self._closed.is_in_graph:
            tf_compat.forget_traces_that_use(self._closed.in_graph.handle)

    def close(self) -> None:
        self.is_closed = True
        self._closed.write(np.array(1, np.int32))
