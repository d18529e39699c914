"""Every private name of TensorFlow, Keras and Grain that is used, and every method replaced.

A 2 at the end of a class's name stands for Keras 2.

Each is checked when it is first needed, so a release that drops one fails with a message
instead of training wrongly.
"""

import contextlib
import copy
import enum
import functools
import gc
import importlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import keras
import tensorflow as tf

if TYPE_CHECKING:
    from tensorflow.core.framework.function_pb2 import FunctionDef

if keras.backend.backend() != "tensorflow":
    raise RuntimeError(
        f"hvdtape needs Keras's TensorFlow backend, but Keras uses {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing keras."
    )


class Use(enum.Enum):
    IMPORTED = "a private name in a module"
    READ = "a private attribute of an object"
    REPLACED = "set on one instance, which must have it"
    OPTIONAL = "only some releases have it"


TABLE = {
    "keras.src.backend.Variable": Use.IMPORTED,
    "keras.src.backend.common.global_state.get_global_attribute": Use.IMPORTED,
    "keras.src.random.seed_generator.global_seed_generator": Use.IMPORTED,
    "keras.src.saving.saving_lib.H5IOStore": Use.IMPORTED,
    "keras.src.saving.saving_lib._save_state": Use.IMPORTED,
    "keras.src.trainers.data_adapters.array_slicing.TensorflowSparseWrapper": Use.IMPORTED,
    "keras.src.trainers.data_adapters.array_slicing.convert_to_sliceable": Use.IMPORTED,
    "keras.src.trainers.data_adapters.array_slicing.slice_tensorflow_sparse_wrapper": Use.IMPORTED,
    "keras.src.utils.tracking.is_tracking_enabled": Use.IMPORTED,
    "keras.src.losses.loss.apply_mask": Use.IMPORTED,
    "tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_call_module": Use.IMPORTED,
    "tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_optimization_barrier": Use.IMPORTED,
    "tensorflow.core.function.polymorphism.function_cache.FunctionCache": Use.IMPORTED,
    "tensorflow.python.data.ops.iterator_ops.OwnedIterator": Use.IMPORTED,
    "tensorflow.python.eager.polymorphic_function.atomic_function.from_function_def": Use.IMPORTED,
    "tensorflow.python.eager.record.could_possibly_record": Use.IMPORTED,
    "tensorflow.python.eager.context.context": Use.IMPORTED,
    "tensorflow.python.eager.imperative_grad.imperative_grad": Use.IMPORTED,
    "tensorflow.python.framework.op_callbacks.add_op_callback": Use.IMPORTED,
    "tensorflow.python.framework.op_callbacks.remove_op_callback": Use.IMPORTED,
    "tensorflow.python.eager.record.should_record_backprop": Use.IMPORTED,
    "tensorflow.python.ops.gradients_util.PossibleTapeGradientTypes": Use.IMPORTED,
    "tensorflow.python.eager.record.stop_recording": Use.IMPORTED,
    "tensorflow.python.framework.auto_control_deps_utils.get_read_write_resource_inputs": (
        Use.IMPORTED
    ),
    "tensorflow.python.ops.control_flow_util.GraphOrParentsInXlaContext": Use.IMPORTED,
    "tensorflow.python.ops.control_flow_util_v2.get_func_graph": Use.IMPORTED,
    "tensorflow.python.ops.handle_data_util.copy_handle_data": Use.IMPORTED,
    "tensorflow.python.ops.handle_data_util.get_resource_handle_data": Use.IMPORTED,
    "tensorflow.python.ops.resource_variable_ops.ResourceVariable": Use.IMPORTED,
    "tensorflow.core.protobuf.struct_pb2.StructuredValue": Use.IMPORTED,
    "tensorflow.python.saved_model.nested_structure_coder.decode_proto": Use.IMPORTED,
    "tensorflow.python.saved_model.nested_structure_coder.encode_structure": Use.IMPORTED,
    "tensorflow.python.saved_model.save_context.in_save_context": Use.IMPORTED,
    "tensorflow.python.saved_model.save_context.save_context": Use.IMPORTED,
    "tensorflow.python.checkpoint.tensor_callable.Callable": Use.IMPORTED,
    "CollectiveLauncher._get_ordering_token": Use.READ,
    "CollectiveLauncher._group_key": Use.READ,
    "CollectiveLauncher._group_size": Use.READ,
    "CollectiveLauncher._next_instance_key": Use.READ,
    "ConcreteFunction._call_flat": Use.READ,
    "Context._rng": Use.OPTIONAL,
    "Context._seed": Use.REPLACED,
    "CrossDeviceOps._launchers": Use.READ,
    "Dataset._batch_size": Use.OPTIONAL,
    "Dataset._buffer_size": Use.READ,
    "Dataset._deterministic": Use.READ,
    "Dataset._drop_remainder": Use.READ,
    "Dataset._filename": Use.READ,
    "Dataset._flat_structure": Use.READ,
    "Dataset._functions": Use.READ,
    "Dataset._inputs": Use.READ,
    "Dataset._reshuffle_each_iteration": Use.READ,
    "Dataset._seed": Use.READ,
    "Dataset._seed2": Use.READ,
    "Dataset._tensors": Use.READ,
    "Function.cached_definition": Use.READ,
    "Graph._add_function_recursive": Use.READ,
    "Graph._create_op_internal": Use.READ,
    "Graph._get_function": Use.READ,
    "Graph.seed": Use.REPLACED,
    "Iterator._iterator_resource": Use.READ,
    "Operation._add_control_input": Use.READ,
    "Operation._control_outputs": Use.READ,
    "Operation._set_attr": Use.READ,
    "Strategy._extended": Use.REPLACED,
    "StrategyExtended._cross_device_ops": Use.READ,
    "Tensor._keras_mask": Use.OPTIONAL,
    "TypeSpec._value_specs": Use.OPTIONAL,
    "Tensor._id": Use.READ,
    "Variable._handle": Use.READ,
    "Variable._restore_from_tensors": Use.READ,
    "Variable._serialize_to_tensors": Use.REPLACED,
    "Variable._unique_id": Use.READ,
    "Variable._value": Use.REPLACED,
    "Variable.assign": Use.REPLACED,
    "BatchNormalization._moments": Use.REPLACED,
    "Callback.on_train_batch_begin": Use.REPLACED,
    "Callback.on_train_batch_end": Use.REPLACED,
    "Callback.set_model": Use.REPLACED,
    "ModelCheckpoint._save_model": Use.REPLACED,
    "OrbaxCheckpoint._save_checkpoint": Use.REPLACED,
    "CompileLoss._flat_losses": Use.OPTIONAL,
    "CompileLoss.build": Use.REPLACED,
    "CompileLoss.flat_losses": Use.READ,
    "CompileMetrics.build": Use.REPLACED,
    "DataAdapter._dataset": Use.OPTIONAL,
    "DataAdapter._inputs": Use.OPTIONAL,
    "DataAdapter._shuffle": Use.READ,
    "EpochIterator._current_iterator": Use.OPTIONAL,
    "EpochIterator._distributed_dataset": Use.REPLACED,
    "EpochIterator._epoch_iterator": Use.OPTIONAL,
    "EpochIterator._num_batches": Use.REPLACED,
    "EpochIterator._steps_seen": Use.REPLACED,
    "Layer._flatten_layers": Use.READ,
    "Layer._get_own_losses": Use.REPLACED,
    "Layer._losses": Use.READ,
    "Layer._non_trainable_variables": Use.READ,
    "Layer.call": Use.REPLACED,
    "Loss.call": Use.REPLACED,
    "MeanMetricWrapper._fn": Use.READ,
    "MeanMetricWrapper._fn_kwargs": Use.READ,
    "Metric.reset_state": Use.REPLACED,
    "Metric.result": Use.REPLACED,
    "Metric.update_state": Use.REPLACED,
    "Model._compile_loss": Use.READ,
    "Model._compile_metrics": Use.READ,
    "Model._distribute_reduction_method": Use.OPTIONAL,
    "Model._get_metrics_result_or_logs": Use.REPLACED,
    "Model._initial_epoch": Use.REPLACED,
    "Model._maybe_symbolic_build": Use.OPTIONAL,
    "Model._loss_tracker": Use.OPTIONAL,
    "Model._operations": Use.OPTIONAL,
    "Model._symbolic_build": Use.READ,
    "Model.evaluate": Use.REPLACED,
    "Model.fit": Use.REPLACED,
    "Model.get_compile_config": Use.REPLACED,
    "Model.get_state_tree": Use.OPTIONAL,
    "Model.make_test_function": Use.REPLACED,
    "Model.make_train_function": Use.REPLACED,
    "Model.predict_function": Use.REPLACED,
    "Model.save": Use.REPLACED,
    "Model.save_weights": Use.REPLACED,
    "Model.test_function": Use.REPLACED,
    "Model.train_function": Use.REPLACED,
    "evaluate._use_cached_eval_dataset": Use.OPTIONAL,
    "Muon._should_use_adamw": Use.READ,
    "Optimizer._accumulated_gradients": Use.READ,
    "Optimizer._all_reduce_sum_gradients": Use.REPLACED,
    "Optimizer._backend_update_step": Use.REPLACED,
    "Optimizer._clip_gradients": Use.REPLACED,
    "Optimizer._distribution_strategy": Use.READ,
    "Optimizer._exclude_from_weight_decay": Use.OPTIONAL,
    "Optimizer._get_current_learning_rate": Use.REPLACED,
    "Optimizer._lookup_dependency": Use.REPLACED,
    "Optimizer._overwrite_model_variables_with_average_value": Use.READ,
    "Optimizer._update_model_variables_moving_average": Use.READ,
    "Optimizer._model_variables_moving_average": Use.OPTIONAL,
    "Optimizer._trackable_children": Use.REPLACED,
    "Optimizer._trainable_variables_indices": Use.READ,
    "Optimizer._untrack_variable": Use.READ,
    "Optimizer._use_weight_decay": Use.READ,
    "Optimizer._var_key": Use.READ,
    "Optimizer._iterations": Use.READ,
    "Optimizer._learning_rate": Use.READ,
    "Optimizer._trainable_variables": Use.READ,
    "Optimizer._variables": Use.READ,
    "Optimizer.add_variable": Use.REPLACED,
    "Optimizer.apply": Use.REPLACED,
    "Optimizer.apply_gradients": Use.REPLACED,
    "Optimizer.assign": Use.REPLACED,
    "Optimizer.build": Use.REPLACED,
    "Optimizer.finalize_variable_values": Use.REPLACED,
    "Optimizer.save_own_variables": Use.REPLACED,
    "Optimizer.scale_loss": Use.REPLACED,
    "SwapEMAWeights._finalize_ema_values": Use.REPLACED,
    "SwapEMAWeights._swap_variables": Use.REPLACED,
    "LossScaleOptimizer.dynamic_scale": Use.READ,
    "TensorBoard._start_batch": Use.READ,
    "TensorBoard._stop_batch": Use.READ,
    "Layer2.get_config": Use.REPLACED,
    "LegacyOptimizer2._aggregate_gradients": Use.REPLACED,
    "LegacyOptimizer2._compute_gradients": Use.REPLACED,
    "LegacyOptimizer2._slots": Use.READ,
    "LossScaleOptimizer2._loss_scale": Use.READ,
    "Optimizer2._create_all_weights": Use.READ,
    "Optimizer2._index_dict": Use.READ,
    "Optimizer2._is_wrapped_by_loss_scale_optimizer": Use.OPTIONAL,
    "Optimizer2.aggregate_gradients": Use.REPLACED,
    "Optimizer2.apply_gradients": Use.REPLACED,
    "Optimizer2.compute_gradients": Use.REPLACED,
    "Optimizer2.minimize": Use.REPLACED,
    "GrainDataset._batch_size": Use.OPTIONAL,
    "GrainDataset._parents": Use.REPLACED,
    "GrainDataset._reseed_each_epoch": Use.OPTIONAL,
    "GrainDataset._seed": Use.READ,
    "GrainDataset._start": Use.OPTIONAL,
    "GrainDataset._step": Use.OPTIONAL,
    "GrainDataset._update_length": Use.OPTIONAL,
}

