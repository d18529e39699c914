"""Horovod's callbacks, with its names and arguments."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current, topology
from hvdtape._compat import keras2
from hvdtape._compat.types import Nest, Variable
from hvdtape._fit.metrics.logs import to_json
from hvdtape._horovod.script_fit import ScriptFit


class JoinsRanks(keras2.AlsoForKeras2, keras.callbacks.Callback):
    def on_train_begin(self, logs: Nest = None) -> None:
        kind: type = ScriptFit
        if keras2.owns(self.model):
            from hvdtape._horovod.keras2.fit import ScriptFit2

            kind = ScriptFit2
        self._fit: ScriptFit = kind(self.model)


class BroadcastGlobalVariablesCallback(JoinsRanks):
    """Sends the weights and optimizer state of `root_rank` to all, before the first step.

    Args:
        root_rank: The rank whose state counts.
        device: Horovod's; it changes nothing.
        local_variables: Variables to leave as they are on each rank.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x = np.ones((4, 1))
        >>> callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        >>> history = model.fit(x, x, callbacks=[callback], verbose=0)
        >>> hvd.assert_in_sync(model.weights)
    """

    def __init__(
        self,
        root_rank: int = 0,
        device: str = "",
        local_variables: Sequence[Variable] | Variable | None = None,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.local_variables = [] if local_variables is None else tf.nest.flatten(local_variables)

    def register_local_var(self, variable: Variable) -> None:
        """Leaves this variable as it is on each rank."""
        self.local_variables.append(variable)

    def on_train_begin(self, logs: Nest = None) -> None:
        super().on_train_begin()
        self._fit.broadcast_first(self.root_rank, self.local_variables)


class MetricAverageCallback(JoinsRanks):
    """Averages each epoch's logs by the ranks' rows. List it before callbacks that read them.

    Args:
        device: Horovod's; it changes nothing.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x = np.ones((4, 1))
        >>> callback = hvd.callbacks.MetricAverageCallback()
        >>> history = model.fit(x, x, callbacks=[callback], verbose=0)
        >>> len(set(hvd.allgather_object(history.history["loss"][0])))
        1
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self._training_rows: float | None = None

    def on_test_begin(self, logs: Nest = None) -> None:
        if self._training_rows is None:  # Validation is about to reset the count.
            self._training_rows = self._rows()

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        own, last_rows = to_json(logs), self._rows()
        rows = [last_rows if self._training_rows is None else self._training_rows, last_rows]
        ranks, self._training_rows = self._fit.exchange("MetricAverageCallback", [own, rows]), None
        for name in own:
            pairs = [
                (found[name], n[name.startswith("val_")]) for found, n in ranks if name in found
            ]
            values, weights = zip(*pairs, strict=True)
            if any(value != own[name] for value in values):
                logs[name] = np.average(values, 0, weights if all(weights) else None).tolist()

    def _rows(self) -> float:
        """Returns the rows that the loss tracker has counted. A custom step may count none."""
        means = (metric for metric in self.model.metrics if hasattr(metric, "count"))
        return next((float(metric.count.numpy()) for metric in means if metric.name == "loss"), 0.0)


