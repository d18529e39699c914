"""What hvdtape does through Keras 3's private names."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import h5py
import keras
import tensorflow as tf

from hvdtape._compat.private import attribute_name, get, has, load, replace, require_in_source
from hvdtape._compat.tf_compat import eager_generator, plain_variable

if keras.backend.backend() != "tensorflow":
    raise RuntimeError(
        f"hvdtape needs Keras's TensorFlow backend, but Keras uses {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing keras."
    )


CALLBACK_STATE = {
    "EarlyStopping": ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "ReduceLROnPlateau": ("best", "cooldown_counter", "wait"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}
"""The attributes in which Keras's callbacks keep what they have learnt."""

WRAPPED_FUNCTION = ("fn", "_fn")
"""Where a Keras loss, and a Keras metric, keep the function that they wrap."""

KNOWS_TABLES = "hvdtape_knows_tables"
"""Marks an optimizer that needs no more preparing for sharded tables."""

_Value = TypeVar("_Value")


# Variables and optimizers.


def keras_variable_class() -> type:
    """Returns the class of a layer's weights, which in Keras 3.5 is not `keras.Variable`."""
    return load("keras.src.backend.Variable")


def disable_replica_sum(optimizer: keras.Optimizer) -> None:
    """Stops Keras from summing gradients across a strategy's replicas."""
    replace(optimizer, "Optimizer._all_reduce_sum_gradients", list)


def is_inside_another_optimizer(optimizer: keras.Optimizer) -> bool:
    """Whether an outer optimizer is now building this one, or applying gradients through it.

    An optimizer has no link to its wrapper. But a `LossScaleOptimizer` builds with tracking off,
    and other wrappers open a name scope.
    """
    scopes = load("keras.src.backend.common.global_state.get_global_attribute")("name_scope_stack")
    owners = [scope.caller for scope in scopes or () if scope.caller is not optimizer]
    is_tracking = load("keras.src.utils.tracking.is_tracking_enabled")()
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
    """Records the model's variables, for an optimizer that is built only for shards of them."""
    vars(optimizer)["hvdtape_optimized"] = tuple(variables)


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer trains."""
    variables = list(vars(optimizer).get("hvdtape_optimized") or built_variables(optimizer))
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if is_wrapper and optimizer.built and not variables:  # In Keras 3.5 it keeps no list.
        return optimized_variables(optimizer.inner_optimizer)
    return variables


def optimizer_attributes(optimizer: keras.Optimizer) -> list[object]:
    """Returns the optimizer's attributes, except for the base class's two lists of variables."""
    lists = [get(optimizer, f"Optimizer.{name}") for name in ("_variables", "_trainable_variables")]
    held = (v for name, v in vars(optimizer).items() if not name.startswith(("_self_", "hvdtape_")))
    return [value for value in held if not any(value is v for v in lists)]


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Copies an optimizer without its state or its hook. A copy made from its config would lose
    settings, such as the exclusions from weight decay."""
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
    other.built, vars(other)[KNOWS_TABLES] = False, True  # It trains none.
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
    """Makes `optimizer.variables` list those of `other`. The variables that it really updates are
    kept in `hvdtape_parts`."""
    vars(optimizer)["hvdtape_parts"] = tuple(optimizer.variables)
    vars(optimizer)[attribute_name("Optimizer._variables")] = other.variables


def checkpoint_as(optimizer: keras.Optimizer, other: keras.Optimizer) -> None:
    """Has `tf.train.Checkpoint` save and restore another optimizer in its place."""
    for entry in ("Optimizer._trackable_children", "Optimizer._lookup_dependency"):
        replace(optimizer, entry, get(other, entry))


def checkpoint_entry(read: Callable[[], tf.Tensor], dtype: str) -> dict[str, object]:
    """Returns a checkpoint entry that looks like a host variable's, and calls `read` when saved."""
    make = load("tensorflow.python.checkpoint.tensor_callable.Callable")
    return {"VARIABLE_VALUE": make(read, tf.as_dtype(dtype), plain_variable(0, "CPU:0").device)}


