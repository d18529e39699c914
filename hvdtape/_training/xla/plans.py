"""Decides how a traced step runs: as one program, as one of several, or cut into segments."""

import abc
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.programs import Launch
from hvdtape._compat import tf_compat
from hvdtape._compat.traces import Traced
from hvdtape._compat.types import Nest
from hvdtape._training.xla import branches
from hvdtape._training.xla.copier import Copier, rewritten
from hvdtape._training.xla.graphs import computing_ops
from hvdtape._training.xla.launch import marks_of
from hvdtape._training.xla.overlap import plan_overlap, sent_in_waves
from hvdtape._training.xla.replay import replay
from hvdtape._training.xla.schedule import holds_uncompiled

_MOST_EARLY_BRANCHES = 2  # Each doubles the number of programs that are compiled.


class Plan(abc.ABC):
    """It is made while the function around the step is traced."""

    @abc.abstractmethod
    def add_to_graph(self) -> list[tf.Tensor]:
        """Adds the ops that run the step, and returns its outputs."""

    def shortcut(self, arguments: Sequence[tf.Tensor]) -> Callable[[], Nest] | None:
        """Returns a function that runs the step from Python, or None if this call needs the graph.
        `arguments` are the values of that graph's inputs."""
        return None


def plan(step: Traced, early_branches: int = _MOST_EARLY_BRANCHES) -> Plan:
    step = branches.without_calls(step)
    if early_branches and (conditional := branches.first_known_early(step.graph)):
        variants = (branches.inlined(step, {conditional: f"{b}_branch"}) for b in ("else", "then"))
        return _Choice(step, conditional, [plan(found, early_branches - 1) for found in variants])
    operations = step.graph.get_operations()
    marks, nested = marks_of(operations)
    if nested or any(map(holds_uncompiled, operations)):
        return _Segments(step)
    return _Program(*_overlapped(step)) if sent_in_waves(marks) else _Program(step, marks)


class _Captures:
    """Calls a function that has captured inputs of the graph around it, with values for those."""

    def __init__(self, function: Traced) -> None:
        self._function, self._inputs = function, list(function.captured_inputs)
        numbers = {t.ref(): n for n, t in enumerate(tf.compat.v1.get_default_graph().inputs)}
        symbolic = (pair for pair in enumerate(self._inputs) if tf.is_symbolic_tensor(pair[1]))
        self._places = {place: numbers.get(tensor.ref(), -1) for place, tensor in symbolic}
        is_fixed = not function.graph.deferred_external_captures
        self.are_known = is_fixed and -1 not in self._places.values()

    def call(self, arguments: Sequence[tf.Tensor]) -> Nest:
        inputs = self._inputs.copy()
        for place, number in self._places.items():
            inputs[place] = arguments[number]
        return tf_compat.call_flat(self._function, [], inputs)


class _Program(Plan):
    def __init__(self, program: Traced, marks: Sequence[str]) -> None:
        self._program, self._captures = program, _Captures(program)
        self._launch, self._has_calls = Launch(marks, is_known_ahead=True), bool(marks)

    def add_to_graph(self) -> list[tf.Tensor]:
        def call() -> tuple[Nest, tf.Operation]:
            with tf_compat.stop_recording():
                results = self._program()
            operations = reversed(tf.compat.v1.get_default_graph().get_operations())
            return results, next(op for op in operations if op.type.endswith("PartitionedCall"))

        results = self._launch.add_to_graph(call)[0] if self._has_calls else self._program()
        return [t for t in tf.nest.flatten(results, expand_composites=True) if t is not None]

    def shortcut(self, arguments: Sequence[tf.Tensor]) -> Callable[[], Nest] | None:
        if not self._captures.are_known or self._launch.needs_graph():
            return None
        return lambda: self._launch.run(lambda: self._captures.call(arguments))


class _Choice(Plan):
    def __init__(self, step: Traced, conditional: tf.Operation, variants: Sequence[Plan]) -> None:
        self._inputs, self._conditional, self._variants = (
            step.captured_inputs,
            conditional,
            variants,
        )
        self._captures = None
        if not any(isinstance(variant, _Segments) for variant in variants):
            predicate = tf.function(self._predicate, autograph=False)
            self._captures = _Captures(predicate.get_concrete_function())

    def add_to_graph(self) -> list[tf.Tensor]:
        outcomes = [variant.add_to_graph for variant in self._variants]
        return branches.either(self._predicate(), outcomes, self._inputs)

    def shortcut(self, arguments: Sequence[tf.Tensor]) -> Callable[[], Nest] | None:
        if not (self._captures and self._captures.are_known):
            return None
        return self._variants[bool(self._captures.call(arguments))].shortcut(arguments)

    def _predicate(self) -> tf.Tensor:
        return branches.predicate_of(self._conditional, self._inputs)


class _Segments(Plan):
    def __init__(self, step: Traced) -> None:
        self._step = step

    def add_to_graph(self) -> list[tf.Tensor]:
        return replay(self._step.graph, self._step.captured_inputs)


def _overlapped(step: Traced) -> tuple[Traced, list[str]]:
    """Returns a copy whose buckets leave during the backward pass, and its calls in their order."""
    stretches = plan_overlap(computing_ops(step.graph))

    def hvdtape_overlapped(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        copier = Copier.of(step.graph, inputs)
        for stretch in stretches:
            copier.copy_stretch(stretch)
        return list(map(copier.tensor, step.graph.outputs))

    return rewritten(step, hvdtape_overlapped), [each.call.name for each in stretches if each.call]
