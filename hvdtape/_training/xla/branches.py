"""Lifts a program's collectives out of function calls and conditionals.

A conditional whose predicate is known when the step starts, as at the end of an accumulation
window, is decided before it. Each outcome then has a program of its own, with no branch in it. So
the header can precede that program, and its buckets can leave during the backward pass.
"""

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from hvdtape._comm.programs import is_in_program
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla
from hvdtape._compat.traces import Traced, call_as_op
from hvdtape._training.xla.copier import Copier, rewritten
from hvdtape._training.xla.graphs import controls_of, in_order, names_within

Branch = Callable[[], list[tf.Tensor]]


def without_calls(step: Traced) -> Traced:
    while calls := _holding_collectives(step.graph, "PartitionedCall"):
        step = inlined(step, dict.fromkeys(calls, "f"))
    return step


def first_known_early(graph: tf.Graph) -> tf.Operation | None:
    conditionals = _holding_collectives(graph, "If")
    return next((op for op in conditionals if _early_ops(op.inputs[0]) is not None), None)


def predicate_of(conditional: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Copies the ops that compute a conditional's predicate into the current graph."""
    copier = Copier.of(conditional.graph, inputs)
    with tf.name_scope("predicate"):
        for op in _early_ops(conditional.inputs[0]) or ():
            copier.copy(op)
        return copier.tensor(conditional.inputs[0])


def either(
    predicate: tf.Tensor, branches: Sequence[Branch], inputs: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """A conditional that does not stall the GPU. The branch for False comes first.

    `tf.cond` would tie inputs in host memory to its predicate by control edges, each of which waits
    for the GPU.
    """

    def outcome(branch: Branch, token: tf.Tensor) -> list[tf.Tensor]:
        def hvdtape_outcome(_: tf.Tensor) -> list[tf.Tensor]:
            for tensor in inputs:  # Capturing them lets the variables alone order the two calls.
                tf.compat.v1.get_default_graph().capture(tensor)
            return branch()

        traced = tf.function(
            hvdtape_outcome, autograph=False, experimental_attributes=tf_compat.NOT_INLINED
        ).get_concrete_function(tf.TensorSpec.from_tensor(token))
        tf.compat.v1.add_to_collection("hvdtape_originals", traced)
        results = call_as_op(traced, [token]).outputs
        # Later ops depend on this, and not on a call that may never run.
        tf.raw_ops.Merge(inputs=tokens)
        for result, like in zip(results, traced.outputs, strict=True):
            result.set_shape(like.shape)
        return list(results)

    tokens = list(tf.raw_ops.Switch(data=tf.constant(0), pred=tf.cast(predicate, tf.bool)))
    outcomes = list(map(outcome, branches, tokens))
    return [tf.raw_ops.Merge(inputs=list(pair)).output for pair in zip(*outcomes, strict=True)]


def inlined(step: Traced, bodies: Mapping[tf.Operation, str]) -> Traced:
    """Returns a copy of the step, with each op in `bodies` replaced by the function in that
    attribute."""

    def hvdtape_inlined(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.name_scope("inlined"):
            return _copy(step.graph, inputs, bodies)

    return rewritten(step, hvdtape_inlined)


def _copy(
    graph: tf.Graph, inputs: Sequence[tf.Tensor], bodies: Mapping[tf.Operation, str]
) -> list[tf.Tensor]:
    """Copies a graph. Tracing adds new control edges, so no op has to wait for a whole inlined
    body."""
    copier, given = Copier.of(graph, inputs), {tensor.op for tensor in graph.inputs}
    for op in in_order(graph):
        if op in bodies:
            arguments = [copier.tensor(tensor) for tensor in op.inputs[op.type.endswith("If") :]]
            body = tf_compat.function_graph(op, op.get_attr(bodies[op]).name, arguments)
            with tf.name_scope("body"):
                copier.record([op], [], op.outputs, _copy(body, arguments, {}))
        elif op not in given and op.type != "Const":
            copier.copy(op)
    return [copier.tensor(output) for output in graph.outputs]


def _holding_collectives(graph: tf.Graph, kind: str) -> list[tf.Operation]:
    ops = (op for op in graph.get_operations() if op.type.endswith(kind))
    return [
        op
        for op in ops
        if not is_outside_xla(op.name) and any(map(is_in_program, names_within(op)))
    ]


def _early_ops(predicate: tf.Tensor) -> list[tf.Operation] | None:
    """Returns the ops that compute a predicate, in order, or None if it cannot be known up
    front."""
    given, found, waiting = {t.op for t in predicate.graph.inputs}, set(), [predicate.op]
    while waiting:
        op = waiting.pop()
        if op in given or op.type == "Const" or op in found:
            continue
        is_pure = op.type == "ReadVariableOp" or not op.op_def.is_stateful
        if not is_pure or controls_of(op) or any(t.shape.num_elements() != 1 for t in op.outputs):
            return None
        found.add(op)
        waiting += [tensor.op for tensor in op.inputs]
    return [op for op in predicate.graph.get_operations() if op in found]