class LearningRateScheduleCallback(JoinsRanks):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`.

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A function of the epoch, or a number by which the rate changes each epoch.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer acts.
        staircase: Whether the rate changes once per epoch. Otherwise it changes with each batch,
            and `multiplier` gets a fractional epoch.
        momentum_correction: Whether to scale the momentum along with the rate.
        steps_per_epoch: Needed without `staircase`, if Keras does not know it.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x = np.ones((4, 1))
        >>> callback = hvd.callbacks.LearningRateScheduleCallback(0.25, multiplier=0.5)
        >>> history = model.fit(x, x, epochs=3, callbacks=[callback], verbose=0)
        >>> history.history["lr"]
        [0.25, 0.125, 0.0625]
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is None. Pass the optimizer's learning rate.")
        self.initial_lr = initial_lr
        self.multiplier = multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Nest = None) -> None:
        super().on_train_begin()
        if self.staircase:
            return
        self._fit.change_rates_in_every_step()
        own = self.steps_per_epoch or self.params.get("steps") or 0
        self._steps = max(self._fit.exchange("steps_per_epoch", int(own)))
        if not self._steps:
            raise ValueError(
                f"The length of an epoch is unknown. Pass steps_per_epoch to {type(self).__name__}."
            )

    def on_epoch_begin(self, epoch: int, logs: Nest = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Nest = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if ended or self._epoch < self.start_epoch or (self.staircase and batch):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
        optimizer = self.model.optimizer
        old, new = float(optimizer.learning_rate), self.initial_lr * self._multiplier_at(epoch)
        optimizer.learning_rate = new
        if self.momentum_correction and old:
            self._fit.scale_momentum(new / old)

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        logs["lr"] = float(self.model.optimizer.learning_rate)

    def _multiplier_at(self, epoch: float) -> float:
        if callable(self.multiplier):
            return self.multiplier(epoch)
        return float(self.multiplier ** (epoch - self.start_epoch))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / size()` to `initial_lr`, batch by batch.

    Args:
        initial_lr: The rate to end at.
        warmup_epochs: How many epochs that takes.
        momentum_correction: Whether to scale the momentum along with the rate.
        steps_per_epoch: Needed if Keras does not know it.
        verbose: Whether rank 0 says when the warm-up has ended.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x = np.ones((4, 1))
        >>> callback = hvd.callbacks.LearningRateWarmupCallback(0.25, warmup_epochs=2)
        >>> history = model.fit(x, x, epochs=2, callbacks=[callback], verbose=0)
        >>> history.history["lr"]
        [0.1875, 0.25]
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = (epoch + 1 / self._steps) / warmup_epochs
            return (1 + progress * (topology.size() - 1)) / topology.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and topology.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the warm-up has ended at a rate of {logs['lr']:g}.")


class BestModelCheckpoint(keras2.AlsoForKeras2, keras.callbacks.ModelCheckpoint):
    """A `ModelCheckpoint` that keeps only the best model. Rank 0 writes it.

    Args:
        monitor: The log that says which is best.
        verbose: As for `ModelCheckpoint`.
        save_weights_only: As for `ModelCheckpoint`.
        mode: As for `ModelCheckpoint`.
        save_freq: As for `ModelCheckpoint`.
        filepath: Give it here, or set the attribute before `fit`, as with Horovod.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
        >>> x = np.ones((4, 1))
        >>> callback = hvd.callbacks.BestModelCheckpoint("loss", filepath="best.keras")
        >>> history = model.fit(x, x, callbacks=[callback], verbose=0)
        >>> hvd.broadcast_object(tf.io.gfile.exists("best.keras"))
        True
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: int | str = "epoch",
        filepath: str | Path | None = None,
    ) -> None:
        # Keras 3 checks the path's ending at once, but Keras 2 takes any. So the check waits for
        # the model.
        placeholder = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = self._given_path = filepath

    def on_train_begin(self, logs: Nest = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no file to write. Pass or set `filepath`.")
        if self.filepath == self._given_path and not keras2.owns(self.model):
            keras.callbacks.ModelCheckpoint(self.filepath, save_weights_only=self.save_weights_only)
        self.filepath = str(self.filepath)
        if keras2.owns(self.model) and getattr(self, "mode", None) == "auto":
            # Keras 2's metrics do not say which way is better, so its callbacks go by the name.
            self.mode = "max" if re.search("acc|auc|fmeasure", self.monitor) else "min"

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        if self._writes():
            super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        if self._writes():
            super().on_epoch_end(epoch, logs)

    def _writes(self) -> bool:
        return not current.is_initialized() or topology.rank() == 0
