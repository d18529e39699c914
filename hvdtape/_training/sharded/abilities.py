"""Finds out how an optimizer's work may be divided."""

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat import keras_compat, private
from hvdtape._compat.types import Variable

_BY_ELEMENT = (
    *("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop"),
    *("SGD", "ScheduleFreeAdamW"),
)


def updates_by_element(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Whether each value's update depends on nothing of the variable but that value."""
    name = _stock_name(optimizer)
    if name == "Muon":
        return bool(private.get(optimizer, "Muon._should_use_adamw")(variable))
    return name in _BY_ELEMENT


def updates_by_row(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Whether each row's update depends on no other. A user's optimizer is tried on a small
    variable, whole and in part."""
    if _stock_name(optimizer):
        return updates_by_element(optimizer, variable)
    with tf.init_scope():
        whole, part = (_change(optimizer, [rows]) for rows in (slice(6), slice(3)))
    return bool(np.allclose(whole[:3], part, 1e-4, 0))


def require_separable(optimizer: keras.Optimizer) -> None:
    """Refuses a user's optimizer whose update of one variable depends on another. It finds that out
    by training two small variables, together and apart."""
    if _stock_name(optimizer):
        return
    both = [slice(3), slice(3, 6)]
    # If the optimizer adds noise, the first variable gets the same noise in each run.
    together, again, alone = (_change(optimizer, chosen) for chosen in (both, both, both[:1]))
    if np.allclose(together, again, 1e-4, 0) and not np.allclose(together, alone, 1e-4, 0):
        raise ValueError(
            f"shard_optimizer_state cannot work with {type(optimizer).__name__}, whose update of "
            "one variable depends on the others. Leave it out. For a global norm, use the "
            "optimizer's global_clipnorm."
        )


def _change(optimizer: keras.Optimizer, chosen: list[slice]) -> np.ndarray:
    """Trains a variable for each slice of some fixed rows, and returns the first's change."""
    start, *steps = np.random.default_rng(0).normal(size=(4, 6, 2)).astype("f4")
    copy = keras_compat.unbuilt_copy(optimizer)
    copy.clipnorm = copy.global_clipnorm = copy.gradient_accumulation_steps = None
    variables = [keras.Variable(start[rows], name="kernel") for rows in chosen]
    with keras_compat.keeping_global_seeds():
        for gradients in steps:
            copy.apply([tf.constant(gradients[rows]) for rows in chosen], variables)
    return np.asarray(variables[0].numpy() - start[chosen[0]])


def _stock_name(optimizer: keras.Optimizer) -> str | None:
    """Returns the name of Keras's class, or None if a subclass overrides more than its
    constructor."""
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("keras."):
            return kind.__name__
        methods = {name for name, value in vars(kind).items() if hasattr(value, "__get__")}
        if methods - {"__init__", "__dict__", "__weakref__", "get_config", "from_config"}:
            return None
    return None
