"""Looks into Keras's optimizers, some of which wrap others."""

from collections.abc import Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from hvdtape._compat import keras_compat
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import identity, is_overwritten, is_variable
from hvdtape._ops.reduction.reducer import scale


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the outermost optimizers that the model and its layers hold, such as a GAN's two."""
    own = getattr(model, "optimizer", None)
    found = {id(own): own} if own is not None else {}
    for value in (
        value for layer in keras_compat.layers_of(model) for value in vars(layer).values()
    ):
        held = value.values() if isinstance(value, dict) else value
        for item in held if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(item, keras.optimizers.Optimizer):
                found[id(item)] = item
    inner = {id(leaf) for outer in found.values() for leaf in leaves(outer) if leaf is not outer}
    return [optimizer for key, optimizer in found.items() if key not in inner]


def has_own_apply(optimizer: keras.Optimizer) -> bool:
    """Whether the user has overridden or replaced a method that takes the gradients."""
    methods = (optimizer.apply, optimizer.apply_gradients)
    modules = (getattr(getattr(m, "func", m), "__module__", None) or "" for m in methods)
    is_replaced = any(hasattr(m, "__wrapped__") and not hasattr(m, "__self__") for m in methods)
    return is_replaced or not all(name.startswith(("keras.", "hvdtape.")) for name in modules)


def build(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Builds the optimizer as its first `apply` would, so that its variables get the same paths."""
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))
    optimizer.built = True


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale(optimizer: keras.Optimizer) -> tf.Tensor | float | None:
    """The factor that the optimizer expects its gradients to carry."""
    if scales_loss(optimizer):
        return keras.ops.convert_to_tensor(keras_compat.scale_variable(optimizer))
    return optimizer.loss_scale_factor


def scale_gradients(
    gradients: Sequence[Gradient], variables: Sequence[Variable], factor: tf.Tensor | None
) -> list[Gradient]:
    pairs = zip(gradients, variables, strict=True)
    return [g if is_overwritten(v) else scale(g, factor) for g, v in pairs]


def are_finite(gradients: Iterable[Gradient]) -> tf.Tensor:
    values = (_values(gradient) for gradient in gradients if gradient is not None)
    return tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(v)) for v in values)])


def square_of(gradient: Gradient, loss_factor: tf.Tensor | None = None) -> tf.Tensor:
    """Returns a gradient's squared norm. A sparse one must have each row once."""
    values = tf.cast(_values(gradient), tf.float32)
    return tf.reduce_sum(tf.square(values if loss_factor is None else values / loss_factor))


def clipping_factor(leaf: keras.Optimizer, square: tf.Tensor) -> tf.Tensor:
    """Returns what the optimizer would multiply gradients of this squared norm by. As in Keras, a
    global norm that is not finite gives NaN."""
    limit, norm = leaf.clipnorm or leaf.global_clipnorm, tf.sqrt(square)
    return limit / tf.maximum(norm, limit) + (0 if leaf.clipnorm else norm - norm)


def _values(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def own_variables(owner: keras.Optimizer | keras.Layer) -> list[Variable]:
    """Returns the variables that this rank really holds. With sharded state, those are its
    shards."""
    inner = leaves(owner) if isinstance(owner, keras.Optimizer) else []
    sharded = [leaf for leaf in inner if "hvdtape_parts" in vars(leaf)]
    wholes = {id(variable) for leaf in sharded for variable in leaf.variables}
    plain = [variable for variable in owner.variables if id(variable) not in wholes]
    return [*plain, *(part for leaf in sharded for part in vars(leaf)["hvdtape_parts"])]


def slots_of(optimizer: keras.Optimizer, variables: Iterable[Variable]) -> list[Variable]:
    """The state that an optimizer keeps for these variables, such as their momentum."""
    wanted = set(map(identity, variables))
    owners = [(leaf, owners_of(leaf)) for leaf in leaves(optimizer) if wanted]
    return [v for leaf, found in owners for v in own_variables(leaf) if found.get(id(v)) in wanted]


def owners_of(leaf: keras.Optimizer) -> dict[int, int]:
    """Maps the `id` of each slot variable to the identity of the variable that it belongs to.

    Keras keeps no such link, so a slot is found by its position: in a list with an entry for each
    variable, or in a dict under the variable's path or id. Accumulators are left out.
    """
    built, owners = keras_compat.built_variables(leaf), {}
    sums = (
        keras_compat.accumulators(leaf) if leaf.built and leaf.gradient_accumulation_steps else []
    )

    def search(held: object) -> None:
        entries = []
        if isinstance(held, Mapping):
            keys = [
                (v, key) for v in built for key in keras_compat.keys_for(leaf, v) if key in held
            ]
            entries = [(variable, held[key]) for variable, key in keys]
            for inner in () if keys else held.values():
                search(inner)
        elif isinstance(held, list | tuple) and len(held) == len(built):
            entries = list(zip(built, held, strict=True))
        for variable, entry in entries:
            found = filter(is_variable, tf.nest.flatten(entry))
            owners.update(dict.fromkeys(map(id, found), identity(variable)))

    for attribute in keras_compat.optimizer_attributes(leaf):
        search(attribute)
    for total in sums:
        owners.pop(id(total), None)
    return owners
