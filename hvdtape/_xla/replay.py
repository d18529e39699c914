"""Copies a traced graph into the current one, with each of its segments compiled by XLA."""

from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.placement import is_outside_xla
from hvdtape._xla.graphs import controls_of
from hvdtape._xla.schedule import Stage, holds_uncompiled, schedule


def replay(graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the copies of the graph's outputs."""
    copier = _Copier({old.ref(): new for old, new in zip(graph.inputs, inputs, strict=True)})
    with tf.name_scope("split"):  # In a scope of their own, ops keep their names.
        for stage in schedule(graph):
            if stage.compiled:
                copier.compile(stage)
            for op in stage.uncompiled:
                copier.copy(op, split=not is_outside_xla(op.name) and holds_uncompiled(op))
        return [copier.tensor(output) for output in graph.outputs]


class _Copier:
    def __init__(self, tensors: dict[Hashable, tf.Tensor]) -> None:
        self._tensors = tensors
        self._ops: dict[tf.Operation, tf.Operation] = {}
        self._last_segment: list[tf.Operation] = []

    def tensor(self, old: tf.Tensor) -> tf.Tensor:
        if old.op.type == "Const" and old.op not in self._ops:
            self._ops[old.op] = _duplicate(old.op, [])
            self._record([old], self._ops[old.op].outputs)
        return self._tensors[old.ref()]

    def compile(self, stage: Stage) -> None:
        ops, outputs = stage.compiled, stage.results

        def hvdtape_segment() -> list[tf.Tensor]:
            inner = _Copier(dict(self._tensors))
            for op in ops:
                inner.copy(op)
            return [inner.tensor(tensor) for tensor in outputs]

        # A device runs programs in the order of their launch, so that order must be the plan's.
        with tf.control_dependencies([*self._controls(ops), *self._last_segment]):
            results, call = _call(hvdtape_segment, jit_compile=True)
        self._last_segment = [call]
        self._ops.update(dict.fromkeys(ops, call))
        self._record(outputs, results)

    def copy(self, op: tf.Operation, split: bool = False) -> None:
        inputs = [self.tensor(tensor) for tensor in op.inputs]
        with tf.control_dependencies(self._controls([op])), tf.device(op.device):
            if split:
                results, self._ops[op] = _call(lambda: _split_inside(op, inputs))
            else:
                self._ops[op] = _duplicate(op, inputs)
                results = self._ops[op].outputs
        self._record(op.outputs, results)

    def _controls(self, ops: list[tf.Operation]) -> list[tf.Operation]:
        found = (self._ops.get(other) for op in ops for other in controls_of(op))
        return [op for op in dict.fromkeys(found) if op is not None]

    def _record(self, originals: Sequence[tf.Tensor], copies: Sequence[tf.Tensor]) -> None:
        for old, new in zip(originals, copies, strict=True):
            new.set_shape(old.shape)
            compat.copy_handle_data(old, new)
            self._tensors[old.ref()] = new


def _duplicate(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    target = tf.compat.v1.get_default_graph()
    node = op.node_def
    for name in compat.called_functions(node):
        compat.copy_function(op.graph, name, target)
    attributes = {name: value for name, value in node.attr.items() if name != compat.COLOCATION}
    return compat.create_op(
        target, op.type, inputs, [t.dtype for t in op.outputs], op.name, attributes
    )


def _call(
    body: Callable[[], list[tf.Tensor]], jit_compile: bool | None = None
) -> tuple[list[tf.Tensor], tf.Operation]:
    """Runs `body` as one op, on which others can wait even if it has no result."""

    def with_token() -> list[tf.Tensor]:
        return [*body(), tf.constant(0.0)]

    with_token.__name__ = body.__name__.strip("<>")
    *results, token = tf.function(with_token, autograph=False, jit_compile=jit_compile)()
    return results, token.op


def _split_inside(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Rebuilds a call, a conditional or a loop, with its bodies split in turn."""

    def run(attribute: str, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        like = list(op.outputs) if attribute in ("cond", "body") else list(arguments)
        return replay(compat.function_graph(op, op.get_attr(attribute).name, like), arguments)

    if op.type.endswith("PartitionedCall"):
        return run("f", inputs)
    if op.type.endswith("If"):
        results = tf.cond(
            tf.cast(inputs[0], tf.bool),
            lambda: dict(enumerate(run("then_branch", inputs[1:]))),
            lambda: dict(enumerate(run("else_branch", inputs[1:]))),
        )
        return [results[index] for index in range(len(op.outputs))]
    if op.type.endswith("While"):
        changing = [i for i, tensor in enumerate(inputs) if tensor.dtype != tf.resource]

        def merged(state: dict[int, tf.Tensor]) -> list[tf.Tensor]:
            return [state.get(i, tensor) for i, tensor in enumerate(inputs)]

        def body(state: dict[int, tf.Tensor]) -> list[dict[int, tf.Tensor]]:
            results = run("body", merged(state))
            return [{i: results[i] for i in changing}]

        (final,) = tf.while_loop(
            lambda state: run("cond", merged(state))[0],
            body,
            [{i: inputs[i] for i in changing}],
            shape_invariants=[{i: op.outputs[i].shape for i in changing}],
            parallel_iterations=1,
        )
        return merged(final)
    raise NotImplementedError(
        f"hvd.function cannot compile around a collective inside a {op.type} op. Use hvd.cond or "
        "tf.while_loop, or jit_compile=False."
    )
