"""Horovod's callbacks, which keep a state up to date during `fit`."""

from hvdtape._compat.types import Nest
from hvdtape._horovod.callbacks import JoinsRanks
from hvdtape._recovery.elastic.states import ObjectState


class _KeepsState(JoinsRanks):
    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_KeepsState):
    """Commits the state after every so many batches, and after each epoch.

    Every rank needs the same number of batches. List it after the two that update the state.

    Args:
        state: The state that the function under `elastic.run` was given.
        batches_per_commit: How many batches lie between two commits.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x, state = np.ones((4, 1)), hvd.elastic.KerasState(model)
        >>> callback = hvd.elastic.CommitStateCallback(state)
        >>> history = model.fit(x, x, callbacks=[callback], verbose=0)
        >>> state.restore()
        >>> int(model.optimizer.iterations)
        1
    """

    def __init__(self, state: ObjectState, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = batches_per_commit

    def on_train_begin(self, logs: Nest = None) -> None:
        super().on_train_begin()
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        if self._fit.is_skipping:
            return
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        self.commit()

    def commit(self) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_KeepsState):
    """Counts the epoch's finished batches in `state.batch`, and has `fit` pass over as many.

    Args:
        state: The state that the function under `elastic.run` was given.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x, state = np.ones((4, 1)), hvd.elastic.KerasState(model, batch=3)
        >>> callback = hvd.elastic.UpdateBatchStateCallback(state)
        >>> history = model.fit(x, x, batch_size=1, callbacks=[callback], verbose=0)
        >>> int(model.optimizer.iterations)
        1
    """

    def on_train_begin(self, logs: Nest = None) -> None:
        super().on_train_begin()
        self._fit.skip(vars(self.state).get("batch", 0))

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        if not self._fit.is_skipping:
            vars(self.state)["batch"] = batch + 1

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        vars(self.state)["batch"] = 0
        self._fit.skip(0)


class UpdateEpochStateCallback(_KeepsState):
    """Counts the finished epochs in `state.epoch`.

    Args:
        state: The state that the function under `elastic.run` was given.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x, state = np.ones((4, 1)), hvd.elastic.KerasState(model, epoch=0)
        >>> callback = hvd.elastic.UpdateEpochStateCallback(state)
        >>> history = model.fit(x, x, epochs=2, callbacks=[callback], verbose=0)
        >>> state.epoch
        2
    """

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        vars(self.state)["epoch"] += 1
