"""Treats Keras's variables and TensorFlow's alike."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Protocol

import tensorflow as tf

from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.types import Variable

_LISTENERS = "hvdtape_listeners"


class Listener(Protocol):
    def on_assignment(self) -> None: ...


def is_variable(value: object) -> bool:
    return isinstance(value, (keras_compat.keras_variable_class(), tf.Variable))


def unwrap(variable: Variable) -> tf.Variable:
    """The TensorFlow variable in a Keras one. Anything else is returned as it is."""
    # A gathered table's `value` is all its rows.
    if (shard := getattr(variable, "hvdtape_shard", None)) is not None:
        return shard
    is_keras = isinstance(variable, keras_compat.keras_variable_class())
    return variable.value if is_keras else variable


def identity(variable: Variable) -> int:
    return id(unwrap(variable))


class VariableSet:
    """An ordered set, in which a Keras variable and the TensorFlow variable inside it are equal."""

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self._members = {identity(variable): variable for variable in variables}

    def add(self, variable: Variable) -> None:
        self._members[identity(variable)] = variable

    def __contains__(self, variable: object) -> bool:
        return bool(self._members) and identity(variable) in self._members

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)


def label(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def local_copies(variable: Variable) -> tuple[tf.Variable, ...]:
    """One variable for each of this process's replicas."""
    variable = unwrap(variable)
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def creation_number(variable: Variable) -> int:
    return tf_compat.creation_number(local_copies(variable)[0])


def is_seed(variable: Variable) -> bool:
    """Whether it is a seed generator's state. That has no link to its owner, so its name must
    tell."""
    named = variable.name == "seed_generator_state"
    return named and tuple(variable.shape) == (2,) and unwrap(variable).dtype.is_integer


def as_rows(variable: Variable) -> Variable | None:
    """If this is a rank's rows of a `ShardedEmbedding`, or of state that has the table's shape,
    returns the Keras variable that knows the table."""
    return getattr(unwrap(variable), "hvdtape_rows", None)


def is_overwritten(variable: Variable) -> bool:
    """Whether the variable's "gradient" is really its next value, as for a float8 scale. Such
    gradients are reduced by their maximum."""
    return getattr(variable, "overwrite_with_gradient", False)


def assign_locally(variable: Variable, value: tf.types.experimental.TensorLike) -> None:
    for copy in local_copies(variable):
        copy.assign(value)
    _report_assignment(variable)


def listen_to(variable: Variable, listener: Listener) -> None:
    """Tells `listener` of each eager assignment to a Keras variable. It holds the listener
    weakly."""
    if _LISTENERS not in vars(variable):
        vars(variable)[_LISTENERS] = weakref.WeakSet()

        def assign(value: tf.types.experimental.TensorLike) -> object:
            _report_assignment(variable)
            return stock(value)

        stock = private.replace(variable, "Variable.assign", assign)
    vars(variable)[_LISTENERS].add(listener)


def _report_assignment(variable: Variable) -> None:
    for listener in getattr(variable, _LISTENERS, ()) if tf.executing_eagerly() else ():
        listener.on_assignment()
