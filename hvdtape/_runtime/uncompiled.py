"""Marks the ops that must stay outside XLA, so that `hvd.function` can compile around them."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from hvdtape import _compat

_SCOPE = "hvdtape_uncompiled"
_SPLITTABLE = "hvdtape_splittable"


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
    if _compat.tracing_for_xla() and not will_be_split():
        raise RuntimeError(
            "XLA cannot compile a collective, and this one is inside "
            "tf.function(jit_compile=True). Use hvd.function(jit_compile=True), which compiles "
            "everything else. For model.fit, call hvd.distribute(model) after compile()."
        )
    if will_be_split() and tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise RuntimeError(
            "XLA cannot compile a step that spans a strategy's replicas. Use jit_compile=False, "
            "or start one process per device with horovodrun."
        )
    with tf.name_scope(_SCOPE):
        yield


def is_outside_xla(op_name: str) -> bool:
    return _SCOPE in op_name


def allow_splitting() -> None:
    """Declares that the graph being traced will be split, not compiled whole."""
    tf.compat.v1.add_to_collection(_SPLITTABLE, True)  # Nested graphs inherit collections.


def will_be_split() -> bool:
    return tf.inside_function() and bool(tf.compat.v1.get_collection(_SPLITTABLE))
