"""Pieces of a graph that stay on the host, and cost a step next to nothing."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.errors import is_horovod_style, use_horovod_style
from hvdtape._compat.placement import HOST, outside_xla
from hvdtape._compat.traces import Traced, call_as_op, trace


class HostVariable:
    """A variable that is created only when a graph first needs it. Creating any tensor initializes
    the devices, after which a user can no longer configure the GPUs."""

    def __init__(self, value: np.ndarray) -> None:
        self._value = value

    @functools.cached_property
    def in_graph(self) -> tf.Variable:
        return tf_compat.plain_variable(self._value, HOST)

    @property
    def is_in_graph(self) -> bool:
        return "in_graph" in vars(self)

    def read(self) -> np.ndarray:
        if not self.is_in_graph:
            return self._value
        with tf.init_scope(), tf.device(HOST):  # Otherwise the read passes through a GPU.
            return np.asarray(self.in_graph.numpy())

    def write(self, value: np.ndarray) -> None:
        self._value = value
        if self.is_in_graph:
            with tf.init_scope(), tf.device(HOST):
                self.in_graph.assign(value, read_value=False)


def branch(
    predicate: tf.Tensor, then: Traced, otherwise: Traced, inputs: Sequence[tf.Tensor]
) -> tf.Tensor:
    """A conditional with one result, as a single op.

    `tf.cond` would trace both branches anew, and slow down the executor of the whole graph.
    """
    for function in (then, otherwise):
        function.add_to_graph()
    has_effects = any(tensor.dtype == tf.resource for tensor in inputs)
    (result,) = (tf.raw_ops.If if has_effects else tf.raw_ops.StatelessIf)(
        cond=predicate,
        input=inputs,
        Tout=[then.output_dtypes],
        then_branch=then,
        else_branch=otherwise,
    )
    return result


def trace_bookkeeping(add_ops: Callable[[], object]) -> Traced:
    """Traces host ops that have no result into a function, for `call_from`."""
    horovod_style = is_horovod_style()

    def hvdtape_bookkeeping() -> None:
        if horovod_style:
            use_horovod_style()
        add_ops()

    return trace(hvdtape_bookkeeping, [], attributes=tf_compat.NOT_INLINED)


def call_from(device: str, function: Traced) -> tf.Operation:
    """Runs a function of host ops as if it were one op on the device.

    A graph's results wait for all its stateful ops, and each edge between the host and a GPU waits
    for the GPU's stream. Without this, a step could not return before the GPU had finished it.
    """
    # This keeps its Python ops alive.
    tf.compat.v1.add_to_collection("hvdtape_originals", function)
    with outside_xla(), tf.device(device):
        return call_as_op(function)