CALLBACK_STATE = {
    "EarlyStopping": ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}
"""The attributes in which Keras's callbacks keep what they have learnt."""

NOT_INLINED = {"_noinline": True}
"""The attributes of a function that starts only once all its arguments exist."""

COLOCATION = "_class"
"""The attribute that ties an op to another's device."""

WRAPPED_FUNCTION = ("fn", "_fn")
"""Where a Keras loss, and a Keras metric, keep the function that they wrap."""

_Function = TypeVar("_Function", bound=Callable[..., object])
_Value = TypeVar("_Value")


def _unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"hvdtape needs `{name}`, which TensorFlow {tf.__version__} with Keras "
        f"{keras.__version__} does not have. Install the versions that docs/tested.md lists, "
        "or upgrade hvdtape."
    )


def _name(entry: str) -> str:
    return entry.rpartition(".")[2]


def get(owner: object, entry: str) -> Any:
    """The attribute that an entry of the table names. None if it is optional and missing."""
    optional = TABLE[entry] is Use.OPTIONAL
    try:
        return getattr(owner, _name(entry))
    except AttributeError:
        if optional:
            return None
        raise _unsupported(_name(entry)) from None


def replace(owner: object, entry: str, value: object) -> Any:
    """Sets an attribute of one instance, and returns what it was."""
    assert TABLE[entry] in (Use.REPLACED, Use.OPTIONAL)
    previous = get(owner, entry)
    setattr(owner, _name(entry), value)
    return previous


