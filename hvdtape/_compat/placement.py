"""Says where ops run: on the host or the device, and inside or outside XLA.

The marks are parts of the ops' names, by which `hvd.function` cuts a step into programs.
"""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat

HOST, GPU = "/device:CPU:0", "/device:GPU:0"
_UNCOMPILED, _CUT, _SPLITTABLE = "hvdtape_uncompiled", "hvdtape_cut", "hvdtape_splittable"


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
    if tf_compat.tracing_for_xla() and not will_be_split():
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
    with tf.name_scope(_UNCOMPILED):
        yield


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Places ops on the host and outside XLA, so that bookkeeping never stalls a GPU."""
    with outside_xla(), tf.device(HOST):
        yield


def outside_xla_if_split() -> contextlib.AbstractContextManager[None]:
    """Keeps ops out of XLA if `hvd.function` will split the step. Plain XLA still compiles them."""
    return outside_xla() if will_be_split() else contextlib.nullcontext()


def refuse_v1_graph() -> None:
    """Refuses a TensorFlow 1 graph. Variables that were made in one would be useless afterwards."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "hvdtape's collectives do not run in a TensorFlow 1 graph. Call them eagerly or in a "
            "tf.function, and not under tf.Graph().as_default()."
        )


def current_device() -> str:
    """Where the ops being traced ask to run, or else where their caller runs."""
    if asked := tf.constant(0.0).device:
        return str(asked)
    with tf.init_scope():
        return str(tf.identity(0.0).device)


def is_outside_xla(op_name: str) -> bool:
    return _UNCOMPILED in op_name


def cut_after(messages: Sequence[tf.Tensor]) -> None:
    """Ends an XLA program as soon as it has computed what these messages send."""
    with outside_xla(), tf.control_dependencies(messages):
        tf.no_op(_CUT)


def is_cut(op_name: str) -> bool:
    return _CUT in op_name


def allow_splitting() -> None:
    """Declares that the graph being traced will be split, not compiled whole."""
    tf.compat.v1.add_to_collection(_SPLITTABLE, [])  # Nested graphs inherit collections.


def keep_until_split(record: object) -> None:
    """Keeps `record` alive for as long as the graph being traced, and the step that contains it."""
    kept_until_split().append(record)
    tf.compat.v1.add_to_collection("hvdtape_originals", record)


def kept_until_split() -> list[object]:
    return tf.compat.v1.get_collection(_SPLITTABLE)[0]


def runs_on_host() -> bool:
    """Whether XLA would run the ops being traced where hvdtape's own variables are."""
    return not tf.config.get_visible_devices("GPU") and current_device().endswith("CPU:0")


def will_be_split() -> bool:
    return tf.inside_function() and bool(tf.compat.v1.get_collection(_SPLITTABLE))


def is_in_control_flow() -> bool:
    """Whether the ops being traced are in a loop or a conditional of the step."""
    graph = tf.compat.v1.get_default_graph()
    while graph.get_collection(_SPLITTABLE):
        if getattr(graph, "is_control_flow_graph", False):
            return True
        graph = graph.outer_graph
    return False
