"""`tf.function` for steps that hold collectives."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvdtape._comm import programs
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import allow_splitting
from hvdtape._compat.traces import Traced, with_stack_room
from hvdtape._compat.types import Keyword, Nest
from hvdtape._training.xla.launch import marks_of
from hvdtape._training.xla.overlap import gains_from_overlap
from hvdtape._training.xla.replay import replay
from hvdtape._training.xla.schedule import holds_uncompiled


def function(
    fn: Callable[..., Nest] | None = None,
    *,
    jit_compile: bool = False,
    **tf_function_options: Keyword,
) -> Callable[..., Nest]:
    """A `tf.function` in which XLA can compile everything except the collectives.

    The step is traced once and cut at its collectives, also inside conditionals and loops. On
    GPUs, and on the CPUs of one host, reductions need no cut, and so most steps are one program.
    Take gradients inside the function, not through it.

    Args:
        fn: The step.
        jit_compile: Whether to use XLA. Without it, this is `tf.function`.
        **tf_function_options: The other options of `tf.function`.

    Returns:
        The traced function or, without `fn`, a decorator.

    Examples:
        >>> @hvd.function(jit_compile=True)
        ... def sum_of_squares(x):
        ...     return hvd.allreduce(x * x, op=hvd.Sum)
        >>> float(sum_of_squares(tf.constant(hvd.rank() + 1.0)))
        5.0
    """
    if fn is None:
        return functools.partial(function, jit_compile=jit_compile, **tf_function_options)
    if not jit_compile:
        return tf.function(fn, **tf_function_options)
    autograph = tf_function_options.pop("autograph", True)

    @functools.wraps(fn)
    def split(*args: Nest, **kwargs: Nest) -> Nest:
        if tf.executing_eagerly():  # After tf.config.run_functions_eagerly(True).
            return fn(*args, **kwargs)

        def step() -> Nest:
            allow_splitting()
            return fn(*args, **kwargs)

        compiled = tf.function(step, jit_compile=True, autograph=autograph)
        whole = with_stack_room(compiled.get_concrete_function)
        operations = whole.graph.get_operations()
        marks, nested = marks_of(operations)
        if not (nested or gains_from_overlap(marks) or any(map(holds_uncompiled, operations))):
            return programs.launch(marks, True, lambda: _call(whole))[0] if marks else whole()
        # The copied ops still refer to Python functions and resources that the original owns.
        tf.compat.v1.add_to_collection("hvdtape_originals", whole)
        results = iter(replay(whole.graph, whole.captured_inputs))
        return tf.nest.map_structure(
            lambda value: None if value is None else next(results),
            whole.structured_outputs,
            expand_composites=True,
        )

    # If it were inlined into another graph, it could send a header although its batch never comes.
    attributes = tf_compat.NOT_INLINED | (
        tf_function_options.pop("experimental_attributes", {}) or {}
    )
    return tf.function(
        split, autograph=False, experimental_attributes=attributes, **tf_function_options
    )


def _call(whole: Traced) -> tuple[Nest, tf.Operation]:
    with tf_compat.stop_recording():
        results = whole()
    operations = reversed(tf.compat.v1.get_default_graph().get_operations())
    return results, next(op for op in operations if op.type == "StatefulPartitionedCall")
