"""Keeps the ranks in step through one pass over the data, however their batches differ.

Before each execution the ranks exchange one small host message: how many samples each has, and
whether it has stopped. A rank whose data has ended goes on with a share of zero.
"""

from typing import Any, Protocol

import numpy as np

from hvdtape._keras import logs as log_tools
from hvdtape._keras.batches import Batch, fetch, replica_count, sample_count
from hvdtape._keras.state import ModelState
from hvdtape._keras.step import Step
from hvdtape._runtime.groups import ProcessGroup


class Rider(Protocol):
    """Something that needs to agree between steps, and so rides on the message."""

    def note(self, position: int) -> Any: ...

    def agree(self, notes: list[Any], leader: int, position: int) -> None:
        """Runs on every rank before a step. `leader` is the first rank that has data for it."""


class Pass:
    """Keras calls it for each execution of an epoch, and `finish` at the epoch's end."""

    def __init__(self, state: ModelState, training: bool) -> None:
        self.step = Step(state, training)
        self.method = "auto"
        self.needs_broadcast = True
        self.exact_batch_logs = False
        self.riders: list[Rider] = []
        self.executions_to_skip = 0
        self.logs: Any = {}
        self._state = state
        self._model = state.model
        self._training = training
        self._stop_flag = "stop_training" if training else "stop_evaluating"
        self._replicas = replica_count(self._model.distribute_strategy)
        self.restart()

    def restart(self) -> None:
        self._position = 0
        self._spec: Any = None
        self._stopped = False
        self._last: tuple[Any, list[int]] | None = None
        self._steps_run = 0

    def __call__(self, iterator: Any) -> Any:
        self._spec = getattr(iterator, "element_spec", None)
        alone = self._spec is None  # From train_on_batch or test_on_batch.
        model = self._model
        batches = fetch(model.distribute_strategy, iterator, model.steps_per_execution)
        if not batches:
            raise StopIteration
        if self._position < self.executions_to_skip:
            self._position += 1
        else:
            self._execute(batches, exact=alone or self.exact_batch_logs)
        logs = self.logs
        if alone:
            self.step.reset_share()
            self.restart()
        return logs

    def finish(self, logs: Any, element_spec: Any) -> Any:
        """Takes part in the steps that other ranks still have, and returns the pass's logs."""
        self._position = max(self._position, self.executions_to_skip)
        self.executions_to_skip = 0
        self._spec = element_spec if self._spec is None else self._spec
        if self._training or self.exact_batch_logs:
            while not self._stopped and self._execute([], self.exact_batch_logs):
                pass
        elif self._last is None:  # Its metrics must exist, and it must get the broadcast.
            idle = [0] * self._replicas
            self._run(self._prepare(None), idle, self._shares(idle, 0))
            self._steps_run = 0
        if self._last is not None:
            logs = self._combine(keep_state=True)
        self.step.reset_share()
        self.restart()
        return logs

    def _execute(self, batches: list[Batch], exact: bool) -> bool:
        """Returns whether any rank ran a step."""
        counts = [[sample_count(data) for data in batch] for batch in batches]
        stop = not batches and bool(getattr(self._model, self._stop_flag, False))
        notes = [[counts, stop, [r.note(self._position) for r in self.riders]]]
        group = self._state.group if self._training or exact else None
        if group:
            notes = group.exchange_json(
                "a training step" if self._training else "a test step", notes[0]
            )
        all_counts, stops, riding = zip(*notes, strict=True)
        if any(stops):
            setattr(self._model, self._stop_flag, True)
            self._stopped = True
        if self._stopped or not any(all_counts):
            return False
        leader = next(rank for rank, found in enumerate(all_counts) if found)
        for index in range(max(map(len, all_counts))):
            batch = batches[index] if index < len(batches) else None
            own = counts[index] if batch else [0] * self._replicas
            total = sum(sum(found[index]) for found in all_counts if index < len(found))
            filled = self._prepare(batch)
            for place, rider in enumerate(self.riders if index == 0 else ()):
                rider.agree([note[place] for note in riding], leader, self._position)
            self._run(filled, own, self._shares(own, total / len(notes)))
        self._position += 1
        assert self._last is not None
        if exact:
            self.logs = self._combine(keep_state=False)
        else:
            self.logs = log_tools.running_logs(self._last[0], self.step.sources, self.method)
        return True

    def _shares(self, counts: list[int], mean_per_rank: float) -> np.ndarray:
        of_replica = np.array(counts) * len(counts) / (mean_per_rank or 1)
        of_rank = of_replica.mean() if isinstance(self._state.group, ProcessGroup) else 1
        return np.stack([of_replica, np.sign(of_replica) * of_rank], axis=1).astype(np.float32)

    def _prepare(self, batch: Batch | None) -> Batch:
        filled = self.step.fill(batch, self._spec)
        self.step.build(filled)
        if self.needs_broadcast:
            self.needs_broadcast = False
            self._state.average_moving_statistics()
            self._state.broadcast(self._training)
        return filled

    def _run(self, filled: Batch, counts: list[int], shares: np.ndarray) -> None:
        self._last = (self.step.run(filled, shares), counts)
        self._steps_run += 1
        if self._training:
            self._state.samples_since_averaging += sum(counts)

    def _combine(self, keep_state: bool) -> Any:
        assert self._last is not None
        return log_tools.combine(
            self._model,
            self._state.group,
            self.step.sources,
            *self._last,
            position=self._steps_run,
            method=self.method,
            keep_state=keep_state,
        )