def keys_for(optimizer: keras.Optimizer, variable: keras.Variable) -> list[object]:
    """Returns the keys under which an optimizer may keep a variable's state."""
    own = get(optimizer, "Optimizer._var_key")(variable)
    return [own, id(variable), getattr(variable, "path", None) or variable.name]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Whether weight decay applies to this variable, for which the optimizer must be built."""
    return bool(get(optimizer, "Optimizer._use_weight_decay")(variable))


def exclude_from_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> None:
    """Adds a variable to those that are excluded from weight decay. Keras's method replaces
    them."""
    key = get(optimizer, "Optimizer._var_key")(variable)
    get(optimizer, "Optimizer._exclude_from_weight_decay").add(key)


def add_accumulators(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    sums = [optimizer.add_variable_from_reference(v, "gradient_accumulator") for v in variables]
    vars(optimizer)[attribute_name("Optimizer._accumulated_gradients")] = sums


def call_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The variable that counts calls of `apply`, those that only accumulate included."""
    return get(optimizer, "Optimizer._iterations")


def accumulators(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Keras's sums for `gradient_accumulation_steps`, one per optimized variable."""
    return list(get(optimizer, "Optimizer._accumulated_gradients"))


def adagrad_sums(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Variable:
    place = get(optimizer, "Optimizer._get_variable_index")(variable)
    return get(optimizer, "Adagrad._accumulators")[place]


def scale_variable(optimizer: keras.optimizers.LossScaleOptimizer) -> keras.Variable:
    return get(optimizer, "LossScaleOptimizer.dynamic_scale")


def learning_rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """The variable that callbacks change, or None if the rate follows a schedule."""
    rate = get(optimizer, "Optimizer._learning_rate")
    return rate if isinstance(rate, (keras_variable_class(), tf.Variable)) else None


# Layers and models.


def loss_divides_by_replicas() -> bool:
    """Whether `compute_loss` divides a mean by the number of replicas, as from Keras 3.8 on."""
    return tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 8)


@contextlib.contextmanager
def wrapping_losses(
    compile_loss: keras.Loss, wrap: Callable[[keras.Loss], object]
) -> Iterator[None]:
    """Has a built `CompileLoss` call `wrap(loss)` in place of each output's loss."""
    name = "CompileLoss._flat_losses"  # Early releases hold the bare losses, under another name.
    entries = get(compile_loss, name if has(compile_loss, name) else "CompileLoss.flat_losses")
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


def mask_of(tensor: object) -> tf.Tensor | None:
    """Returns the Keras mask that a layer has attached to its output, if any."""
    _require_masks_on_tensors()
    return getattr(tensor, attribute_name("Tensor._keras_mask"), None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor) -> None:
    setattr(tensor, attribute_name("Tensor._keras_mask"), mask)


@functools.cache
def _require_masks_on_tensors() -> None:
    """If Keras kept masks elsewhere, padded tokens would silently count in the ranks' weights."""
    with tf.init_scope(), tf.device("CPU:0"):
        masked = keras.layers.Masking(name="hvdtape_probe", dtype="float32")(tf.ones([1, 1, 1]))
    get(masked, "Tensor._keras_mask")


def masked_weights(weights: tf.Tensor | None, mask: tf.Tensor | None) -> tf.Tensor | None:
    """Sample weights times a mask, as a Keras loss joins them. Either may be missing."""
    return load("keras.src.losses.loss.apply_mask")(weights, mask, "float32", "sum")


def is_constructed(layer: keras.Layer) -> bool:
    """Whether the layer's constructor has finished. A search of the heap also finds others."""
    return get(layer, "Layer._non_trainable_variables") is not None


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    return list(get(model, "Layer._flatten_layers")())


def is_saved_as_in_keras(owner: keras.Layer | keras.Optimizer) -> bool:
    methods = (owner.save_own_variables, owner.load_own_variables)
    return all(getattr(method, "__module__", "").startswith("keras.") for method in methods)


def hdf5_group(store: object) -> h5py.Group | None:
    """Returns the group behind the store of `save_own_variables` or `load_own_variables`, if that
    is a plain file's."""
    if type(store).__name__ not in ("H5IOStore", "H5Entry"):  # Early releases have the second.
        return None
    entry = "H5IOStore._h5_entry_group"
    group = get(store, entry if has(store, entry) else "H5Entry.group")
    return group if isinstance(group, h5py.Group) else None


def record_saved_values(
    model: keras.Model, copy: Callable[[object], _Value]
) -> dict[str, dict[str, _Value]]:
    """What `model.save_weights` would write, by path and name, each value as `copy` returns it."""
    groups: dict[str, dict[str, _Value]] = {}

    class Group(dict):
        def __setitem__(self, name: str, value: object) -> None:
            super().__setitem__(name, copy(value))

    class Recorder(load("keras.src.saving.saving_lib.H5IOStore")):  # type: ignore[misc]
        def __init__(self) -> None:
            pass

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: object = None) -> dict[str, _Value]:
            return groups.setdefault(path, Group())

    load("keras.src.saving.saving_lib._save_state")(model, Recorder(), None, "", set())
    return groups


