"""Refuses a save for which this rank lacks a part of the optimizer's state."""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from hvdtape._compat import heap, keras_compat, private
from hvdtape._compat.types import Keyword

_METHODS = ("Model.save", "Model.save_weights", "Model.get_state_tree")


def guard_models(optimizer: keras.Optimizer, require_whole: Callable[[], None]) -> None:
    """Makes the optimizer's models check before they save. Keras truncates a file before it asks
    the optimizer for its state, so a check there would come too late."""

    def check(model: keras.Model) -> None:
        if _holds(model, optimizer):  # The model may have been compiled with another one since.
            require_whole()

    for model in models_of(optimizer):
        guard(model, functools.partial(check, model))


def models_of(optimizer: keras.Optimizer) -> list[keras.Model]:
    models = heap.instances_of(keras.Model)
    return [model for model in models if _holds(model, optimizer)]


def _holds(model: keras.Model, optimizer: keras.Optimizer) -> bool:
    return any(held is optimizer for held in vars(model).values())


def guard(model: keras.Model, check: Callable[[], None], *more_methods: str) -> None:
    for entry in (*_METHODS, *more_methods):
        if private.has(model, entry):  # Early releases have no state tree.
            private.replace(model, entry, _after(check, private.get(model, entry)))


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
