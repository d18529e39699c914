"""One call of a distributed model's `fit`, once the ranks have compared their arguments."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import keras

from hvdtape._compat.types import Keyword, Nest
from hvdtape._data.records import reading_together
from hvdtape._fit.callbacks.agreement import Agreement
from hvdtape._fit.callbacks.checkpoints import Checkpoints, choose_writers, require_own_paths
from hvdtape._fit.callbacks.selection import JobCallbacks
from hvdtape._fit.callbacks.states import callback_entries
from hvdtape._fit.callbacks.swap import swap_together
from hvdtape._fit.epochs import EpochIterator, Epochs
from hvdtape._fit.split import split_for_validation
from hvdtape._fit.trainer import Trainer
from hvdtape._training.accumulate import keras_steps
from hvdtape._training.state.inventory import Entry, Inventory


class FitCall:
    def __init__(
        self, trainer: Trainer, stock: Callable[..., Nest], arguments: dict[str, Keyword]
    ) -> None:
        trainer.prepare_parts()
        has_data = arguments.get("validation_data") is not None
        validates = has_data or bool(arguments.get("validation_split"))
        self.epochs = int(arguments.get("epochs", 1))
        facts = {
            "initial_epoch": int(arguments.get("initial_epoch", 0)),
            "epochs": self.epochs,
            "split": not has_data and float(arguments.get("validation_split") or 0),
            "validation": validates and str(arguments.get("validation_freq", 1)),
        }
        self.trainer, self.state = trainer, trainer.state
        self.job = job = JobCallbacks(self.state, "fit", arguments.get("callbacks"), facts)
        if not job.same("epochs"):
            epochs = [note["epochs"] for note in job.notes]
            raise ValueError(
                f"The ranks call fit with epochs={epochs}. Pass the same on every rank."
            )
        self.keeper = job.first_with("backup")
        """The rank that writes the backups, if any."""
        self.state.root = self.keeper or 0
        self.state.require_adapted_alike()
        self.first_epoch: int = job.notes[self.state.root]["initial_epoch"]
        self.data: Epochs | None = None
        """The training data. It is set once Keras has opened it, unless Keras's own step function
        runs."""
        self.callbacks = job.callbacks()
        self.cleanup = contextlib.ExitStack()
        """Runs when the call ends, whether or not it raises."""
        self._stock, self._arguments = stock, arguments

    def inventory(self) -> Inventory:
        """Returns the model's state with that of the callbacks. The first call is a collective."""
        return self.state.inventory(self._callback_entries)

    def run(self, decisions: Sequence[keras.callbacks.Callback]) -> keras.callbacks.History:
        """Runs Keras's `fit`. `decisions` are callbacks that run last, and are
        `CollectiveDecision`s too."""
        trainer, job, all_validate = self.trainer, self.job, self.job.same("validation")
        is_one_sided = not job.same("changers") or not all_validate
        agreement = Agreement(self.state, is_one_sided and job.any("changers"), all_validate)
        callbacks, checkpoints = self.callbacks, None
        swap_together(self.state, job, callbacks, self.cleanup)
        accumulates = any(keras_steps(hook.optimizer) > 1 for hook in self.state.hooks)
        is_sharded = self.state.shardings or self.state.tables
        if job.any("paths") and (is_sharded or (accumulates and self.state.processes)):
            checkpoints = Checkpoints(self.state, job)
            callbacks = checkpoints.surround(callbacks, self.cleanup)
        choose_writers(self.state, job, self.callbacks, self.cleanup)
        after_batches = [checkpoints] if checkpoints and job.any("reads_train_batches") else []

        def after_steps() -> None:
            require_own_paths(self.state, job)
            for found in after_batches:
                found.meet()
            agreement.after_steps()

        arguments = self._arguments | {
            "callbacks": [*callbacks, agreement, *decisions],
            "initial_epoch": self.first_epoch,
            **({"verbose": 0} if self.state.rank else {}),
        }
        for training in (False, True):
            trainer.current_pass(training).begin(needs_broadcast=training)
        trainer.rates.every_step = job.any("acts_on_batches")
        within_fit = trainer.within(
            in_fit=True,
            in_evaluate=False,
            evaluates_together=None,
            all_validate=all_validate,
            same_callbacks=job.same("types"),
            exact_train_logs=job.any("reads_train_batches"),
            exact_test_logs=job.any("reads_test_batches"),
            looks_ahead=not (
                job.any("acts_on_batches") or job.any("stops_on_nan") or after_batches
            ),
            decisions=[*after_batches, *decisions],
            after_steps=after_steps,
            take_data=functools.partial(self._take_data, bool(decisions)),
        )
        self.cleanup.callback(trainer.current_pass(training=True).drop_resumption)
        if all_validate and self.state.processes and job.same("split"):
            arguments |= split_for_validation(arguments, self.state)
        data = [arguments.get("x"), arguments.get("validation_data") if all_validate else None]
        self.cleanup.callback(setattr, self, "data", None)
        self.state.check_pipelines(*data)
        with reading_together(*data), within_fit:
            history = self._stock(**arguments)
        if self.data:
            self.data.end()
        self.state.broadcast(training=False)  # A callback on one rank may have restored weights.
        return history

    def _take_data(self, keeps_place: bool, stock: EpochIterator) -> Epochs:
        given, is_saved = self._arguments.get("x"), self.keeper is not None
        self.data = Epochs(self.state, stock, given, self.first_epoch, is_saved)
        self.data.feed.keeps_place = keeps_place
        return self.data

    @functools.cached_property
    def _callback_entries(self) -> list[Entry]:
        return callback_entries(self.state, self.callbacks)


Supervisor = Callable[[FitCall], keras.callbacks.History]
supervisors: list[Supervisor] = [lambda call: call.run([])]
"""The last of these runs each call. `_recovery` appends the one for backups and elastic jobs, so
that this folder need not import that one."""
