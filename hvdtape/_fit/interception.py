"""Gets at the arguments of Keras's own `fit` and `evaluate`, also where a subclass calls them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import keras

from hvdtape._compat.types import Keyword, Nest
from hvdtape._fit.trainer import Trainer

Replacement = Callable[[Trainer, Callable[..., Nest], dict[str, Keyword]], Nest]
"""A function that gets the trainer, Keras's method, and that method's arguments by name."""


def intercepting(trainer: Trainer, name: str, replacement: Replacement) -> Callable[..., Nest]:
    """Returns the model's new method."""
    model, kind, stock = trainer.model, type(trainer.model), getattr(keras.Model, name)
    names = list(inspect.signature(stock).parameters)[1:]

    def call_keras(*args: Keyword, **kwargs: Keyword) -> Nest:
        arguments = dict(**dict(zip(names, args, strict=False)), **kwargs)
        with _of_class(model, kind), trainer.within(awaited_call=None):
            return replacement(trainer.follow_job(), stock.__get__(model), arguments)

    if getattr(kind, name) is stock:
        return functools.wraps(stock.__get__(model))(call_keras)
    # With this class before Keras's in the MRO, the subclass's `super()` call arrives here.
    before_keras = type("Distributed", (keras.Model,), {name: staticmethod(call_keras)})
    joined = type(kind.__name__, (kind, before_keras), {"__module__": kind.__module__})

    @functools.wraps(getattr(kind, name).__get__(model))
    def call_subclass(*args: Keyword, **kwargs: Keyword) -> Nest:
        with _of_class(model, joined), trainer.within(awaited_call=name):
            return getattr(kind, name)(model, *args, **kwargs)

    return call_subclass


@contextlib.contextmanager
def _of_class(model: keras.Model, kind: type) -> Iterator[None]:
    before = type(model)
    object.__setattr__(model, "__class__", kind)
    try:
        yield
    finally:
        object.__setattr__(model, "__class__", before)
