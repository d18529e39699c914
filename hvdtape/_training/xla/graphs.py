"""Walks a traced graph."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

from hvdtape._compat import tf_compat

_takes_functions: dict[str, bool] = {}


def in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Sorts the ops topologically. Their order of creation will not do, since a loop's gradient
    adds inputs to the loop afterwards."""
    done: dict[tf.Operation, None] = {}
    for root in graph.get_operations():
        stack = [root]
        while stack:
            if waiting := [op for op in needs(stack[-1]) if op not in done]:
                stack += waiting
            else:
                done[stack.pop()] = None
    return list(done)


def computing_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Returns the ops in order, but not the inputs and constants, which are copied where needed."""
    inputs = {tensor.op for tensor in graph.inputs}
    return [op for op in in_order(graph) if op not in inputs and op.type != "Const"]


def controls_of(op: tf.Operation) -> list[tf.Operation]:
    """Returns an op's control dependencies, with those that TensorFlow has put on its constants."""
    constants = [tensor.op for tensor in op.inputs if tensor.op.type == "Const"]
    return [
        control
        for other in (*op.control_inputs, *constants)
        for control in (controls_of(other) if other.type == "Const" else [other])
    ]


def needs(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *controls_of(op)]


def names_within(op: tf.Operation) -> Iterator[str]:
    """Yields the names of the ops in all functions that the op calls, however indirectly."""

    def search(functions: Iterable[str]) -> Iterator[str]:
        for name in functions:
            for node in tf_compat.function_definition(op.graph, name).node_def:
                yield node.name
                yield from search(tf_compat.called_functions(node))

    if op.type not in _takes_functions:  # Fetching every op's node would take as long as tracing.
        _takes_functions[op.type] = any("func" in attribute.type for attribute in op.op_def.attr)
    return search(tf_compat.called_functions(op.node_def) if _takes_functions[op.type] else ())
