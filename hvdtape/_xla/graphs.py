"""Walks a traced graph."""

import tensorflow as tf


def in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Program order, except that a loop's gradient gives the loop inputs that were made later."""
    done: dict[tf.Operation, None] = {}
    for root in graph.get_operations():
        stack = [root]
        while stack:
            if waiting := [op for op in needs(stack[-1]) if op not in done]:
                stack += waiting
            else:
                done[stack.pop()] = None
    return list(done)


def controls_of(op: tf.Operation) -> list[tf.Operation]:
    """What `op` waits for without reading it. TensorFlow often hangs that on a constant input."""
    constants = [tensor.op for tensor in op.inputs if tensor.op.type == "Const"]
    return [
        control
        for other in (*op.control_inputs, *constants)
        for control in (controls_of(other) if other.type == "Const" else [other])
    ]


def needs(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *controls_of(op)]
