"""Launches one XLA program, with the headers and the bookkeeping that its calls need."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.programs import Launch, is_in_program
from hvdtape._compat import tf_compat
from hvdtape._training.xla.copier import Copier
from hvdtape._training.xla.graphs import names_within
from hvdtape._training.xla.overlap import Stretch, plan_overlap, sent_in_waves


def marks_of(ops: Sequence[tf.Operation]) -> tuple[list[str], list[str]]:
    """Returns the names of the custom calls among the ops, and of those in functions that they
    call."""
    nested = [name for op in ops for name in names_within(op) if is_in_program(name)]
    return [op.name for op in ops if is_in_program(op.name)], nested


def compile_ops(
    copier: Copier,
    ops: Sequence[tf.Operation],
    outputs: Sequence[tf.Tensor],
    after: Sequence[tf.Operation],
) -> tf.Operation:
    """Copies the ops into a program, and returns the op that launches it."""
    marks, nested = marks_of(ops)
    stretches = [Stretch(list(ops))]
    if sent_in_waves(marks) and not nested:
        stretches = plan_overlap(ops)
        marks = [stretch.call.name for stretch in stretches if stretch.call]

    def program() -> tuple[list[tf.Tensor], tf.Operation]:
        old_values = [_hold(copier, handle) for handle in _written(ops)] if nested else []

        def hvdtape_segment() -> list[tf.Tensor]:
            for value in old_values:
                tf.compat.v1.get_default_graph().capture(value)
            inner = copier.nested()
            for stretch in stretches:
                inner.copy_stretch(stretch)
            return [inner.tensor(tensor) for tensor in outputs]

        return as_one_op(hvdtape_segment, jit_compile=True)

    # A device runs programs in the order of their launch, so that order must be the plan's.
    with tf.control_dependencies([*copier.controls(ops), *after]):
        results, call = Launch([*marks, *nested], not nested).add_to_graph(program)
    copier.record(ops, [call], outputs, results)
    return call


def as_one_op(
    body: Callable[[], list[tf.Tensor]], jit_compile: bool | None = None
) -> tuple[list[tf.Tensor], tf.Operation]:
    """Runs `body` as one op, on which others can wait even if it has no result."""

    def with_token() -> list[tf.Tensor]:
        return [*body(), tf.constant(0.0)]

    with_token.__name__ = body.__name__.strip("<>")
    *results, token = tf.function(with_token, autograph=False, jit_compile=jit_compile)()
    return results, token.op


def _written(ops: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """Returns the handles of the graph's variables that the ops may change."""
    members, handles = set(ops), (t for t in ops[0].graph.inputs if t.dtype == tf.resource)
    return [
        handle
        for handle in handles
        if any(op in members and tf_compat.writes(op, handle) for op in handle.consumers())
    ]


def _hold(copier: Copier, original: tf.Tensor) -> tf.Tensor:
    """Returns a variable's value, in the variable's own memory. While that has a second reader,
    XLA writes the new value elsewhere, and so a program that fails changes nothing."""
    handle = copier.tensor(original)
    # The body of a loop that is cut has been read back without its variables' types.
    dtype = tf_compat.variable_spec(handle if tf.is_symbolic_tensor(handle) else original).dtype
    with tf.control_dependencies([tf.raw_ops.DisableCopyOnRead(resource=handle)]):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