def operations_of(model: keras.Layer) -> list[object]:
    """Returns a functional model's layers, and the ops between them, such as `keras.ops.mean`."""
    return list(model.operations) if isinstance(model, keras.Function) else []


def global_seed_state() -> keras.Variable:
    """Returns the state of the global generator of `keras.random`. Creating that must not advance
    Python's generator, which seeds later layers."""
    before = random.getstate()
    with tf.init_scope():
        state = load("keras.src.random.seed_generator.global_seed_generator")().state
    random.setstate(before)
    return state


@contextlib.contextmanager
def keeping_global_seeds() -> Iterator[None]:
    """Restores, on exit, the global generators from which unseeded eager random ops draw."""
    state = global_seed_state()
    generator = eager_generator()
    with contextlib.ExitStack() as stack:
        stack.callback(state.assign, state.numpy())
        if generator:
            stack.callback(generator.setstate, generator.getstate())
        yield


def is_validation(evaluate_arguments: Mapping[str, object]) -> bool:
    """Whether `fit` itself made this call of `evaluate`."""
    keyword = "_use_cached_eval_dataset"
    require_in_source("keras.src.backend.tensorflow.trainer", keyword)
    return bool(evaluate_arguments.get(keyword))


def learnt_attributes(kind: str) -> tuple[str, ...]:
    """Returns a callback's entry in `CALLBACK_STATE`. It raises if Keras has renamed an attribute,
    which would otherwise be missing from every backup."""
    for name in CALLBACK_STATE[kind]:
        require_in_source(getattr(keras.callbacks, kind).__module__, name)
    return CALLBACK_STATE[kind]


# Data.


def row_gatherer(arrays: object) -> Callable[[tf.Tensor], object]:
    """Converts arrays as `fit` does, and returns a function that takes their rows by index."""
    module = "keras.src.trainers.data_adapters.array_slicing"
    converted = load(f"{module}.convert_to_sliceable")(arrays, target_backend="tensorflow")
    sparse = load(f"{module}.TensorflowSparseWrapper")

    def gather(data: object, rows: tf.Tensor) -> object:
        if isinstance(data, sparse):
            return load(f"{module}.slice_tensorflow_sparse_wrapper")(data, rows)
        if isinstance(data, dict):
            return {name: gather(part, rows) for name, part in data.items()}
        if isinstance(data, list | tuple):
            parts = [gather(part, rows) for part in data]
            return getattr(data, "_make", tuple)(parts)
        return None if data is None else tf.gather(data, rows)

    return functools.partial(gather, converted)
