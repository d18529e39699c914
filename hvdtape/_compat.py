"""Every private TensorFlow and Keras name that hvdtape uses.

Names of modules are looked up on import, and names of objects on use, so a release that drops
one fails with a message instead of training wrongly.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

if keras.backend.backend() != "tensorflow":
    raise RuntimeError(
        f"hvdtape needs Keras's TensorFlow backend, but Keras uses {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing keras."
    )


def _unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"hvdtape needs `{name}`, which TensorFlow {tf.__version__} with Keras "
        f"{keras.__version__} does not have. Install the versions that docs/install.md lists "
        "as tested, or upgrade hvdtape."
    )


def _get(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _unsupported(name) from None


def _replace(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of one instance, which must already have it to any effect."""
    _get(owner, name)
    setattr(owner, name, value)


def _load(module: str, name: str) -> Any:
    try:
        return _get(importlib.import_module(f"tensorflow.python.{module}"), name)
    except ImportError:
        raise _unsupported(f"tensorflow.python.{module}") from None


# TensorFlow: tapes, variables and graphs.

a_tape_is_recording: Callable[[], bool] = _load("eager.record", "could_possibly_record")
stop_recording: Callable[[], Any] = _load("eager.record", "stop_recording")
copy_handle_data: Callable[..., None] = _load("ops.handle_data_util", "copy_handle_data")
_ResourceVariable = _load("ops.resource_variable_ops", "ResourceVariable")
_in_xla_context = _load("ops.control_flow_util", "GraphOrParentsInXlaContext")
_function_graph = _load("ops.control_flow_util_v2", "get_func_graph")
_save_context = _load("saved_model.save_context", "save_context")


def reading_local_copies() -> Any:
    """In this context, reading a strategy's variable does not wait for the other workers."""
    return _save_context(tf.saved_model.SaveOptions())


def leave_unconverted(function: Any) -> Any:
    """AutoGraph skips this function but, unlike with `do_not_convert`, not its callbacks."""
    function.autograph_info__ = None
    return function


def host_variable(value: Any) -> tf.Variable:
    """A variable in host memory, which no enclosing tf.function or strategy takes over."""
    with tf.init_scope(), tf.device("/CPU:0"):
        return _ResourceVariable(value, trainable=False)


def spec_of_one_replica(spec: Any) -> Any:
    return getattr(spec, "_value_specs", [spec])[0]


def next_collective(strategy: tf.distribute.Strategy, device_index: int) -> dict[str, Any]:
    """The arguments that put a raw collective op in line with the strategy's own."""
    launcher = _get(_get(strategy.extended, "_cross_device_ops"), "_launchers")[device_index]
    return {
        "group_size": _get(launcher, "_group_size"),
        "group_key": _get(launcher, "_group_key"),
        "instance_key": _get(launcher, "_next_instance_key")(),
        "ordering_token": [_get(launcher, "_get_ordering_token")()],
    }


