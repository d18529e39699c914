"""Has `ModelCheckpoint` and `OrbaxCheckpoint` save the whole job's state, or refuse."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import keras

from hvdtape._compat import private
from hvdtape._compat.types import Keyword, Nest
from hvdtape._fit.callbacks.selection import Callbacks, JobCallbacks, checkpoint_kind
from hvdtape._fit.state import ModelState

_SAVES = {
    "ModelCheckpoint": "ModelCheckpoint._save_model",
    "OrbaxCheckpoint": "OrbaxCheckpoint._save_checkpoint",
}


def require_own_paths(state: ModelState, job: JobCallbacks) -> None:
    is_shared = job.any("paths") and not (job.has_own_paths or state.workers.is_alone)
    if is_shared and state.local_variables:
        raise ValueError(
            "The model has local variables, so one rank's checkpoint would lack the others'. Give "
            "every rank the callback, with hvd.rank() in its path, or use BackupAndRestore."
        )


def choose_writers(
    state: ModelState, job: JobCallbacks, callbacks: Callbacks, cleanup: contextlib.ExitStack
) -> None:
    """Has only the first rank write, unless the ranks have local variables and so need a file each.

    A tape registers local variables only in the first step, so every save decides this anew.
    """

    def save(kind: str, stock: Callable[..., None], *args: Keyword, **kwargs: Keyword) -> None:
        require_own_paths(state, job)
        if state.local_variables or job.is_first_with(kind):
            stock(*args, **kwargs)

    require_own_paths(state, job)
    for callback in callbacks:
        if kind := checkpoint_kind(callback):
            method = functools.partial(save, kind, private.get(callback, _SAVES[kind]))
            cleanup.enter_context(private.replacing(callback, _SAVES[kind], method))


class Checkpoints:
    """Delays each save until all ranks have come to send their parts of the state.

    At an epoch's end they come at once. After a batch, the ranks decide to save before the next
    step, since a rank whose data has ended runs no batch callbacks.
    """

    def __init__(self, state: ModelState, job: JobCallbacks) -> None:
        self._state, self._job = state, job
        self._saves: list[Callable[[], object]] = []

    def surround(self, callbacks: Callbacks, cleanup: contextlib.ExitStack) -> Callbacks:
        """Inserts a meeting where the writer saves, after the same callbacks on every rank, since
        those may be collectives."""
        meeting = keras.callbacks.LambdaCallback(on_epoch_end=self.meet)
        writer = next(note for note in self._job.notes if note["paths"])
        own, result = [type(callback).__name__ for callback in callbacks], list(callbacks)
        places = [place + 1 for place, c in enumerate(callbacks) if checkpoint_kind(c)] or [
            _place_after(writer["types"][:place], own)
            for place, kind in enumerate(writer["writers"])
            if kind in _SAVES
        ]
        for place in reversed(places):
            result.insert(place, meeting)
        for callback in callbacks:
            if (kind := checkpoint_kind(callback)) == "ModelCheckpoint":
                # It still decides at once whether to save, which needs no state. Only the save
                # waits.
                give = functools.partial(self._give_model, callback.set_model)
                cleanup.callback(callback.set_model, self._state.model)
                cleanup.enter_context(private.replacing(callback, "Callback.set_model", give))
            elif kind:
                later = _later(self._saves, private.get(callback, _SAVES[kind]))
                cleanup.enter_context(private.replacing(callback, _SAVES[kind], later))
        return result

    def meet(self, *_: Nest) -> None:
        self.decide(dict(enumerate(self._state.exchange("ModelCheckpoint", bool(self._saves)))))

    def propose(self, position: int) -> bool:
        return bool(self._saves)

    def decide(
        self, proposals: dict[int, bool], leader: int | None = None, position: int = 0
    ) -> None:
        if writers := [rank for rank, saves in proposals.items() if saves]:
            with self._state.gathered(writers):
                while self._saves:
                    self._saves.pop(0)()

    def _give_model(self, set_model: Callable[[object], None], model: keras.Model) -> None:
        set_model(_SavesLater(model, self._saves))


def _place_after(earlier: Sequence[str], own: Sequence[str]) -> int:
    """Returns the index in `own` that follows the writer's `earlier` callbacks that this rank has
    too."""
    place = 0
    for name in earlier:
        place = own.index(name, place) + 1 if name in own[place:] else place
    return place


class _SavesLater:
    def __init__(self, model: keras.Model, saves: list[Callable[[], object]]) -> None:
        self._model, self._saves = model, saves

    def __getattr__(self, name: str) -> Keyword:
        found = getattr(self._model, name)
        return _later(self._saves, found) if name in ("save", "save_weights") else found


def _later(saves: list[Callable[[], object]], save: Callable[..., object]) -> Callable[..., None]:
    return lambda *args, **kwargs: saves.append(functools.partial(save, *args, **kwargs))
