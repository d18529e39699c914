"""Has a `fit` go on from where an earlier one was, after a restart or a change of workers.

State is put back at the point where it was taken. Between two epochs, that is before the callbacks
begin the next. Within an epoch, it is just before the step, and so undoes what they did once more
on the way there.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypedDict

import keras

from hvdtape._compat import private
from hvdtape._compat.types import Json, Keyword
from hvdtape._fit.call import FitCall
from hvdtape._fit.state import BuiltFor, ModelState
from hvdtape._training.sharded.whole_state import whole_of, wholes_of
from hvdtape._training.state.inventory import Entry, Inventory, Kind, Placement
from hvdtape._training.state.snapshot import Snapshot, copy_to_host, only

_BUILT = (Kind.WEIGHT, Kind.OPTIMIZER, Kind.WINDOW)
ITERATOR = "data.iterator"
"""The key of a rank's iterator state, which only a backup holds, since it is costly to save."""


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a `fit` had come when its state was taken. It is stored and sent as JSON."""

    epoch: int = 0
    batch: int = 0
    """The steps that are done in this epoch."""
    is_in_epoch: bool = False
    """Whether the callbacks had begun the epoch."""
    is_stopped: bool = False
    logs: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    data: Json = None
    """The fields of the data's `Place`."""
    ranks: int = 0
    built_for: BuiltFor = ()
    build_config: Json = None


class BuildFields(TypedDict):
    """The fields of `Progress` that let a new process make the variables."""

    ranks: int
    built_for: BuiltFor
    build_config: Json


def build_fields(state: ModelState) -> BuildFields:
    config = keras.saving.serialize_keras_object(state.model.get_build_config())
    ranks = state.workers.size
    return {"ranks": ranks, "built_for": state.built_for(), "build_config": config}


def continue_logs(call: FitCall) -> None:
    """Makes each `CSVLogger` append to its file. Call this before the callbacks begin."""
    for callback in call.callbacks:
        if isinstance(callback, keras.callbacks.CSVLogger):
            call.cleanup.callback(setattr, callback, "append", callback.append)
            callback.append = True


class Resumption:
    def __init__(
        self, call: FitCall, progress: Progress, load: Callable[[Inventory], Snapshot]
    ) -> None:
        """`load` is as for `ModelState.restore`."""
        self._call, self._state, self._progress, self._load = call, call.state, progress, load
        self._restored: set[tuple[str, Placement]] = set()

    def begin(self) -> None:
        """Restores the state in `on_train_begin`, after the user's callbacks have reset
        themselves."""
        call, progress, model = self._call, self._progress, self._state.model
        epoch = call.epochs if progress.is_stopped else progress.epoch
        private.replace(model, "Model._initial_epoch", epoch)
        call.cleanup.callback(private.replace, model, "Model._initial_epoch", None)
        if epoch >= call.epochs:
            self.restore()
            return
        self._make_variables()
        inventory = call.inventory().without(Kind.METRIC)
        self._restored = set(map(_signature, inventory))
        # A newcomer may get some variables only with its first step.
        sizes = self._state.exchange("the variables so far", len(inventory.of(*_BUILT).entries))
        own = self.restore(broadcasts=not progress.is_in_epoch and len(set(sizes)) == 1)
        assert call.data
        batch = call.data.resume(epoch, progress.batch, progress.data, own.get(ITERATOR))
        self._progress = dataclasses.replace(progress, batch=batch)
        current = call.trainer.current_pass(training=True)
        current.resume(batch, progress.logs, self._restore_before_step)
        for callback in call.callbacks if batch else ():
            self._mute(callback, "Callback.on_train_batch_begin", lambda: current.will_skip)
            self._mute(callback, "Callback.on_train_batch_end", lambda: current.is_skipping)

    def restore(self, newer: Snapshot | None = None, broadcasts: bool = True) -> Snapshot:
        def load(inventory: Inventory) -> Snapshot:
            own = self._load(inventory)
            return own if self._progress.batch else only(own, *set(Kind) - {Kind.METRIC})

        self._make_variables()
        inventory, ranks = self._call.inventory(), self._progress.ranks
        return self._state.restore(inventory, load, ranks, newer, broadcasts)

    def _restore_before_step(self) -> None:
        """Restores once more, now that the step has made all its variables and named the local
        ones."""
        restored = self._call.inventory().where(lambda entry: _signature(entry) in self._restored)
        if self._progress.is_in_epoch:
            self.restore()
            return
        # What the callbacks have done since must stay. Tables are too large to copy for that.
        kept = wholes_of(restored.of(Kind.WEIGHT, Kind.OPTIMIZER).variables)
        others = restored.where(lambda entry: whole_of(entry.holder) not in kept)
        with contextlib.ExitStack() as stack:
            for whole in kept:
                whole.ignores_loads = True
                stack.callback(setattr, whole, "ignores_loads", False)
            self.restore(copy_to_host(others))

    def _make_variables(self) -> None:
        model, config = self._state.model, self._progress.build_config
        if not model.built and config:
            with model.distribute_strategy.scope():
                model.build_from_config(keras.saving.deserialize_keras_object(config))
        self._state.build_optimizers(self._progress.built_for)

    def _mute(
        self, callback: keras.callbacks.Callback, hook: str, is_replay: Callable[[], bool]
    ) -> None:
        """Hides skipped batches from a callback, which saw them before the restart."""
        stock = private.get(callback, hook)

        @functools.wraps(stock)
        def unless_replayed(*args: Keyword, **kwargs: Keyword) -> None:
            if not is_replay():
                stock(*args, **kwargs)

        self._call.cleanup.enter_context(private.replacing(callback, hook, unless_replayed))


def _signature(entry: Entry) -> tuple[str, Placement]:
    return entry.key, entry.placement
