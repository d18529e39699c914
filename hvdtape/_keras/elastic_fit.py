"""Lets one call of `fit` inside `elastic.run` note its place, and go on from an earlier one."""

import functools
from collections.abc import Callable

import keras
import numpy as np

from hvdtape import _compat
from hvdtape._codecs.state import load_parts, named_parts
from hvdtape._job.changes import HostsUpdatedInterrupt
from hvdtape._keras import callback_memory as memory
from hvdtape._keras.arrays import broadcast_arrays
from hvdtape._keras.journal import Entry, Journal, Place
from hvdtape._keras.logs import to_json
from hvdtape._keras.snapshot import RATE, SEED, Camera
from hvdtape._keras.trainer import Trainer
from hvdtape._training.settle import settle_residuals
from hvdtape._types import Json, Nest


class ElasticFit(keras.callbacks.Callback):
    """The last callback. It is also a joint decision, and the first pass's resumption."""

    def __init__(
        self,
        trainer: Trainer,
        journal: Journal,
        callbacks: memory.Callbacks,
        first_epoch: int,
        has_fixed_steps: bool,
    ) -> None:
        """`has_fixed_steps` says that an epoch is as long on any number of ranks."""
        super().__init__()
        self.write_backup: Callable[[int, int], str] | None = None
        self._trainer, self._state, self._journal = trainer, trainer.state, journal
        self._callbacks, self._has_fixed_steps = callbacks, has_fixed_steps
        self._first_epoch = first_epoch
        self._number, journal.fits_begun = journal.fits_begun, journal.fits_begun + 1
        self.resumes = self._number < len(journal.plan)
        self.place, self._is_due = journal.plan[self._number] if self.resumes else (Place(), False)
        self._entry = journal.entries.get(self._number) if self.resumes else None
        self._best_weights: dict[str, np.ndarray] = {}
        self._camera: Camera | None = None
        self._executions = self._combined_batch = 0
        if self.resumes:
            self._state.root = journal.root
            memory.keep_logs(callbacks)

    def skip(self) -> keras.callbacks.History:
        """Stands in for a `fit` that had ended before the change."""
        history = self._trainer.model.history = keras.callbacks.History()
        history.set_model(self._trainer.model)
        has_snapshot = self._is_due
        self._catch_up()
        snapshot = Camera(self._state).take() if has_snapshot else None
        self._journal.write(self._number, Entry(self.place, self._state, snapshot, {}, None))
        return self._whole(history)

    def end(self, history: keras.callbacks.History) -> keras.callbacks.History:
        self._note(is_finished=True)
        return self._whole(history)

    def on_train_begin(self, logs: Nest = None) -> None:
        self._trainer.current_pass(training=True).resumption = self
        if not self.resumes:  # A backup may have told the callbacks something.
            self.place = self.place._replace(callback_memory=memory.remember(self._callbacks))
            self._best_weights = memory.best_weights(self._callbacks)
            return
        if self._entry and self._entry.snapshot:  # A scheduler is about to read the rates.
            self._entry.snapshot.restore(self._state, lambda name: name.startswith(RATE))
        memory.recall(self._callbacks, self.place.callback_memory)
        epochs = self.params["epochs"]
        epoch = epochs if self.place.is_stopped else self.place.epoch
        _compat.replace(self.model, "Model._initial_epoch", epoch)
        if epoch < epochs:
            self._trainer.skip_epochs(epoch - self._first_epoch)
        else:
            self._catch_up()

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self.place = self.place._replace(epoch=epoch)

    def executions_done(self, first_batch: int) -> int | None:
        """Rounds down, so that no sample is passed over."""
        self._combined_batch = sum(self._trainer.exchange("the first batch", first_batch))
        if self._combined_batch and not self._has_fixed_steps:
            self.place = self.place._replace(position=self.place.samples // self._combined_batch)
        return self.place.position if self.resumes else None

    def restore(self) -> None:
        """Makes the root's variables those of its snapshot, before they are broadcast."""
        if not self._is_due:
            return
        self._is_due, state, entry = False, self._state, self._entry
        assert state.processes
        is_root, arrays = self._trainer.rank == state.root, {}
        if is_root and entry and entry.snapshot:
            has_new_rates = not (self.place.is_in_epoch or self.place.is_finished)
            entry.snapshot.restore(state, lambda n: not (has_new_rates and n.startswith(RATE)))
            for hook in state.hooks:
                hook.carry_window(self.place.ranks, state.processes.size)
            arrays = named_parts(state.model.weights) | entry.best_weights
        else:
            if entry and entry.snapshot:
                entry.snapshot.restore(state, lambda name: name.startswith(SEED))
            for window in filter(None, (hook.window for hook in state.hooks)):
                window.restart()  # The root's sums are all ranks' mean.
        arrays = broadcast_arrays(state.processes, arrays, state.root, "the state of codecs")
        load_parts(state.model.weights, arrays)
        memory.recall_best_weights(self._callbacks, arrays)
        self._best_weights = memory.best_weights(self._callbacks)

    def propose(self, position: int) -> int:
        return self._journal.changes.wish

    def decide(self, proposals: list[int], leader: int | None, position: int) -> None:
        if any(proposals):
            self._state.average_moving_statistics()
            self._state.settle_windows()
            settle_residuals(self._state.hosts, self._state.model.weights)
        # Halfway through a window, a lost rank's sums would be lost with it.
        window = next((hook.window for hook in self._state.hooks), None)
        is_first = self._executions == 0
        if any(proposals) or is_first or window is None or window.is_empty():
            self._note(
                position=position,
                # Ranks that make no step must not hand on the place as they rounded it.
                samples=max(self.place.samples, position * self._combined_batch),
                is_in_epoch=True,
                is_settled=any(proposals) or is_first,
            )
        if any(proposals):
            raise HostsUpdatedInterrupt(proposals)
        self._executions += 1
        if is_first:
            self._camera = None  # An eager step makes variables as it goes.
        self.place = self.place._replace(steps=self.place.steps + self.model.steps_per_execution)

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        ranks = self._trainer.exchange("the memory of callbacks", memory.remember(self._callbacks))
        self._best_weights = memory.best_weights(self._callbacks)
        self._note(
            epoch=epoch + 1,
            position=0,
            samples=0,
            is_in_epoch=False,
            is_settled=False,
            is_stopped=bool(self.model.stop_training),
            history=[*self.place.history, (epoch, to_json(logs))],
            callback_memory={key: value for own in reversed(ranks) for key, value in own.items()},
        )

    def _catch_up(self) -> None:
        """Where no step will broadcast the state."""
        model = self._trainer.model
        if self._is_due:
            if not model.built and self.place.build_config:
                model.build_from_config(self.place.build_config)
            self.restore()
            self._state.broadcast(training=True)

    def _note(self, **changes: Json) -> None:
        if not self._journal.is_kept:
            return
        assert self._state.processes
        self._camera = self._camera or Camera(self._state)
        changes |= {"ranks": self._state.processes.size, "build_config": self._build_config}
        self.place = self.place._replace(**changes)
        snapshot = self._camera.take()
        entry = Entry(self.place, self._state, snapshot, self._best_weights, self.write_backup)
        self._journal.write(self._number, entry)

    @functools.cached_property
    def _build_config(self) -> Nest:
        return keras.saving.serialize_keras_object(self._trainer.model.get_build_config())

    def _whole(self, history: keras.callbacks.History) -> keras.callbacks.History:
        """With the epochs from before a change too."""
        if self.resumes:
            history.epoch, history.history = [], {}
            for epoch, logs in self.place.history:
                history.on_epoch_end(epoch, logs)
        return history
