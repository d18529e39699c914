"""Cuts a graph into stages: a segment for XLA, then the ops that must run outside it."""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from hvdtape import _compat
from hvdtape._runtime.uncompiled import is_outside_xla

_FORWARDING = ("Identity", "IdentityN", "NoOp")


@dataclasses.dataclass
class Stage:
    compiled: list[tf.Operation] = dataclasses.field(default_factory=list)
    uncompiled: list[tf.Operation] = dataclasses.field(default_factory=list)


def holds_uncompiled(op: tf.Operation) -> bool:
    """Whether the op, or any op in a function that it calls, must stay outside XLA."""
    names = _compat.called_functions(op.node_def)
    return is_outside_xla(op.name) or _any_uncompiled(op.graph, names)


def _any_uncompiled(graph: tf.Graph, functions: Iterable[str]) -> bool:
    return any(
        is_outside_xla(node.name) or _any_uncompiled(graph, _compat.called_functions(node))
        for name in functions
        for node in _compat.function_definition(graph, name).node_def
    )


def schedule(graph: tf.Graph) -> list[Stage]:
    """Every op but the inputs and the constants, which are copied to wherever they are used."""
    inputs = {tensor.op for tensor in graph.inputs}
    ops = [op for op in _in_order(graph) if op not in inputs and op.type != "Const"]
    uncompiled = set(filter(holds_uncompiled, ops))
    while True:
        numbers = _number(ops, uncompiled)
        stranded = _passing_variants(graph, numbers, uncompiled) - inputs
        if stranded <= uncompiled:
            break
        uncompiled |= stranded
    stages = [Stage() for _ in range(max(numbers.values(), default=0) + 1)]
    for op, number in numbers.items():
        stage = stages[number]
        (stage.uncompiled if op in uncompiled else stage.compiled).append(op)
    return stages


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Program order, except that a loop's gradient gives the loop inputs that were made later."""
    done: dict[tf.Operation, None] = {}
    for root in graph.get_operations():
        stack = [root]
        while stack:
            if waiting := [op for op in _before(stack[-1]) if op not in done]:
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


def _before(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *controls_of(op)]


def _number(ops: list[tf.Operation], uncompiled: set[tf.Operation]) -> dict[tf.Operation, int]:
    """A segment grows until an op needs the result of a collective that waits for it.

    No op moves to an earlier segment, where its result would have to be stored in between.
    """
    numbers: dict[tf.Operation, int] = {}
    current = 1
    for op in ops:
        before = [
            (numbers[other], other in uncompiled) for other in _before(op) if other in numbers
        ]
        earliest = max((number + outside for number, outside in before), default=0)
        if op.type in _FORWARDING and earliest > current:
            uncompiled.add(op)  # Not worth a segment.
        if op in uncompiled:
            numbers[op] = max((number for number, _ in before), default=0)
        else:
            numbers[op] = current = max(current, earliest)
    return numbers


def _passing_variants(
    graph: tf.Graph, numbers: dict[tf.Operation, int], uncompiled: set[tf.Operation]
) -> set[tf.Operation]:
    """Ops that pass a tensor list or the like across a segment's edge, which XLA cannot do."""

    def place(op: tf.Operation) -> int | None:
        return None if op in uncompiled else numbers.get(op)

    stranded = {tensor.op for tensor in graph.outputs if tensor.dtype == tf.variant}
    for op in numbers:
        for tensor in op.inputs:
            if tensor.dtype == tf.variant and place(tensor.op) != place(op):
                stranded |= {op, tensor.op}
    return stranded
