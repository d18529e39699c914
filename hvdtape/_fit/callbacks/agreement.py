"""Turns what the user's callbacks did on some ranks into one decision for all."""

import keras

from hvdtape._compat.types import Nest
from hvdtape._fit.state import ModelState
from hvdtape._training.state.inventory import Kind
from hvdtape._training.state.sync import OneSidedChanges, shared_variables


class Agreement(keras.callbacks.Callback):
    """A callback that runs after all of the user's."""

    def __init__(self, state: ModelState, is_one_sided: bool, all_validate: bool) -> None:
        """`is_one_sided` says that only some ranks have a callback that may change variables."""
        super().__init__()
        self._state, self._is_one_sided, self._all_validate = state, is_one_sided, all_validate
        self._changes: OneSidedChanges | None = None

    def after_steps(self) -> None:
        """Starts to watch the variables. Until the next epoch's first step, only callbacks change
        them."""
        if self._is_one_sided and not (workers := self._state.workers).is_alone:
            trained = self._state.inventory().of(Kind.WEIGHT, Kind.OPTIMIZER)
            self._changes = OneSidedChanges(workers, shared_variables(trained))

    def on_test_begin(self, logs: Nest = None) -> None:
        if self._all_validate:
            self._spread()

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        stops = self._state.exchange("the end of an epoch", bool(self.model.stop_training))
        self.model.stop_training = any(stops)
        self._spread()

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self._spread()

    def _spread(self) -> None:
        if self._changes:
            self._changes.spread()
