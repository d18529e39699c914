"""Copies a traced graph into the current one, with each of its segments compiled by XLA."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import is_outside_xla
from hvdtape._training.xla.copier import Copier
from hvdtape._training.xla.launch import as_one_op, compile_ops
from hvdtape._training.xla.schedule import holds_uncompiled, schedule


def replay(graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Copies the graph, and returns its outputs."""
    copier = Copier.of(graph, inputs)
    last_segment: list[tf.Operation] = []
    with tf.name_scope("split"):  # In a scope of their own, ops keep their names.
        for stage in schedule(graph):
            if stage.compiled:
                last_segment = [compile_ops(copier, stage.compiled, stage.results, last_segment)]
            for op in stage.uncompiled:
                if is_outside_xla(op.name) or not holds_uncompiled(op):
                    copier.copy(op)
                else:
                    _copy_split(copier, op)
        return [copier.tensor(output) for output in graph.outputs]


def _copy_split(copier: Copier, op: tf.Operation) -> None:
    inputs = [copier.tensor(tensor) for tensor in op.inputs]
    with tf.control_dependencies(copier.controls([op])), tf.device(op.device):
        results, call = as_one_op(lambda: _split_inside(op, inputs))
    copier.record([op], [call], op.outputs, results)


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
