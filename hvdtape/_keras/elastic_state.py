"""Horovod's elastic states, and the callbacks that keep them. The job's ranks never change."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar

import keras

from hvdtape._public.objects import broadcast_object
from hvdtape._public.variables import broadcast_variables
from hvdtape._types import Keyword, Nest, Variable
from hvdtape._variables import assign_locally, local_copies


class ObjectState:
    """Holds its keyword arguments as attributes, and can save, restore and broadcast them.

    Args:
        bcast_object: Returns rank 0's object. It defaults to `hvd.broadcast_object`.
        get_rank: Horovod's; it changes nothing.
    """

    def __init__(
        self,
        bcast_object: Callable[[Nest], Nest] = broadcast_object,
        get_rank: Callable[[], int] | None = None,
        **kwargs: Keyword,
    ) -> None:
        self._broadcast = bcast_object
        self._reset_callbacks: list[Callable[[], object]] = []
        self._saved = copy.deepcopy(kwargs)
        vars(self).update(kwargs)

    def save(self) -> None:
        """Keeps a copy in host memory."""
        self._saved = copy.deepcopy({name: getattr(self, name) for name in self._saved})

    def restore(self) -> None:
        """Goes back to that copy."""
        vars(self).update(copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        self._saved = self._broadcast(self._saved)
        ObjectState.restore(self)

    def commit(self) -> None:
        """Saves, and then checks for host updates."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """There are none, because the ranks never change."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions for `on_reset` to call."""
        self._reset_callbacks += callbacks

    def reset(self) -> None:
        """For a subclass to override."""

    def on_reset(self) -> None:
        """Calls `reset`, and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()


class TensorFlowState(ObjectState):
    """An `ObjectState` that also holds variables. `session` belongs to TensorFlow 1."""

    def __init__(
        self, variables: Iterable[Variable] | None = None, session: None = None, **kwargs: Keyword
    ) -> None:
        if variables is None or session is not None:
            raise ValueError("TensorFlow 2 has no global variables or sessions. Pass `variables`.")
        super().__init__(**kwargs)
        self.variables = list(variables)
        self._save_variables()

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        for variable, value in zip(self.variables, self._values, strict=True):
            assign_locally(variable, value)
        super().restore()

    def sync(self) -> None:
        broadcast_variables(self.variables)
        self._save_variables()
        super().sync()

    def _save_variables(self) -> None:
        self._values = [local_copies(variable)[0].numpy() for variable in self.variables]


class TensorFlowKerasState(TensorFlowState):
    """An `ObjectState` that also holds a built model and its optimizer. `backend` is unused."""

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | None = None,
        backend: object = None,
        **kwargs: Keyword,
    ) -> None:
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        if not model.built or self.optimizer is None:
            raise ValueError("Build the model first, and compile it or pass its optimizer.")
        if not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)
        super().__init__([*model.variables, *self.optimizer.variables], **kwargs)


class KerasState(TensorFlowKerasState):
    """`TensorFlowKerasState`, under the name that Horovod's Keras modules give it."""


State = TypeVar("State", bound=ObjectState)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def run(
    func: Callable[Concatenate[State, Arguments], Result],
) -> Callable[Concatenate[State, Arguments], Result]:
    """Decorates a training function whose first argument is a state, which it synchronizes first.

    It does not yet recover when a worker leaves or joins.
    """

    @functools.wraps(func)
    def synchronized(state: State, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        state.sync()
        return func(state, *args, **kwargs)

    return synchronized


class _KeepsState(keras.callbacks.Callback):
    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_KeepsState):
    """Commits the state after every so many batches, and after each epoch."""

    def __init__(self, state: ObjectState, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = batches_per_commit

    def on_train_begin(self, logs: Nest = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        self.commit()

    def commit(self) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_KeepsState):
    """Keeps `state.batch` at the number of the batch that has just ended, or 0 after an epoch."""

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        vars(self.state)["batch"] = batch

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        vars(self.state)["batch"] = 0


class UpdateEpochStateCallback(_KeepsState):
    """Counts the finished epochs in `state.epoch`."""

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        vars(self.state)["epoch"] += 1
