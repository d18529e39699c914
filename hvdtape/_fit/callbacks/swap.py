"""Lets `SwapEMAWeights` work with an optimizer whose state no rank has whole."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace

import keras

from hvdtape._compat import keras_compat, private
from hvdtape._compat.keras_compat import leaves
from hvdtape._fit.callbacks.selection import Callbacks, JobCallbacks
from hvdtape._fit.state import ModelState


def swap_together(
    state: ModelState, job: JobCallbacks, callbacks: Callbacks, cleanup: contextlib.ExitStack
) -> None:
    """Has the ranks gather the weights after a swap, since `SwapEMAWeights` sees only their
    parts."""
    if not (state.shardings and job.any("swaps")):
        return
    if not job.same("swaps"):
        raise ValueError("With shard_optimizer_state=True, give SwapEMAWeights to every rank.")

    def together(callback: keras.callbacks.Callback, stock: Callable[[], None]) -> None:
        # Older Keras pairs the averages with the model's variables, so it is shown the parts.
        optimizer = callback.model.optimizer
        parts = [part for leaf in leaves(optimizer) for part in keras_compat.built_variables(leaf)]
        with contextlib.ExitStack() as stack:
            stack.callback(callback.set_model, callback.model)
            callback.set_model(SimpleNamespace(optimizer=optimizer, trainable_variables=parts))
            for sharding in state.shardings:
                stack.enter_context(sharding.editing())
            stock()

    for callback in (c for c in callbacks if isinstance(c, keras.callbacks.SwapEMAWeights)):
        for entry in ("SwapEMAWeights._swap_variables", "SwapEMAWeights._finalize_ema_values"):
            method = functools.partial(together, callback, private.get(callback, entry))
            cleanup.enter_context(private.replacing(callback, entry, method))
