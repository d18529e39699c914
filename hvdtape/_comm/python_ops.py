"""Python in a graph, whose mismatch errors get the class that the caller expects."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.calls import MismatchError
from hvdtape._compat.placement import HOST


def python_op(
    function: Callable[..., Sequence[tf.Tensor]],
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    horovod_style: bool,
    name: str | None = None,
) -> list[tf.Tensor]:
    """Adds a stateful op that calls `function`. Unlike `numpy_function`, it copies no tensor."""
    if not horovod_style:
        results = tf.py_function(lambda *values: function(*values) or None, inputs, dtypes, name)
        return list(results) if dtypes else []

    def guarded(*values: tf.Tensor) -> list[tf.Tensor | str]:
        try:
            return ["", *function(*values)]
        except MismatchError as error:
            return [f"\n\n{error}\n\n", *(tf.zeros([0], dtype) for dtype in dtypes)]

    with tf.device(HOST):
        message, *results = tf.py_function(guarded, inputs, [tf.string, *dtypes], name)
    with tf.control_dependencies([_fail_precondition_unless_empty(message)]):
        return list(map(tf.identity, results))


def _fail_precondition_unless_empty(message: tf.Tensor) -> tf.Operation:
    """Fails the step with `FailedPreconditionError`, which a Python op cannot do. A hash table
    does, when it gets two values for one key."""
    with tf.device(HOST):
        table = tf.raw_ops.AnonymousHashTable(key_dtype=tf.string, value_dtype=tf.int32)
        values = tf.stack([0, tf.strings.length(message)])
        return tf.raw_ops.LookupTableImportV2(
            table_handle=table, keys=tf.stack([message] * 2), values=values
        )
