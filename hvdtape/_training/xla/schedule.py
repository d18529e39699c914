"""Cuts a graph into segments. Each is one XLA program, and then the ops that must run outside
it."""

import collections
import dataclasses

import tensorflow as tf

from hvdtape._comm.programs import is_in_program, site_of
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla
from hvdtape._training.xla.graphs import computing_ops, controls_of, names_within, needs
from hvdtape._training.xla.waves import assign_waves

_FORWARDING = ("Identity", "IdentityN", "NoOp")
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")


@dataclasses.dataclass
class Segment:
    compiled: list[tf.Operation] = dataclasses.field(default_factory=list)
    results: list[tf.Tensor] = dataclasses.field(default_factory=list)
    """The compiled ops' outputs that are read outside this program."""
    uncompiled: list[tf.Operation] = dataclasses.field(default_factory=list)


def holds_uncompiled(op: tf.Operation) -> bool:
    """Whether the op must stay outside XLA, or a function that it calls has to be cut."""
    return is_outside_xla(op.name) or any(map(_needs_a_cut, names_within(op)))


def _needs_a_cut(op_name: str) -> bool:
    if is_in_program(op_name):  # Where Horovod carries the header, that must be sent first.
        return not site_of(op_name).call.backend.agrees_in_program
    return is_outside_xla(op_name)


def schedule(graph: tf.Graph) -> list[Segment]:
    inputs, ops = {tensor.op for tensor in graph.inputs}, computing_ops(graph)
    uncompiled = set(filter(holds_uncompiled, ops))
    waves = assign_waves(ops)
    ops.sort(key=waves.__getitem__)
    while True:
        numbers = _number(ops, waves, uncompiled)
        stranded = _passing_variants(graph, numbers, uncompiled) - inputs
        if stranded <= uncompiled:
            break
        uncompiled |= stranded
    stages = [Segment() for _ in range(max(numbers.values(), default=0) + 1)]
    for op, number in numbers.items():
        stage = stages[number]
        (stage.uncompiled if op in uncompiled else stage.compiled).append(op)
    _repeat_cheap_ops(stages, numbers, uncompiled)
    read = [*graph.outputs, *(tensor for op in uncompiled for tensor in op.inputs)]
    for stage in stages:
        members = set(stage.compiled)
        read += [t for op in stage.compiled for t in op.inputs if t.op not in members]
    for tensor in {tensor.ref(): tensor for tensor in read}.values():
        if tensor.op in numbers and tensor.op not in uncompiled:
            stages[numbers[tensor.op]].results.append(tensor)
    return stages


def _number(
    ops: list[tf.Operation], waves: dict[tf.Operation, int], uncompiled: set[tf.Operation]
) -> dict[tf.Operation, int]:
    """Returns each op's segment number. A segment grows until its wave ends, or an op needs the
    result of a collective.

    No op moves to an earlier segment, where its result would have to be stored in between.
    """
    numbers: dict[tf.Operation, int] = {}
    current, wave, after_calls = 1, 0, 0
    for op in ops:
        before = [(numbers[other], other in uncompiled) for other in needs(op) if other in numbers]
        earliest = max((number + outside for number, outside in before), default=0)
        # Even weight decay must wait until the ranks agree.
        if after_calls > earliest and op not in uncompiled and _writes_a_variable(op):
            earliest = after_calls
        if op.type in _FORWARDING and earliest > current:
            uncompiled.add(op)  # Not worth a segment.
        if op in uncompiled:
            numbers[op] = max((number for number, _ in before), default=0)
            if op.type == "HvdtapeEnd":
                after_calls = numbers[op] + 1
        else:
            numbers[op] = current = max(current + (waves[op] > wave), earliest)
            wave = waves[op]
    return numbers


def _writes_a_variable(op: tf.Operation) -> bool:
    return any(tf_compat.writes(op, tensor) for tensor in op.inputs if tensor.dtype == tf.resource)


def _repeat_cheap_ops(
    stages: list[Segment], numbers: dict[tf.Operation, int], uncompiled: set[tf.Operation]
) -> None:
    """Has each segment read variables and compute shapes again, instead of getting them as inputs.

    XLA would copy each weight that a program returns, and a shape would come back from the device.
    """
    deadlines: dict[tf.Operation, int] = collections.defaultdict(lambda: len(stages))
    shapes: set[tf.Operation] = set()
    for op, number in numbers.items():
        for earlier in controls_of(op):  # The next write to a variable waits for its reads.
            deadlines[earlier] = min(deadlines[earlier], number)
        from_shapes = all(t.op in shapes or t.op.type == "Const" for t in op.inputs)
        integral = op.outputs and all(t.dtype in (tf.int32, tf.int64) for t in op.outputs)
        is_pure = integral and from_shapes and not op.op_def.is_stateful
        if op not in uncompiled and (op.type in _SHAPES or is_pure):
            shapes.add(op)

    def can_repeat(op: tf.Operation, number: int) -> bool:
        is_read = op.type == "ReadVariableOp" and op not in uncompiled and deadlines[op] >= number
        return (is_read or op in shapes) and numbers[op] < number

    places = {op: place for place, op in enumerate(numbers)}
    for number, stage in enumerate(stages):
        repeated: set[tf.Operation] = set()
        waiting = list(stage.compiled)
        while waiting:
            found = {t.op for t in waiting.pop().inputs if can_repeat(t.op, number)} - repeated
            repeated |= found
            waiting += found
        stage.compiled[:0] = sorted(repeated, key=places.__getitem__)


def _passing_variants(
    graph: tf.Graph, numbers: dict[tf.Operation, int], uncompiled: set[tf.Operation]
) -> set[tf.Operation]:
    """Returns the ops that pass a tensor list between segments, which XLA cannot do."""

    def place(op: tf.Operation) -> int | None:
        return None if op in uncompiled else numbers.get(op)

    stranded = {tensor.op for tensor in graph.outputs if tensor.dtype == tf.variant}
    for op in numbers:
        for tensor in op.inputs:
            if tensor.dtype == tf.variant and place(tensor.op) != place(op):
                stranded |= {op, tensor.op}
    return stranded
