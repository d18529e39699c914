"""Copies the ops of a traced graph into the current one."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla, runs_on_host
from hvdtape._compat.traces import Traced
from hvdtape._compat.types import Nest
from hvdtape._training.xla.graphs import controls_of
from hvdtape._training.xla.overlap import Stretch


class Copier:
    def __init__(self, tensors: dict[Hashable, tf.Tensor]) -> None:
        self._tensors = tensors
        self._ops: dict[tf.Operation, list[tf.Operation]] = {}
        self._token: tf.Tensor | None = None

    @classmethod
    def of(cls, graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> "Copier":
        return cls({old.ref(): new for old, new in zip(graph.inputs, inputs, strict=True)})

    def nested(self) -> "Copier":
        """Returns a copier for the graph of an inner function, which sees all tensors copied so
        far."""
        return Copier(dict(self._tensors))

    def tensor(self, old: tf.Tensor) -> tf.Tensor:
        if old.op.type == "Const" and old.op not in self._ops:
            device = old.op.device if is_outside_xla(old.op.name) else ""
            with tf.control_dependencies(None), tf.device(device):
                self.record([old.op], [made := _duplicate(old.op, [])], [old], made.outputs)
        return self._tensors[old.ref()]

    def copy(self, op: tf.Operation, token: tf.Tensor | None = None) -> tf.Operation:
        """With a `token`, that replaces the op's first input."""
        first = [] if token is None else [token]
        inputs = [*first, *map(self.tensor, op.inputs[len(first) :])]
        with tf.control_dependencies(self.controls([op])), tf.device(op.device):
            made = _duplicate(op, inputs)
        self.record([op], [made], op.outputs, made.outputs)
        return made

    def copy_stretch(self, stretch: Stretch) -> None:
        """Copies a stretch. XLA orders ops by data alone, so a token is threaded through the
        calls."""
        if stretch.call and self._token is None:
            self._token = tf.constant(0.0)
        if stretch.held_back is not None:
            self.record([], [], [stretch.held_back], [self._held_back(stretch.held_back)])
        for op in stretch.ops:
            self.copy(op)
        if handles := list(map(self.tensor, stretch.updated)):
            specs = map(tf_compat.variable_spec, stretch.updated)
            values = [
                tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)
                for handle, spec in zip(handles, specs, strict=True)
            ]
            for handle, value in zip(handles, self._with_token(values), strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        if stretch.call:
            self._token = self.copy(stretch.call, self._token).outputs[0]

    def _held_back(self, old: tf.Tensor) -> tf.Tensor:
        if runs_on_host():  # XLA drops a barrier before it orders a CPU's ops. The token is zero.
            return self.tensor(old) + tf.cast(self._token, old.dtype)
        return self._with_token([self.tensor(old)])[0]

    def _with_token(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._token, *same = tf_compat.optimization_barrier([self._token, *tensors])
        return same

    def controls(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        """Returns the copies of these ops' control dependencies."""
        found = (self._ops.get(other, ()) for op in ops for other in controls_of(op))
        return list(dict.fromkeys(op for copies in found for op in copies))

    def record(
        self,
        ops: Iterable[tf.Operation],
        made: list[tf.Operation],
        originals: Sequence[tf.Tensor],
        copies: Sequence[tf.Tensor],
    ) -> None:
        """Records that the ops that were `made` replace `ops`, and that `copies` replace
        `originals`."""
        self._ops.update(dict.fromkeys(ops, made))
        for old, new in zip(originals, copies, strict=True):
            new.set_shape(old.shape)
            tf_compat.copy_handle_data(old, new)
            self._tensors[old.ref()] = new


def rewritten(step: Traced, copy: Callable[[list[tf.Tensor]], list[tf.Tensor]]) -> Traced:
    """Traces a compiled function with the step's results. `copy` maps its inputs to its outputs."""

    def with_structure() -> Nest:
        inputs = list(map(tf.compat.v1.get_default_graph().capture, step.captured_inputs))
        return as_results_of(step, copy(inputs))

    with_structure.__name__ = copy.__name__
    made = tf.function(with_structure, jit_compile=True, autograph=False).get_concrete_function()
    tf.compat.v1.add_to_collection("hvdtape_originals", made)
    return made


def as_results_of(step: Traced, tensors: Iterable[tf.Tensor]) -> Nest:
    results = iter(tensors)
    return tf.nest.map_structure(
        lambda value: None if value is None else next(results),
        step.structured_outputs,
        expand_composites=True,
    )


def _duplicate(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    target = tf.compat.v1.get_default_graph()
    node = op.node_def
    for name in tf_compat.called_functions(node):
        tf_compat.copy_function(op.graph, name, target)
    attributes = {name: value for name, value in node.attr.items() if name != tf_compat.COLOCATION}
    return tf_compat.create_op(
        target, op.type, inputs, [t.dtype for t in op.outputs], op.name, attributes
    )
