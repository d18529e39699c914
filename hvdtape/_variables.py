"""Treats Keras's variables and TensorFlow's alike."""

from typing import Any

import tensorflow as tf

from hvdtape._compat import KerasVariable


def is_variable(value: Any) -> bool:
    return isinstance(value, KerasVariable | tf.Variable)


def unwrap(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, KerasVariable) else variable


def identity(variable: Any) -> int:
    return id(unwrap(variable))


def label(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def local_copies(variable: Any) -> tuple[tf.Variable, ...]:
    """One variable for each of this process's replicas."""
    variable = unwrap(variable)
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def is_seed(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def is_overwritten(variable: Any) -> bool:
    """Its "gradient" is its next value, as for a float8 scale, and takes a maximum."""
    return getattr(variable, "overwrite_with_gradient", False)


def assign_locally(variable: Any, value: Any) -> None:
    for copy in local_copies(variable):
        copy.assign(value)
