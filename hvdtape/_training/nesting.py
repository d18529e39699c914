"""Makes sure that every update passes through the hook, where optimizers wrap each other."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from hvdtape._training.optimizers import leaves

# Not per thread: under a strategy, Keras calls the inner optimizer from new threads.
_updates_under_way = 0


@contextlib.contextmanager
def updating() -> Iterator[None]:
    global _updates_under_way
    _updates_under_way += 1
    try:
        yield
    finally:
        _updates_under_way -= 1


def guard_inner(optimizer: Any) -> None:
    for leaf in leaves(optimizer):
        if leaf is not optimizer:
            leaf.apply = functools.partial(_apply_inner, leaf)


def _apply_inner(leaf: Any, *args: Any, **kwargs: Any) -> Any:
    if not _updates_under_way:
        raise ValueError(
            "This optimizer is inside a hooked one, so calling it directly would reduce nothing. "
            "Use the optimizer that hvd.DistributedOptimizer returned, or model.optimizer."
        )
    return type(leaf).apply(leaf, *args, **kwargs)


def refuse_wrapper(optimizer: Any) -> None:
    """An optimizer has no link to one that wraps it, so this looks at who is calling."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.optimizers.Optimizer) and caller is not optimizer:
            raise ValueError(
                f"A hooked optimizer was wrapped in a {type(caller).__name__}, which could "
                "skip the reduction on some ranks. Wrap first and hook the result, or pass a "
                "plain optimizer to compile() and call hvd.distribute(model)."
            )
