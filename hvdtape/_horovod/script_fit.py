"""What Horovod's callbacks do to a `fit`, which need not be that of a distributed model."""

from collections.abc import Sequence

import keras

from hvdtape._comm.job import current
from hvdtape._compat.types import Json, Variable
from hvdtape._compat.variables import VariableSet
from hvdtape._fit.rates import scale_momentum
from hvdtape._fit.trainer import attach


class ScriptFit:
    """Gives the `fit` steps that keep collectives out of XLA, and the ranks in step. `ScriptFit2`
    does the same for Keras 2."""

    def __init__(self, model: keras.Model) -> None:
        self._trainer = attach(model)
        self._pass = self._trainer.current_pass(training=True)
        self._trainer.trains_together = True
        if not self._trainer.options.in_fit:  # `distribute` has not prepared this fit.
            self._pass.restart()

    @property
    def is_skipping(self) -> bool:
        """Whether the last batch was passed over."""
        return self._pass.is_skipping

    def skip(self, batches: int) -> None:
        self._pass.executions_to_skip = batches // self._trainer.model.steps_per_execution

    def exchange(self, name: str, note: Json) -> list[Json]:
        return self._trainer.state.exchange(name, note)

    def broadcast_first(self, root_rank: int, local: Sequence[Variable]) -> None:
        state = self._trainer.state
        state.root, state.local, self._pass.needs_broadcast = 0, VariableSet(local), True
        if state.process_set is not current.ALONE:
            state.root = current.place_of_root(root_rank, state.workers, state.process_set)

    def change_rates_in_every_step(self) -> None:
        self._trainer.rates.every_step = True

    def scale_momentum(self, factor: float) -> None:
        scale_momentum(self._trainer.model.optimizer, factor)
        self._trainer.rates.momentum_factor *= factor
