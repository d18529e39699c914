"""Copies a traced graph into the current one, with each of its segments compiled by XLA."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm import programs
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla
from hvdtape._training.xla import branches
from hvdtape._training.xla.copier import Copier
from hvdtape._training.xla.overlap import plan_overlap
from hvdtape._training.xla.schedule import Segment, holds_uncompiled, schedule

_MOST_EARLY_BRANCHES = 2  # Each doubles the number of programs that are compiled.


def replay(
    graph: tf.Graph,
    inputs: Sequence[tf.Tensor],
    after: Sequence[tf.Tensor] = (),
    early_branches: int = _MOST_EARLY_BRANCHES,
) -> list[tf.Tensor]:
    """Copies the graph, and returns its outputs. No program starts before the tensors in
    `after`."""
    graph, inputs = branches.without_calls(graph, inputs)
    if early_branches and (conditional := branches.first_known_early(graph)):
        with tf.control_dependencies(after):
            predicate = branches.predicate_of(conditional, inputs)

        def variant(branch: str) -> list[tf.Tensor]:
            chosen = branches.inlined(graph, inputs, {conditional: branch})
            return replay(*chosen, early_branches=early_branches - 1)

        return branches.either(predicate, variant, inputs)
    copier, last_segment = Copier.of(graph, inputs), list(after)
    with tf.name_scope("split"):  # In a scope of their own, ops keep their names.
        for stage in schedule(graph):
            if stage.compiled:
                last_segment = [_compile(copier, stage, last_segment)]
            for op in stage.uncompiled:
                if is_outside_xla(op.name) or not holds_uncompiled(op):
                    copier.copy(op)
                else:
                    _copy_split(copier, op, after)
        return [copier.tensor(output) for output in graph.outputs]


def _compile(copier: Copier, stage: Segment, after: Sequence[tf.Operation]) -> tf.Operation:
    ops, outputs, stretches = stage.compiled, stage.results, plan_overlap(stage.compiled)

    def hvdtape_segment() -> list[tf.Tensor]:
        inner = copier.nested()
        for stretch in stretches:
            inner.copy_stretch(stretch)
        return [inner.tensor(tensor) for tensor in outputs]

    def program() -> tuple[list[tf.Tensor], tf.Operation]:
        # A device runs programs in the order of their launch, so that order must be the plan's.
        with tf.control_dependencies(after):
            return _call(hvdtape_segment, jit_compile=True)

    with tf.control_dependencies(copier.controls(ops)):
        results, call = programs.launch(ops, [stretch.call for stretch in stretches[:-1]], program)
    copier.record(ops, [call], outputs, results)
    return call


def _copy_split(copier: Copier, op: tf.Operation, after: Sequence[tf.Tensor]) -> None:
    inputs = [copier.tensor(tensor) for tensor in op.inputs]
    with tf.control_dependencies([*copier.controls([op]), *after]), tf.device(op.device):
        results, call = _call(lambda: _split_inside(op, inputs))
    copier.record([op], [call], op.outputs, results)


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
        return replay(tf_compat.function_graph(op, op.get_attr(attribute).name, like), arguments)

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
            for index in changing:  # A body is read back without the shapes of native ops' results.
                results[index].set_shape(op.outputs[index].shape)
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