def keep_in_graph(op: tf.Operation) -> None:
    """Stops the graph optimizer from dropping a stateless op whose result nothing reads."""
    _get(op, "_set_attr")("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


def tracing_for_xla() -> bool:
    return tf.inside_function() and _in_xla_context(tf.compat.v1.get_default_graph())


def called_functions(node: Any) -> list[str]:
    """The names of the functions that a call, a conditional or a loop may run."""
    attributes = node.attr.values()
    return [f.name for a in attributes for f in (a.func, *a.list.func) if f.name]


def function_definition(graph: tf.Graph, name: str) -> Any:
    return _get(_find_function(graph, name), "cached_definition")


def function_graph(op: tf.Operation, name: str, inputs: list[tf.Tensor]) -> tf.Graph:
    """The graph of a function that `op` calls with `inputs`."""
    return _function_graph(op, [tensor.shape for tensor in inputs], name)


def copy_function(source: tf.Graph, name: str, target: tf.Graph) -> None:
    _get(target, "_add_function_recursive")(_find_function(source, name))


def create_op(
    graph: tf.Graph, kind: str, inputs: list[tf.Tensor], dtypes: list[Any], name: str, attrs: Any
) -> tf.Operation:
    """Unlike the public `create_op`, this captures inputs that belong to an outer graph."""
    return _get(graph, "_create_op_internal")(kind, inputs, dtypes, name=name, attrs=attrs)


def _find_function(graph: tf.Graph, name: str) -> Any:
    return _get(graph, "_get_function")(name) or _find_function(graph.outer_graph, name)


# Keras: variables and optimizers.

# In Keras 3.5, a layer's weights are no instances of the public `keras.Variable`.
KerasVariable = _get(importlib.import_module("keras.src.backend"), "Variable")


def disable_replica_sum(optimizer: Any) -> None:
    """Stops Keras from summing gradients across a strategy's replicas."""
    _replace(optimizer, "_all_reduce_sum_gradients", list)


def optimizer_strategy(optimizer: Any) -> tf.distribute.Strategy:
    """The strategy in whose scope the optimizer was made."""
    return _get(optimizer, "_distribution_strategy")


def optimized_variables(optimizer: Any) -> list[Any]:
    return list(_get(optimizer, "_trainable_variables"))


def call_counter(optimizer: Any) -> Any:
    """The variable that counts calls of `apply`, those that only accumulate included."""
    return _get(optimizer, "_iterations")


def accumulators(optimizer: Any) -> list[Any]:
    """Keras's sums for `gradient_accumulation_steps`, one per optimized variable."""
    return list(_get(optimizer, "_accumulated_gradients"))


def scale_variable(optimizer: Any) -> Any:
    return _get(optimizer, "dynamic_scale")


def learning_rate_variable(optimizer: Any) -> Any:
    """The variable that callbacks change, or None if the rate follows a schedule."""
    rate = _get(optimizer, "_learning_rate")
    return rate if isinstance(rate, KerasVariable) else None


# Keras: layers and models.


def loss_divides_by_replicas() -> bool:
    """Whether `compute_loss` divides a mean by the number of replicas, as from Keras 3.8 on."""
    return tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 8)


def layers_of(model: Any) -> list[Any]:
    return list(_get(model, "_flatten_layers")())


def replace_moments(layer: Any, moments: Callable[..., Any]) -> None:
    """Sets the function of (inputs, mask) that gives batch norm its mean and variance."""
    _replace(layer, "_moments", moments)


def replace_epoch_logs(model: Any, finish: Callable[[Any], Any]) -> Any:
    """`finish` gets the last batch's logs when a pass has ended. Returns what it replaces."""
    stock = _get(model, "_get_metrics_result_or_logs")
    model._get_metrics_result_or_logs = finish
    return stock


def replace_first_build(model: Any, see_data: Callable[[Any], None]) -> None:
    """Under a strategy Keras builds from the mean of the replicas' first batches, which fails if
    their sizes differ. In its place, `see_data` gets the dataset of a pass that is starting."""

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None:
            see_data(_get(iterator, "_distributed_dataset"))

    model._maybe_symbolic_build = build


def symbolic_build(model: Any, batch: Any) -> None:
    _get(model, "_symbolic_build")(data_batch=batch)


def reduction_method(model: Any) -> str:
    """The public property raises until it has been set."""
    return getattr(model, "_distribute_reduction_method", None) or "auto"


def resume_epoch(model: Any) -> int | None:
    """The epoch from which a callback has told `fit` to go on."""
    return _get(model, "_initial_epoch")


def set_resume_epoch(model: Any, epoch: int | None) -> None:
    _replace(model, "_initial_epoch", epoch)


def is_validation(evaluate_arguments: dict[str, Any]) -> bool:
    """Whether `fit` itself made this call of `evaluate`."""
    return bool(evaluate_arguments.get("_use_cached_eval_dataset"))


@contextlib.contextmanager
def watching_compute_loss(model: Any) -> Iterator[list[bool]]:
    """Yields a list that stays empty until the model's compiled loss is called."""
    calls: list[bool] = []
    loss = _get(model, "_compile_loss")
    if loss is None:
        yield calls
        return
    compute = loss.call

    def watched(*args: Any, **kwargs: Any) -> Any:
        calls.append(True)
        return compute(*args, **kwargs)

    loss.call = watched
    try:
        yield calls
    finally:
        del loss.call
