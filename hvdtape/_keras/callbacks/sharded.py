"""Lets stock callbacks work with an optimizer whose state no rank has whole."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import keras

from hvdtape._base import compat
from hvdtape._base.compat import leaves
from hvdtape._base.types import Keyword, Nest
from hvdtape._keras.callbacks.selection import JobCallbacks
from hvdtape._keras.fit.state import ModelState

Callbacks = list[keras.callbacks.Callback]


class Checkpoints:
    """Holds back what `ModelCheckpoint` saves, until all ranks have come to send their parts.

    At an epoch's end that is at once. After a batch it is a joint decision before the next one,
    since a rank whose data has ended runs no callbacks for it.
    """

    def __init__(self, state: ModelState, job: JobCallbacks) -> None:
        self._state, self._job = state, job
        self._saves: list[Callable[[], object]] = []

    def surround(self, callbacks: Callbacks, cleanup: contextlib.ExitStack) -> Callbacks:
        """Each rank meets the writer after the same callbacks, as those may be collective."""
        meeting, notes = keras.callbacks.LambdaCallback(on_epoch_end=self.meet), self._job.notes
        writer = next(note for note in notes if "ModelCheckpoint" in note["writers"])
        writes = [isinstance(c, keras.callbacks.ModelCheckpoint) for c in callbacks]
        own, result = [type(callback).__name__ for callback in callbacks], list(callbacks)
        places = [place + 1 for place, found in enumerate(writes) if found] or [
            _place_after(writer["types"][:place], own)
            for place, kind in enumerate(writer["writers"])
            if kind == "ModelCheckpoint"
        ]
        for place in reversed(places):
            result.insert(place, meeting)
        for callback in (c for c, found in zip(callbacks, writes, strict=True) if found):
            give = functools.partial(self._give_model, callback.set_model)
            cleanup.callback(callback.set_model, self._state.model)
            cleanup.enter_context(compat.replacing(callback, "Callback.set_model", give))
        return result

    def meet(self, *_: Nest) -> None:
        self.decide(dict(enumerate(self._state.exchange("ModelCheckpoint", bool(self._saves)))))

    def propose(self, position: int) -> bool:
        return bool(self._saves)

    def decide(
        self, proposals: dict[int, bool], leader: int | None = None, position: int = 0
    ) -> None:
        if writers := [rank for rank, saves in proposals.items() if saves]:
            with self._state.gathered([min(writers)]):
                while self._saves:
                    self._saves.pop(0)()

    def _give_model(self, set_model: Callable[[object], None], model: keras.Model) -> None:
        set_model(_SavesLater(model, self._saves))


def _place_after(earlier: Sequence[str], own: Sequence[str]) -> int:
    """In this rank's list of names, after those of the writer's that it has too."""
    place = 0
    for name in earlier:
        place = own.index(name, place) + 1 if name in own[place:] else place
    return place


class _SavesLater:
    def __init__(self, model: keras.Model, saves: list[Callable[[], object]]) -> None:
        self._model, self._saves = model, saves

    def __getattr__(self, name: str) -> Keyword:
        found = getattr(self._model, name)
        if name not in ("save", "save_weights"):
            return found
        return lambda *args, **kwargs: self._saves.append(functools.partial(found, *args, **kwargs))


def swap_together(
    state: ModelState, job: JobCallbacks, callbacks: Callbacks, cleanup: contextlib.ExitStack
) -> None:
    """`SwapEMAWeights` sees only this rank's parts, so the ranks must then share those."""
    if not (state.shardings and job.any("swaps")):
        return
    if not job.same("swaps"):
        raise ValueError("With shard_optimizer_state=True, give SwapEMAWeights to every rank.")

    def together(callback: keras.callbacks.Callback, stock: Callable[[], None]) -> None:
        # Older Keras pairs the averages with the model's variables, so it is shown the parts.
        optimizer = callback.model.optimizer
        parts = [part for leaf in leaves(optimizer) for part in compat.built_variables(leaf)]
        with contextlib.ExitStack() as stack:
            stack.callback(callback.set_model, callback.model)
            callback.set_model(SimpleNamespace(optimizer=optimizer, trainable_variables=parts))
            for sharding in state.shardings:
                stack.enter_context(sharding.editing())
            stock()

    for callback in (c for c in callbacks if isinstance(c, keras.callbacks.SwapEMAWeights)):
        for entry in ("SwapEMAWeights._swap_variables", "SwapEMAWeights._finalize_ema_values"):
            method = functools.partial(together, callback, compat.get(callback, entry))
            cleanup.enter_context(compat.replacing(callback, entry, method))
