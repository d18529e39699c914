"""`tf.function` for steps that hold collectives."""

import functools
from collections.abc import Callable

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import allow_splitting
from hvdtape._compat.traces import with_stack_room
from hvdtape._compat.types import Keyword, Nest
from hvdtape._training.xla.copier import as_results_of
from hvdtape._training.xla.plans import plan
from hvdtape._training.xla.shortcut import FunctionWithShortcuts, note_plan


def function(
    fn: Callable[..., Nest] | None = None,
    *,
    jit_compile: bool = False,
    **tf_function_options: Keyword,
) -> Callable[..., Nest]:
    """A `tf.function` that XLA can compile although it holds collectives.

    A step is one XLA program, with its reductions and broadcasts in it, also those in conditionals
    and loops. It is cut into several only at a collective whose size is not known in advance, such
    as `allgather`, or where Horovod carries the messages. Take gradients inside the function, not
    through it.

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
        # Copied ops still refer to Python functions and resources that the original owns.
        tf.compat.v1.add_to_collection("hvdtape_originals", whole)
        results = (chosen := plan(whole)).add_to_graph()
        note_plan(chosen)
        return as_results_of(whole, results)

    # If it were inlined into another graph, it could send a header although its batch never comes.
    attributes = tf_compat.NOT_INLINED | (
        tf_function_options.pop("experimental_attributes", {}) or {}
    )
    made = tf.function(
        split, autograph=False, experimental_attributes=attributes, **tf_function_options
    )
    made.__class__ = FunctionWithShortcuts
    return made
