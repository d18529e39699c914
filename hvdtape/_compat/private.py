"""Lists the private attributes of TensorFlow, Keras and Grain that hvdtape uses, and reaches them.

A release that drops one makes the job stop with a message, instead of training wrongly. An entry
is written "Class.attribute", and a 2 at the end of the class stands for Keras 2. The three files
that end in `compat` or `keras2` import private modules, through `load`.
"""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

_TENSORFLOW = {
    "CollectiveLauncher": "_get_ordering_token _group_key _group_size _next_instance_key",
    "ConcreteFunction": "_call_flat",
    "Context": "_rng _seed",
    "CrossDeviceOps": "_launchers",
    "Dataset": (
        "_batch_size _buffer_size _deterministic _drop_remainder _filename _flat_structure "
        "_functions _inputs _reshuffle_each_iteration _seed _seed2 _tensors"
    ),
    "Function": "_function_cache _key_for_call_stats",
    "Graph": "_add_function_recursive _create_op_internal _get_function",
    "Iterator": "_iterator_resource",
    "Operation": "_add_control_input _control_outputs _set_attr",
    "Strategy": "_extended",
    "StrategyExtended": "_cross_device_ops",
    "Tensor": "_id _keras_mask",
    "TypeSpec": "_value_specs",
    "Variable": "_handle _serialize_to_tensors _unique_id _value",
}
_KERAS = {
    "Adagrad": "_accumulators",
    "BatchNormalization": "_moments",
    "CompileLoss": "_flat_losses",
    "DataAdapter": "_dataset _inputs _shuffle",
    "EpochIterator": (
        "_current_iterator _distributed_dataset _epoch_iterator _num_batches _steps_seen"
    ),
    "Functional": "_run_through_graph",
    "H5IOStore": "_h5_entry_group",
    "Layer": "_flatten_layers _get_own_losses _losses _non_trainable_variables",
    "MeanMetricWrapper": "_fn _fn_kwargs",
    "Model": (
        "_compile_loss _compile_metrics _get_metrics_result_or_logs _initial_epoch _loss_tracker "
        "_maybe_symbolic_build _symbolic_build"
    ),
    "ModelCheckpoint": "_save_model",
    "Muon": "_should_use_adamw",
    "Optimizer": (
        "_accumulated_gradients _all_reduce_sum_gradients _backend_apply_gradients "
        "_backend_update_step _clip_gradients _distribution_strategy _exclude_from_weight_decay "
        "_get_current_learning_rate _get_variable_index _iterations _learning_rate "
        "_lookup_dependency _model_variables_moving_average "
        "_overwrite_model_variables_with_average_value _trackable_children _trainable_variables "
        "_trainable_variables_indices _untrack_variable _update_model_variables_moving_average "
        "_use_weight_decay _var_key _variables"
    ),
    "OrbaxCheckpoint": "_save_checkpoint",
    "SwapEMAWeights": "_finalize_ema_values _swap_variables",
    "TensorBoard": "_start_batch _stop_batch",
}
_KERAS_2 = {
    "LegacyOptimizer2": "_aggregate_gradients _compute_gradients _slots",
    "LossScaleOptimizer2": "_loss_scale",
    "Optimizer2": "_create_all_weights _index_dict _is_wrapped_by_loss_scale_optimizer",
}
_GRAIN = {
    "GrainDataset": "_batch_size _parents _reseed_each_epoch _seed _start _step _update_length"
}
ATTRIBUTES = {
    f"{owner}.{name}"
    for owner, names in (_TENSORFLOW | _KERAS | _KERAS_2 | _GRAIN).items()
    for name in names.split()
}

SET_IN = {
    "Context._rng": "tensorflow.python.eager.context",
    "Dataset._batch_size": "tensorflow.python.data.ops.batch_op",
    "Function._function_cache": "tensorflow.python.eager.polymorphic_function.polymorphic_function",
    "TypeSpec._value_specs": "tensorflow.python.distribute.values",
    "Variable._handle": "tensorflow.python.ops.resource_variable_ops",
    "DataAdapter._dataset": "keras.src.trainers.data_adapters.tf_dataset_adapter",
    "DataAdapter._inputs": "keras.src.trainers.data_adapters.array_data_adapter",
    "EpochIterator._current_iterator": "keras.src.trainers.epoch_iterator",
    "Layer._non_trainable_variables": "keras.src.layers.layer",
    "Model._loss_tracker": "keras.src.trainers.trainer",
    "Optimizer._model_variables_moving_average": "keras.src.optimizers.base_optimizer",
    "Optimizer2._is_wrapped_by_loss_scale_optimizer": (
        "tf_keras.src.mixed_precision.loss_scale_optimizer"
    ),
}
"""Attributes that only some objects have, and the module that sets each. If the framework renamed
one, every object would seem to lack it. So `get` also checks that the module has the name."""


def get(owner: object, entry: str) -> Any:
    """Returns the attribute. It is None if the entry is in `SET_IN` and this object lacks it."""
    name = attribute_name(entry)
    try:
        return getattr(owner, name)
    except AttributeError:
        if entry not in SET_IN:
            raise unsupported(name) from None
    require_in_source(SET_IN[entry], name)
    return None


def has(owner: object, entry: str) -> bool:
    """Whether an attribute exists. Use it only where hvdtape has another way in releases without
    it."""
    return hasattr(owner, attribute_name(entry))


def replace(owner: object, entry: str, value: object) -> Any:
    """Sets an attribute of one instance, public or private, and returns what it was."""
    previous = get(owner, entry)
    setattr(owner, attribute_name(entry), value)
    return previous


@contextlib.contextmanager
def replacing(owner: object, entry: str, method: Callable[..., object]) -> Iterator[None]:
    """As `replace`, until the context ends."""
    own = vars(owner).get(attribute_name(entry))
    replace(owner, entry, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, attribute_name(entry))
        else:
            setattr(owner, attribute_name(entry), own)


@functools.cache
def load(path: str) -> Any:
    """Imports a name from a private module."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise unsupported(path) from None


@functools.cache
def require_in_source(module: str, name: str) -> None:
    try:
        source = inspect.getsource(importlib.import_module(module))
    except ImportError:
        raise unsupported(module) from None
    if not re.search(rf"\b{name}\b", source):
        raise unsupported(name)


def attribute_name(entry: str) -> str:
    name = entry.rpartition(".")[2]
    assert entry in ATTRIBUTES or not name.startswith("_"), f"List {entry} in {__name__}."
    return name


def unsupported(name: str) -> RuntimeError:
    return RuntimeError(
        f"hvdtape needs `{name}`, which TensorFlow {tf.__version__} with Keras "
        f"{keras.__version__} does not have. Install the versions that docs/tested.md lists, "
        "or upgrade hvdtape."
    )
