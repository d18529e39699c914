"""Keeps a backward pass from computing gradients long before they can be reduced and applied.

Stock Keras frees each gradient soon after it exists. With a collective in between, a graph would
run ahead and hold them all at once.
"""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import will_be_split

_REARRANGING = ("Cast", "Identity", "Reshape", "Transpose")


def deferrable_ops(gradients: Sequence[tf.Tensor]) -> list[tf.Operation | None]:
    """Returns the op that computes each gradient, or None if delaying it would delay other work.
    Call this before any other op reads the gradients."""
    if tf.executing_eagerly() or will_be_split():  # XLA orders its ops to save memory.
        return [None] * len(gradients)
    return list(map(_deferrable_op, gradients))


def defer(ops: Sequence[tf.Operation | None], until: tf.Tensor) -> None:
    for op in filter(None, ops):
        tf_compat.add_control_input(op, until.op)


def _deferrable_op(tensor: tf.Tensor) -> tf.Operation | None:
    is_own = getattr(tensor, "graph", None) is tf.compat.v1.get_default_graph()
    if not is_own or tf_compat.count_dependents(tensor):
        return None
    while tensor.op.type in _REARRANGING and tf_compat.count_dependents(tensor.op.inputs[0]) == 1:
        tensor = tensor.op.inputs[0]
    op, sizes = tensor.op, [value.shape.num_elements() for value in (tensor, *tensor.op.inputs)]
    if op.op_def.is_stateful or len(op.outputs) > 1 or len(op.inputs) < 2 or None in sizes:
        return None
    return op if sum(sizes[1:]) < sizes[0] else None
