"""Refuses a save for which this rank lacks a part of the optimizer's state."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.types import Keyword

_METHODS = ("Model.save", "Model.save_weights", "Model.get_state_tree")


def guard_models(optimizer: keras.Optimizer, require_whole: Callable[[], None]) -> None:
    """Makes the optimizer's models check before they save. Keras truncates a file before it asks
    the optimizer for its state, so a check there would come too late."""

    def holds(model: keras.Model) -> bool:
        return any(held is optimizer for held in vars(model).values())

    def check(model: keras.Model) -> None:
        if holds(model):  # The model may have been compiled with another optimizer since.
            require_whole()

    for model in filter(holds, tf_compat.instances_of(keras.Model, frozen_too=False)):
        for entry in _METHODS:
            if private.has(model, entry):  # Early releases have no state tree.
                stock = private.get(model, entry)
                private.replace(model, entry, _after(functools.partial(check, model), stock))


def guard_sums(leaf: keras.Optimizer, require_whole: Callable[[], None]) -> None:
    """Checks before accumulators are saved, by Keras or by `tf.train.Checkpoint`."""
    entry, first = "Optimizer.save_own_variables", keras_compat.accumulators(leaf)[0]
    private.replace(leaf, entry, _after(require_whole, private.get(leaf, entry)))
    read = _after(require_whole, first.value.read_value)
    tensors = functools.partial(keras_compat.checkpoint_entry, read, first.dtype)
    private.replace(first, "Variable._serialize_to_tensors", tensors)


def _after(check: Callable[[], None], stock: Callable[..., Keyword]) -> Callable[..., Keyword]:
    @functools.wraps(stock)
    def checked(*args: Keyword, **kwargs: Keyword) -> Keyword:
        if tf.executing_eagerly():
            check()
        return stock(*args, **kwargs)

    return checked