@contextlib.contextmanager
def replacing(owner: object, entry: str, method: Callable[..., object]) -> Iterator[None]:
    own = vars(owner).get(_name(entry))
    replace(owner, entry, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, _name(entry))
        else:
            setattr(owner, _name(entry), own)


@functools.cache
def _load(entry: str) -> Any:
    module = entry.rpartition(".")[0]
    try:
        return get(importlib.import_module(module), entry)
    except ImportError:
        raise _unsupported(module) from None


# TensorFlow: tapes, variables and graphs.


def a_tape_is_recording() -> bool:
    return bool(_load("tensorflow.python.eager.record.could_possibly_record")())


def a_tape_watches(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an op on one of these would now be recorded."""
    return bool(_load("tensorflow.python.eager.record.should_record_backprop")(list(tensors)))


def may_be_differentiated_twice(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether two tapes watch them, or a persistent one."""
    find = _load("tensorflow.python.ops.gradients_util.PossibleTapeGradientTypes")
    return bool(find(list(tensors)) > 1)


def tracing_backward_ahead() -> bool:
    """TensorFlow traces the backward pass of a `tf.function` when a tape first records its call."""
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    while graph and not getattr(graph, "name", "").startswith("__backward_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None and backward_pass() is None


def backward_pass() -> tuple[list[tf.Tensor], bool] | None:
    """If a tape is computing gradients: its targets, and whether any source is a variable."""
    code = _load("tensorflow.python.eager.imperative_grad.imperative_grad").__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        return None
    targets, sources = (frame.f_locals[name] for name in code.co_varnames[1:3])
    return list(targets), any(source.dtype == tf.resource for source in sources)


@contextlib.contextmanager
def seeing_ops(see: Callable[[str, Sequence[object], Sequence[tf.Tensor]], None]) -> Iterator[None]:
    """It gets the type, the inputs and the results of each op that this thread runs or traces."""

    def callback(
        kind: str,
        inputs: Sequence[object],
        _: object,
        results: Sequence[tf.Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        see(kind, inputs, results)

    _load("tensorflow.python.framework.op_callbacks.add_op_callback")(callback)
    try:
        yield
    finally:
        _load("tensorflow.python.framework.op_callbacks.remove_op_callback")(callback)


def stop_recording() -> contextlib.AbstractContextManager[None]:
    return _load("tensorflow.python.eager.record.stop_recording")()


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    _load("tensorflow.python.ops.handle_data_util.copy_handle_data")(source, target)


def reading_local_copies() -> contextlib.AbstractContextManager[None]:
    """In this context, reading a strategy's variable does not wait for the other workers."""
    saving = _load("tensorflow.python.saved_model.save_context.save_context")
    return saving(tf.saved_model.SaveOptions())


@contextlib.contextmanager
def as_one_replica(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Outside its scope. Its variables act as their first copies, and it counts one replica."""
    plain = get(tf.distribute.get_strategy(), "Strategy._extended")
    with reading_local_copies(), replacing(strategy, "Strategy._extended", plain):
        yield


def is_saving() -> bool:
    return bool(_load("tensorflow.python.saved_model.save_context.in_save_context")())


def leave_unconverted(function: _Function) -> _Function:
    """AutoGraph skips this function but, unlike with `do_not_convert`, not its callbacks."""
    vars(function)["autograph_info__"] = None
    return function


def plain_variable(value: object, device: str) -> tf.Variable:
    """A variable which no enclosing tf.function or strategy takes over."""
    kind = _load("tensorflow.python.ops.resource_variable_ops.ResourceVariable")
    with tf.init_scope(), tf.device(None), tf.device(device):
        return kind(value, trainable=False)


def call_flat(function: tf.types.experimental.ConcreteFunction, inputs: Sequence[tf.Tensor]) -> Any:
    """The public call binds its arguments anew, which costs more than reducing small tensors."""
    return get(function, "ConcreteFunction._call_flat")(list(inputs), function.captured_inputs)


def instances_of(kind: type | tuple[type, ...], frozen_too: bool = True) -> list[Any]:
    """Searches the heap, which is slow. It is only for the links that the frameworks lack: from a
    variable to its layer, and from a graph to its `tf.function`."""
    is_frozen = frozen_too and gc.get_freeze_count() > 0
    if is_frozen:  # Python lists no frozen object. Garbage must not be frozen with them afterwards.
        gc.collect()
        gc.unfreeze()
    objects = gc.get_objects()
    kinds = {found for found in set(map(type, objects)) if issubclass(found, kind)}
    found = [item for item in objects if type(item) in kinds]
    if is_frozen:
        gc.freeze()
    return found


def forget_traces_that_use(variable: tf.Variable) -> None:
    kind = _load("tensorflow.core.function.polymorphism.function_cache.FunctionCache")
    for cache in instances_of(kind):
        if any(t is variable.handle for trace in cache.values() for t in trace.captured_inputs):
            cache.clear()


def is_eager(variable: tf.Variable) -> bool:
    """Whether it is whole, and belongs to no graph."""
    return hasattr(vars(variable).get(_name("Variable._handle")), "numpy")


def creation_number(variable: tf.Variable) -> int:
    """Grows from each variable that the process makes to the next."""
    number = get(variable, "Variable._unique_id").rpartition("_")[2]
    return int(number) if number.isdecimal() else 0


def writes(op: tf.Operation, handle: tf.Tensor) -> bool:
    """Whether the op, or a function that it calls, may change the variable."""
    find = _load(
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
    """The ops that read it, and those that only wait for it."""
    return len(tensor.consumers()) + len(get(tensor.op, "Operation._control_outputs"))


def keep_in_graph(op: tf.Operation) -> None:
    """Stops the graph optimizer from dropping a stateless op whose result nothing reads."""
    get(op, "Operation._set_attr")("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))


def tracing_for_xla() -> bool:
    in_xla = _load("tensorflow.python.ops.control_flow_util.GraphOrParentsInXlaContext")
    return tf.inside_function() and in_xla(tf.compat.v1.get_default_graph())


def call_module(
    module: str,
    version: int,
    platform: str,
    inputs: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Adds an op that stands for a module of StableHLO, which only XLA can run."""
    add_op = _load("tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_call_module")
    shapes, dtypes = [spec.shape for spec in results], [spec.dtype for spec in results]
    return list(add_op(inputs, version, module, shapes, dtypes, platforms=[platform]))


def optimization_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, none of which XLA lets an op read before all exist."""
    add_op = _load("tensorflow.compiler.tf2xla.ops.gen_xla_ops.xla_optimization_barrier")
    return list(add_op(tensors))


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec:
    find = _load("tensorflow.python.ops.handle_data_util.get_resource_handle_data")
    (found,) = find(handle).shape_and_type
    return tf.TensorSpec(found.shape, found.dtype)


def redirect_call(
    call: tf.Operation, original: tf.types.experimental.ConcreteFunction, definition: "FunctionDef"
) -> None:
    """Has a call of `original` run another function with the same signature."""
    make = _load("tensorflow.python.eager.polymorphic_function.atomic_function.from_function_def")
    get(call.graph, "Graph._add_function_recursive")(make(definition, original.function_type))
    name = tf.compat.v1.NameAttrList(name=definition.signature.name)
    get(call, "Operation._set_attr")("f", tf.compat.v1.AttrValue(func=name))


def called_functions(node: tf.compat.v1.NodeDef) -> list[str]:
    """The names of the functions that a call, a conditional or a loop may run."""
    attributes = node.attr.values()
    return [f.name for a in attributes for f in (a.func, *a.list.func) if f.name]


def function_definition(graph: tf.Graph, name: str) -> "FunctionDef":
    return get(_find_function(graph, name), "Function.cached_definition")


def function_graph(op: tf.Operation, name: str, inputs: list[tf.Tensor]) -> tf.Graph:
    """The graph of a function that `op` calls with `inputs`."""
    find = _load("tensorflow.python.ops.control_flow_util_v2.get_func_graph")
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


# Data.


def owned_iterator_class() -> type:
    return _load("tensorflow.python.data.ops.iterator_ops.OwnedIterator")


def time_of(dataset: tf.data.Dataset) -> int:
    """Grows from each dataset that the process makes to the next."""
    return int(get(tf.data.experimental.to_variant(dataset), "Tensor._id"))


def encode_specs(specs: object) -> bytes:
    """A nest of `TypeSpec`s, as a SavedModel holds it."""
    encode = _load("tensorflow.python.saved_model.nested_structure_coder.encode_structure")
    return bytes(encode(specs).SerializeToString())


def decode_specs(encoded: bytes) -> Any:
    message = _load("tensorflow.core.protobuf.struct_pb2.StructuredValue").FromString(encoded)
    return _load("tensorflow.python.saved_model.nested_structure_coder.decode_proto")(message)


def row_gatherer(arrays: object) -> Callable[[tf.Tensor], object]:
    """Takes rows by their indices, from arrays that are converted as `fit` converts them."""
    module = "keras.src.trainers.data_adapters.array_slicing"
    converted = _load(f"{module}.convert_to_sliceable")(arrays, target_backend="tensorflow")
    sparse = _load(f"{module}.TensorflowSparseWrapper")

    def gather(data: object, rows: tf.Tensor) -> object:
        if isinstance(data, sparse):
            return _load(f"{module}.slice_tensorflow_sparse_wrapper")(data, rows)
        if isinstance(data, dict):
            return {name: gather(part, rows) for name, part in data.items()}
        if isinstance(data, list | tuple):
            parts = [gather(part, rows) for part in data]
            return getattr(data, "_make", tuple)(parts)
        return None if data is None else tf.gather(data, rows)

    return functools.partial(gather, converted)


def with_no_draws(state: bytes) -> bytes:
    """Takes the state of a shuffle's unread iterator, and says in it that no seed was drawn.

    TensorFlow writes no such state. But the count next to that of the seeds is still zero.
    """
    keys = [b"epoch_num_random_samples", b"num_random_samples"]
    if b"@@".join(keys) not in state:
        raise _unsupported(keys[0].decode())
    return state.replace(b"@@".join(keys), b"@@".join(reversed(keys)))


def with_grain_parent(dataset: _Value, parent: object) -> _Value:
    """Gives a copy of one of Grain's datasets another input."""
    replace(dataset, "GrainDataset._parents", (parent,))
    if update := get(dataset, "GrainDataset._update_length"):
        update()
    return dataset


# Keras: variables and optimizers.


def keras_variable_class() -> type:
    """In Keras 3.5, a layer's weights are no instances of the public `keras.Variable`."""
    return _load("keras.src.backend.Variable")


def disable_replica_sum(optimizer: keras.Optimizer) -> None:
    """Stops Keras from summing gradients across a strategy's replicas."""
    replace(optimizer, "Optimizer._all_reduce_sum_gradients", list)


def is_inside_another_optimizer(optimizer: keras.Optimizer) -> bool:
    """Whether one is building it or applying gradients. No optimizer has a link to its wrapper,
    but a `LossScaleOptimizer` builds with tracking off, and others open a name scope."""
    scopes = _load("keras.src.backend.common.global_state.get_global_attribute")("name_scope_stack")
    owners = [scope.caller for scope in scopes or () if scope.caller is not optimizer]
    is_tracking = _load("keras.src.utils.tracking.is_tracking_enabled")()
    return not is_tracking or any(isinstance(owner, keras.Optimizer) for owner in owners)


def optimizer_strategy(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    """The strategy in whose scope the optimizer was made."""
    return get(optimizer, "Optimizer._distribution_strategy")


def leaves(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that really update variables."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return leaves(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def built_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(get(optimizer, "Optimizer._trainable_variables"))


def set_optimized_variables(
    optimizer: keras.Optimizer, variables: Sequence[keras.Variable]
) -> None:
    """It is built for parts of these."""
    vars(optimizer)["hvdtape_optimized"] = tuple(variables)


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer trains."""
    variables = list(vars(optimizer).get("hvdtape_optimized") or built_variables(optimizer))
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if is_wrapper and optimizer.built and not variables:  # In Keras 3.5 it keeps no list.
        return optimized_variables(optimizer.inner_optimizer)
    return variables


def optimizer_attributes(optimizer: keras.Optimizer) -> list[object]:
    """All that an optimizer holds, but for the base class's two lists of variables."""
    lists = [get(optimizer, f"Optimizer.{name}") for name in ("_variables", "_trainable_variables")]
    held = (v for name, v in vars(optimizer).items() if not name.startswith(("_self_", "hvdtape_")))
    return [value for value in held if not any(value is v for v in lists)]


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """With all its settings, of which a config would lose some, and with no method replaced."""
    rate = get(optimizer, "Optimizer._learning_rate")
    other = object.__new__(type(optimizer))
    is_variable = learning_rate_variable(optimizer) is not None
    keras.Optimizer.__init__(other, float(rate) if is_variable else rate, name=optimizer.name)
    for name, value in list(vars(optimizer).items()):
        is_plain = value is None or isinstance(value, int | float | str)
        is_ours = callable(value) and hasattr(keras.Optimizer, name)
        if is_plain or not (name in vars(other) or is_ours or name.startswith("_self_")):
            is_container = isinstance(value, list | dict | set)
            setattr(other, name, _plain_container(value) if is_container else value)
    other.built = False
    return other


def _plain_container(container: list | dict | set) -> object:
    kind = next(kind for kind in (list, dict, set) if isinstance(container, kind))
    return kind(container) if hasattr(container, "tracker") else copy.copy(container)


def unbuild(optimizer: keras.Optimizer) -> None:
    """Drops all variables but the counter and the learning rate."""
    kept = {id(call_counter(optimizer)), id(learning_rate_variable(optimizer))}
    dropped = {id(v): v for v in optimizer.variables if id(v) not in kept}
    for variable in dropped.values():
        get(optimizer, "Optimizer._untrack_variable")(variable)
    for name, value in list(vars(optimizer).items()):
        if id(value) in dropped:
            delattr(optimizer, name)
        elif isinstance(value, list | dict) and not name.startswith("_self_"):
            held = list(value.values() if isinstance(value, dict) else value)
            if any(isinstance(v, keras_variable_class()) for v in tf.nest.flatten(held)) and (
                value is not get(optimizer, "Optimizer._variables")
            ):
                setattr(optimizer, name, {} if isinstance(value, dict) else [])
    get(optimizer, "Optimizer._trainable_variables_indices").clear()
    optimizer.built = False


def show_variables_of(optimizer: keras.Optimizer, other: keras.Optimizer) -> None:
    """It goes on updating its own, which are then under `hvdtape_parts`."""
    vars(optimizer)["hvdtape_parts"] = tuple(optimizer.variables)
    vars(optimizer)[_name("Optimizer._variables")] = other.variables


def checkpoint_as(optimizer: keras.Optimizer, other: keras.Optimizer) -> None:
    """Has `tf.train.Checkpoint` save and restore another optimizer in its place."""
    for entry in ("Optimizer._trackable_children", "Optimizer._lookup_dependency"):
        replace(optimizer, entry, get(other, entry))


def checkpoint_entry(read: Callable[[], tf.Tensor], dtype: str) -> dict[str, object]:
    """That of a variable in host memory, which is read only when it is saved."""
    make = _load("tensorflow.python.checkpoint.tensor_callable.Callable")
    return {"VARIABLE_VALUE": make(read, tf.as_dtype(dtype), plain_variable(0, "CPU:0").device)}


def keys_for(optimizer: keras.Optimizer, variable: keras.Variable) -> list[object]:
    """Those under which an optimizer may keep a variable's state."""
    own = get(optimizer, "Optimizer._var_key")(variable)
    return [own, id(variable), getattr(variable, "path", None) or variable.name]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Unless the user has excluded it. The optimizer is built for it."""
    return bool(get(optimizer, "Optimizer._use_weight_decay")(variable))


def exclude_from_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> None:
    """Unlike Keras's method, it adds to the earlier exclusions."""
    key = get(optimizer, "Optimizer._var_key")(variable)
    get(optimizer, "Optimizer._exclude_from_weight_decay").add(key)


def add_accumulators(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    sums = [optimizer.add_variable_from_reference(v, "gradient_accumulator") for v in variables]
    vars(optimizer)[_name("Optimizer._accumulated_gradients")] = sums


def call_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable that counts calls of `apply`, those that only accumulate included."""
    return get(optimizer, "Optimizer._iterations")


def accumulators(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Keras's sums for `gradient_accumulation_steps`, one per optimized variable."""
    return list(get(optimizer, "Optimizer._accumulated_gradients"))


def scale_variable(optimizer: keras.optimizers.LossScaleOptimizer) -> keras.Variable:
    return get(optimizer, "LossScaleOptimizer.dynamic_scale")


def learning_rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """The variable that callbacks change, or None if the rate follows a schedule."""
    rate = get(optimizer, "Optimizer._learning_rate")
    return rate if isinstance(rate, (keras_variable_class(), tf.Variable)) else None


# Keras: layers and models.


def loss_divides_by_replicas() -> bool:
    """Whether `compute_loss` divides a mean by the number of replicas, as from Keras 3.8 on."""
    return tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 8)


@contextlib.contextmanager
def wrapping_losses(
    compile_loss: keras.Loss, wrap: Callable[[keras.Loss], object]
) -> Iterator[None]:
    """Has a built `CompileLoss` call `wrap(loss)` in place of each output's loss."""
    entries = get(compile_loss, "CompileLoss._flat_losses")
    if entries is None:  # Early releases hold the bare losses.
        entries = get(compile_loss, "CompileLoss.flat_losses")
    originals = list(entries)
    for index, entry in enumerate(originals):
        is_record = isinstance(entry, tuple)
        entries[index] = (
            entry._replace(loss=wrap(entry.loss)) if is_record else entry and wrap(entry)
        )
    try:
        yield
    finally:
        entries[:] = originals


def masked_weights(weights: tf.Tensor | None, mask: tf.Tensor | None) -> tf.Tensor | None:
    """Sample weights times a mask, as a Keras loss joins them. Either may be missing."""
    return _load("keras.src.losses.loss.apply_mask")(weights, mask, "float32", "sum")


def is_constructed(layer: keras.Layer) -> bool:
    """The heap also holds layers whose constructor has raised."""
    return _name("Layer._non_trainable_variables") in vars(layer)


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    return list(get(model, "Layer._flatten_layers")())


def record_saved_values(
    model: keras.Model, copy: Callable[[object], _Value]
) -> dict[str, dict[str, _Value]]:
    """What `model.save_weights` would write, by path and name, each value as `copy` returns it."""
    groups: dict[str, dict[str, _Value]] = {}

    class Group(dict):
        def __setitem__(self, name: str, value: object) -> None:
            super().__setitem__(name, copy(value))

    class Recorder(_load("keras.src.saving.saving_lib.H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: object = None) -> dict[str, _Value]:
            return groups.setdefault(path, Group())

    _load("keras.src.saving.saving_lib._save_state")(model, Recorder(), None, "", set())
    return groups


def operations_of(model: keras.Layer) -> list[object]:
    """Of a functional model: its layers, and ops such as `keras.ops.mean` between them."""
    return list(get(model, "Model._operations") or ())


def global_seed_state() -> keras.Variable:
    """That of `keras.random`. Making it must not use up a number that seeds a later layer."""
    before = random.getstate()
    with tf.init_scope():
        state = _load("keras.src.random.seed_generator.global_seed_generator")().state
    random.setstate(before)
    return state


def holder_of_seed() -> tuple[object, str]:
    """What the ops of `tf.random` now take their seed from, and the entry for that attribute."""
    if tf.inside_function():
        return tf.compat.v1.get_default_graph(), "Graph.seed"
    return _load("tensorflow.python.eager.context.context")(), "Context._seed"


def eager_generator() -> random.Random | None:
    """Once there is a global seed, each eager random op takes its own from this."""
    return get(_load("tensorflow.python.eager.context.context")(), "Context._rng")


@contextlib.contextmanager
def keeping_global_seeds() -> Iterator[None]:
    """Those from which Keras's and TensorFlow's eager random ops draw, if they are given none."""
    state = global_seed_state()
    generator = eager_generator()
    with contextlib.ExitStack() as stack:
        stack.callback(state.assign, state.numpy())
        if generator:
            stack.callback(generator.setstate, generator.getstate())
        yield


def is_validation(evaluate_arguments: Mapping[str, object]) -> bool:
    """Whether `fit` itself made this call of `evaluate`."""
    return bool(evaluate_arguments.get(_name("evaluate._use_cached_eval_dataset")))


# Keras 2.


class AlsoForKeras2:
    """What its `fit` asks of a callback, beyond the methods that one of Keras 3 has."""

    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks


def adopt_state(adapter: keras.Optimizer, variables: Sequence[tf.Variable], rate: object) -> None:
    """Has an optimizer of Keras 3 count as built for these, and as having this learning rate."""
    vars(adapter)[_name("Optimizer._trainable_variables")] = list(variables)
    vars(adapter)[_name("Optimizer._learning_rate")] = rate


def adopt_counter(adapter: keras.Optimizer, counter: tf.Variable) -> None:
    vars(adapter)[_name("Optimizer._iterations")] = counter


def legacy_slots(optimizer: object) -> dict[str, dict[str, tf.Variable]]:
    """Those of an optimizer from `optimizers.legacy`, by their variable's key and their name."""
    return get(optimizer, "LegacyOptimizer2._slots")


def slots_in_keras_2(optimizer: object, variable: tf.Variable) -> list[tf.Variable]:
    key = get(variable, "Variable._unique_id")
    if hasattr(optimizer, "get_slot"):
        return list(legacy_slots(optimizer).get(key, {}).values())
    places = get(optimizer, "Optimizer2._index_dict")
    lists = [
        held
        for name, held in vars(optimizer).items()
        if isinstance(held, list) and len(held) == len(places) and key in places
        if name != _name("Optimizer._variables") and not name.startswith("_self_")
    ]
    return [held[places[key]] for held in lists if isinstance(held[places[key]], tf.Variable)]
