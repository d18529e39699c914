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


def require_separable(optimizer: keras.Optimizer) -> None:
    """Refuses a user's optimizer whose update of one variable depends on another. It finds that out
    by training two small variables, together and apart."""
    if _stock_name(optimizer):
        return
    starts, steps = np.split(np.random.default_rng(0).normal(size=(4, 2, 3, 2)).astype("f4"), [1])

    def train(chosen: list[int]) -> list[np.ndarray]:
        copy = keras_compat.unbuilt_copy(optimizer)
        copy.clipnorm = copy.global_clipnorm = copy.gradient_accumulation_steps = None
        variables = [keras.Variable(starts[0, index], name="kernel") for index in chosen]
        with keras_compat.keeping_global_seeds():
            for gradients in steps:
                copy.apply([tf.constant(gradients[index]) for index in chosen], variables)
        return [v.numpy() - starts[0, index] for v, index in zip(variables, chosen, strict=True)]

    # If the optimizer adds noise, the first variable gets the same noise in each run.
    together, again, alone = (train(chosen)[0] for chosen in ([0, 1], [0, 1], [0]))
    if np.allclose(together, again, 1e-4, 0) and not np.allclose(together, alone, 1e-4, 0):
        raise ValueError(
            f"shard_optimizer_state cannot work with {type(optimizer).__name__}, whose update of "
            "one variable depends on the others. Leave it out. For a global norm, use the "
            "optimizer's global_clipnorm."
        )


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
