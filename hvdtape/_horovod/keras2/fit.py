"""What Horovod's callbacks do to a `fit` of Keras 2. They act around its train function."""

from collections.abc import Callable, Iterator, Sequence

import tf_keras

from hvdtape._comm.job import current
from hvdtape._compat.types import Json, Nest, Variable
from hvdtape._training.hook import hook_of
from hvdtape._training.keras2.adapter import scale_momentum
from hvdtape._training.keras2.hook import adapter_for
from hvdtape._training.state.inventory import take_inventory
from hvdtape._training.state.sync import settle_windows, shared_variables
from hvdtape._training.variables import broadcast_variables


class _TrainFunction:
    def __init__(self, stock: Callable[[Iterator[Nest]], Nest], steps: Callable[[], int]) -> None:
        self.executions_to_skip = 0
        self.is_skipping = False
        self.after_next: Callable[[], None] | None = None
        self._stock, self._steps = stock, steps
        self._logs: Nest = {}

    def __call__(self, iterator: Iterator[Nest]) -> Nest:
        self.is_skipping = self.executions_to_skip > 0
        if self.is_skipping:
            self.executions_to_skip -= 1
            for _ in range(self._steps()):
                next(iterator)
            return self._logs
        self._logs = self._stock(iterator)
        after, self.after_next = self.after_next, None
        if after:
            after()
        return self._logs


class ScriptFit2:
    def __init__(self, model: tf_keras.Model) -> None:
        self._model = model
        self._optimizer = adapter_for(model.optimizer)
        hook = hook_of(self._optimizer)
        self._process_set = hook.options.process_set if hook else None
        self._workers = current.processes(process_set=self._process_set)
        if not isinstance(model.train_function, _TrainFunction):
            model.train_function = _TrainFunction(model.train_function, self._steps_per_execution)
        self._function = model.train_function

    @property
    def is_skipping(self) -> bool:
        return bool(self._function.is_skipping)

    def skip(self, batches: int) -> None:
        self._function.executions_to_skip = batches // self._steps_per_execution()

    def exchange(self, name: str, note: Json) -> list[Json]:
        return self._workers.exchange_json(name, note)

    def broadcast_first(self, root_rank: int, local: Sequence[Variable]) -> None:
        """Broadcasts now or, as Horovod does for a model that is not built, after the first
        step."""
        if self._process_set is current.ALONE:
            return
        root = current.place_of_root(root_rank, self._workers, self._process_set)

        def broadcast() -> None:
            model, optimizer = self._model, self._optimizer
            is_built = self.exchange("the slots", optimizer.built or len(optimizer.variables) > 1)
            if any(is_built) and not optimizer.built:  # One rank may have loaded a file.
                optimizer.build(model.trainable_variables)
            inventory = take_inventory(model.variables, [optimizer], local=local)
            settle_windows(self._workers, inventory, root)
            broadcast_variables(
                shared_variables(inventory), root_rank, process_set=self._process_set
            )
            for layer in model.submodules:  # This layer caches its variables' values.
                if isinstance(layer, tf_keras.layers.Normalization) and layer.built:
                    layer.finalize_state()

        if all(self.exchange("whether the model is built", bool(self._model.built))):
            broadcast()
        else:
            self._function.after_next = broadcast

    def change_rates_in_every_step(self) -> None:
        """Does nothing. All ranks have equally many batches in Keras 2, so each sets its own
        rate."""

    def scale_momentum(self, factor: float) -> None:
        scale_momentum(self._model.optimizer, factor)

    def _steps_per_execution(self) -> int:
        return int(self._model.steps_per_execution or 1)
