"""What hvdtape does through TensorFlow's private names."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import tensorflow as tf

from hvdtape._compat import heap
from hvdtape._compat.private import get, load, replace, replacing, unsupported

if TYPE_CHECKING:
    from tensorflow.core.framework.function_pb2 import FunctionDef

NOT_INLINED = {"_noinline": True}
"""The attributes of a function that starts only once all its arguments exist."""

INLINED = {"_noinline": False}

COLOCATION = "_class"
"""The attribute that ties an op to another's device."""

DERIVED = "hvdtape_derived_from_traces"
"""The attribute of a `tf.function` for what must not outlive its traces."""

_Function = TypeVar("_Function", bound=Callable[..., object])


# Tapes, variables and graphs.


def a_tape_is_recording() -> bool:
    return bool(load("tensorflow.python.eager.record.could_possibly_record")())


def a_tape_watches(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an op on one of these would now be recorded."""
    return bool(load("tensorflow.python.eager.record.should_record_backprop")(list(tensors)))


def may_be_differentiated_twice(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether two tapes watch them, or a persistent one."""
    find = load("tensorflow.python.ops.gradients_util.PossibleTapeGradientTypes")
    return bool(find(list(tensors)) > 1)


def tracing_backward_ahead() -> bool:
    """Whether TensorFlow is tracing a backward pass before any gradient was asked for. It does so
    when a tape first records a call of a `tf.function`."""
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    while graph and not getattr(graph, "name", "").startswith("__backward_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None and backward_pass() is None


def allow_variables_in_backward() -> None:
    """Lets the gradient of a conditional use variables that its forward pass has not. TensorFlow
    takes each tensor that such a graph captures for a symbolic one."""
    graph, entry = tf.compat.v1.get_default_graph(), "Graph.capture"
    if type(graph).__name__ == "_CondGradFuncGraph" and inspect.ismethod(get(graph, entry)):

        def capture(tensor: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
            is_handle = tensor.dtype == tf.resource and not tf.is_symbolic_tensor(tensor)
            return stock(
                graph.outer_graph.capture(tensor) if is_handle else tensor, *args, **kwargs
            )

        stock = replace(graph, entry, capture)


def backward_pass() -> tuple[list[tf.Tensor], bool] | None:
    """Returns the targets of the gradient that a tape is computing now, and whether any of its
    sources is a variable. Returns None outside a backward pass."""
    code = load("tensorflow.python.eager.imperative_grad.imperative_grad").__code__
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    targets, sources = (frame.f_locals[name] for name in code.co_varnames[1:3])
    return list(targets), any(source.dtype == tf.resource for source in sources)


@contextlib.contextmanager
def seeing_ops(see: Callable[[str, Sequence[object], Sequence[tf.Tensor]], None]) -> Iterator[None]:
    """Calls `see` with the type, inputs and results of each op that this thread runs or traces."""

    def callback(
        kind: str,
        inputs: Sequence[object],
        _: object,
        results: Sequence[tf.Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        see(kind, inputs, results)

    load("tensorflow.python.framework.op_callbacks.add_op_callback")(callback)
    try:
        yield
    finally:
        load("tensorflow.python.framework.op_callbacks.remove_op_callback")(callback)


def stop_recording() -> contextlib.AbstractContextManager[None]:
    return load("tensorflow.python.eager.record.stop_recording")()


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    load("tensorflow.python.ops.handle_data_util.copy_handle_data")(source, target)


def reading_local_copies() -> contextlib.AbstractContextManager[None]:
    """In this context, reading a strategy's variable does not wait for the other workers."""
    saving = load("tensorflow.python.saved_model.save_context.save_context")
    return saving(tf.saved_model.SaveOptions())


@contextlib.contextmanager
def as_one_replica(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Makes a strategy act as one replica, whose variables are their first copies. Enter this
    outside the strategy's scope."""
    plain = get(tf.distribute.get_strategy(), "Strategy._extended")
    with reading_local_copies(), replacing(strategy, "Strategy._extended", plain):
        yield


def is_saving() -> bool:
    return bool(load("tensorflow.python.saved_model.save_context.in_save_context")())


def leave_unconverted(function: _Function) -> _Function:
    """AutoGraph skips this function but, unlike with `do_not_convert`, not its callbacks."""
    vars(function)["autograph_info__"] = None
    return function


def plain_variable(value: object, device: str) -> tf.Variable:
    """A variable which no enclosing tf.function or strategy takes over."""
    kind = load("tensorflow.python.ops.resource_variable_ops.ResourceVariable")
    with tf.init_scope(), tf.device(None), tf.device(device):
        return kind(value, trainable=False)


def allow_reading_in_place(variable: tf.Variable) -> None:
    """After a gather or a scatter, TensorFlow copies a variable whenever it is read whole. This
    ends that until the next one."""
    with tf.device(variable.device):
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def call_flat(
    function: tf.types.experimental.ConcreteFunction,
    inputs: Sequence[tf.Tensor],
    captured: list[tf.Tensor] | None = None,
) -> Any:
    """Calls a traced function without binding its arguments, which would cost more than reducing a
    small tensor does. `captured` takes the place of the tensors that it has captured."""
    captured = function.captured_inputs if captured is None else captured
    return get(function, "ConcreteFunction._call_flat")(list(inputs), captured)


def function_class() -> type[tf.types.experimental.PolymorphicFunction]:
    """Returns the class of what `tf.function` makes."""
    return load("tensorflow.python.eager.polymorphic_function.polymorphic_function.Function")


def count_call_without_tracing(function: object) -> None:
    """TensorFlow warns if many of the calls that it has seen of a `tf.function` were traced."""
    detectors = load(
        "tensorflow.python.eager.polymorphic_function.polymorphic_function."
        "_frequent_tracing_detector_manager"
    )
    detectors.called_without_tracing(get(function, "Function._key_for_call_stats"))


def forget_traces_that_use(handle: tf.Tensor) -> None:
    """Has each `tf.function` that captured a variable's handle traced again at its next call. What
    was derived from its traces, and kept in its attribute `DERIVED`, ends with them."""
    for function in heap.instances_of(function_class()):
        cache = get(function, "Function._function_cache")  # None if its constructor raised.
        traces = cache.values() if cache else ()
        if any(t is handle for trace in traces for t in trace.captured_inputs):
            cache.clear()
            vars(function).pop(DERIVED, None)


def is_eager(variable: tf.Variable) -> bool:
    """Whether the variable is fully constructed, and belongs to no graph."""
    return hasattr(get(variable, "Variable._handle"), "numpy")


def creation_number(variable: tf.Variable) -> int:
    """Returns a number that orders the process's variables by when they were made."""
    number = get(variable, "Variable._unique_id").rpartition("_")[2]
    return int(number) if number.isdecimal() else 0


def writes(op: tf.Operation, handle: tf.Tensor) -> bool:
    """Whether the op, or a function that it calls, may change the variable."""
    find = load(
        "tensorflow.python.framework.auto_control_deps_utils.get_read_write_resource_inputs"
    )
    return handle in find(op)[1]


def spec_of_one_replica(spec: tf.TypeSpec) -> tf.TypeSpec:
    return (get(spec, "TypeSpec._value_specs") or [spec])[0]


def next_collective(strategy: tf.distribute.Strategy, device_index: int) -> dict[str, object]:
    """The arguments that put a raw collective op in line with the strategy's own."""
    operations = get(strategy.extended, "StrategyExtended._cross_device_ops")
    launcher = get(operations, "CrossDeviceOps._launchers")[device_index]
    return {
        "group_size": get(launcher, "CollectiveLauncher._group_size"),
        "group_key": get(launcher, "CollectiveLauncher._group_key"),
        "instance_key": get(launcher, "CollectiveLauncher._next_instance_key")(),
        "ordering_token": [get(launcher, "CollectiveLauncher._get_ordering_token")()],
    }


def add_control_input(op: tf.Operation, earlier: tf.Operation) -> None:
    get(op, "Operation._add_control_input")(earlier)


def count_dependents(tensor: tf.Tensor) -> int:
    """Counts the ops that read the tensor, and those that have a control dependency on its op."""
    return len(tensor.consumers()) + len(get(tensor.op, "Operation._control_outputs"))


def keep_in_graph(op: tf.Operation, key: str) -> None:
    """Stops the graph optimizer from dropping a stateless op whose result nothing reads, and from
    merging it with one that has the same inputs but another `key`."""
    set_attribute = get(op, "Operation._set_attr")
    set_attribute("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
    set_attribute("_hvdtape_key", tf.compat.v1.AttrValue(s=key.encode()))


def tracing_for_xla() -> bool:
    in_xla = load("tensorflow.python.ops.control_flow_util.GraphOrParentsInXlaContext")
    return tf.inside_function() and in_xla(tf.compat.v1.get_default_graph())


def call_module(
    module: str,
    version: int,
    platform: str,
    inputs: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Adds an op that stands for a module of StableHLO, which only XLA can run."""
    add_op = load("tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_call_module")
    shapes, dtypes = [spec.shape for spec in results], [spec.dtype for spec in results]
    return list(add_op(inputs, version, module, shapes, dtypes, platforms=[platform]))


def optimization_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the same values, but XLA lets no op read one before all have been computed."""
    add_op = load("tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_optimization_barrier")
    return list(add_op(tensors))


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec:
    find = load("tensorflow.python.ops.handle_data_util.get_resource_handle_data")
    (found,) = find(handle).shape_and_type
    return tf.TensorSpec(found.shape, found.dtype)


def called_functions(node: tf.compat.v1.NodeDef) -> list[str]:
    """The names of the functions that a call, a conditional or a loop may run."""
    attributes = node.attr.values()
    return [f.name for a in attributes for f in (a.func, *a.list.func) if f.name]


def function_definition(graph: tf.Graph, name: str) -> "FunctionDef":
    return get(_find_function(graph, name), "Function.cached_definition")


def function_graph(op: tf.Operation, name: str, inputs: list[tf.Tensor]) -> tf.Graph:
    """The graph of a function that `op` calls with `inputs`."""
    find = load("tensorflow.python.ops.control_flow_util_v2.get_func_graph")
    return find(op, [tensor.shape for tensor in inputs], name)


def copy_function(source: tf.Graph, name: str, target: tf.Graph) -> None:
    get(target, "Graph._add_function_recursive")(_find_function(source, name))


def create_op(
    graph: tf.Graph,
    kind: str,
    inputs: list[tf.Tensor],
    dtypes: list[tf.DType],
    name: str,
    attrs: Mapping[str, tf.compat.v1.AttrValue],
) -> tf.Operation:
    """Unlike the public `create_op`, this captures inputs that belong to an outer graph."""
    return get(graph, "Graph._create_op_internal")(kind, inputs, dtypes, name=name, attrs=attrs)


def _find_function(graph: tf.Graph, name: str) -> object:
    return get(graph, "Graph._get_function")(name) or _find_function(graph.outer_graph, name)


# Data and seeds.


def owned_iterator_class() -> type:
    return load("tensorflow.python.data.ops.iterator_ops.OwnedIterator")


def time_of(dataset: tf.data.Dataset) -> int:
    """Returns a number that orders the process's datasets by when they were made."""
    return int(get(tf.data.experimental.to_variant(dataset), "Tensor._id"))


def encode_specs(specs: object) -> bytes:
    """A nest of `TypeSpec`s, as a SavedModel holds it."""
    encode = load("tensorflow.python.saved_model.nested_structure_coder.encode_structure")
    return bytes(encode(specs).SerializeToString())


def decode_specs(encoded: bytes) -> Any:
    message = load("tensorflow.core.protobuf.struct_pb2.StructuredValue").FromString(encoded)
    return load("tensorflow.python.saved_model.nested_structure_coder.decode_proto")(message)


def with_no_draws(state: bytes) -> bytes:
    """Edits the saved state of an unread shuffle iterator to say that it has drawn no seed yet.

    TensorFlow never writes such a state. The neighbouring counter in it is still zero, so this
    swaps the names of the two.
    """
    keys = [b"epoch_num_random_samples", b"num_random_samples"]
    if b"@@".join(keys) not in state:
        raise unsupported(keys[0].decode())
    return state.replace(b"@@".join(keys), b"@@".join(reversed(keys)))


def holder_of_seed() -> tuple[object, str]:
    """Returns the graph or context that now holds `tf.random`'s seed, and the entry to read it
    by."""
    if tf.inside_function():
        return tf.compat.v1.get_default_graph(), "Graph.seed"
    return load("tensorflow.python.eager.context.context")(), "Context._seed"


def eager_generator() -> random.Random | None:
    """Returns the generator that seeds each eager random op, which exists once a global seed is
    set."""
    return get(load("tensorflow.python.eager.context.context")(), "Context._rng")
