"""Keeps the ranks in step through one pass over the data, however their batches differ.

Before a step, each rank knows how many samples every rank has for it, and whether one has
stopped. That note travels a step ahead, in the header of the gradients. A rank whose data has
ended goes on with a weight of zero.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import alone
from hvdtape._comm.consensus import require_same
from hvdtape._comm.engines.strategy import replica_count
from hvdtape._comm.job import current
from hvdtape._comm.job.step_times import times
from hvdtape._comm.notes import Notes
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat.types import Nest
from hvdtape._data.batches import row_counts, sample_count
from hvdtape._fit.batches import Batch, fetch, shapes_of
from hvdtape._fit.epochs import EpochIterator, Epochs
from hvdtape._fit.metrics import logs as log_tools
from hvdtape._fit.options import CollectiveDecision
from hvdtape._fit.rates import Rates
from hvdtape._fit.state import ModelState
from hvdtape._fit.step import Step
from hvdtape._fit.step_notes import StepNote, StepNotes

_TRAINING_STEP, _TEST_STEP = Call("a training step"), Call("a test step")


class PassData(NamedTuple):
    """What is known of a pass's data. Its references are weak, so the data ends with the pass."""

    epoch: Callable[[], EpochIterator | None] = lambda: None
    element_spec: Nest = None
    epochs: Callable[[], Epochs | None] = lambda: None
    """The training data of a distributed model's `fit`, and None for any other pass."""
    is_single_batch: bool = False
    """Whether this is a call of `train_on_batch` or `test_on_batch`."""


class Pass:
    """One pass over the data. Keras calls `execute` for each execution, and `finish` at the end."""

    def __init__(self, step: Step, state: ModelState, rates: Rates) -> None:
        self.step, training = step, step.training
        self.needs_broadcast = True
        self.executions_to_skip = 0
        self.is_skipping = False
        """Whether the last execution was skipped, because a backup had already done it."""
        self._reads_skipped = True
        self._restore: Callable[[], None] | None = None
        self._has_compared = False
        self.logs: Nest = {}
        # In most steps all ranks say what they said before, so these save most of the work.
        self._own_note: tuple[object, bytes] = (None, b"")
        self._notes: StepNotes | None = None
        self._state, self._rates = state, rates
        self._model = state.model
        self._training = training
        self._stop_flag = "stop_training" if training else "stop_evaluating"
        self._replicas = replica_count(self._model.distribute_strategy)
        self.restart()

    @property
    def will_skip(self) -> bool:
        return self._position < self.executions_to_skip

    def begin(self, needs_broadcast: bool) -> None:
        self.restart()
        self.needs_broadcast = needs_broadcast

    def resume(self, batch: int, logs: Nest, restore: Callable[[], None]) -> None:
        """Resumes at `batch`, where the data already is. `restore` runs once the step's variables
        exist."""
        self.executions_to_skip = batch // self._model.steps_per_execution
        self.logs, self._restore, self._reads_skipped = logs, restore, False

    def drop_resumption(self) -> None:
        self.executions_to_skip, self.is_skipping = 0, False
        self._restore, self._reads_skipped = None, True

    def restart(self) -> None:
        self._position = self._steps_run = 0
        self._spec: Nest = None
        self._stopped = self._is_prepared = False
        self._last: tuple[Sequence[Nest], list[int]] | None = None
        self._next_batches: list[Batch] | None = None
        self._next_notes: StepNotes | None = None

    def execute(self, iterator: Iterator[Nest], data: PassData) -> Nest:
        self._spec = getattr(iterator, "element_spec", None)
        if self._spec is None:
            data = PassData(is_single_batch=True)
        self.is_skipping = self.will_skip
        if self.is_skipping:
            if self._reads_skipped and not self._fetch(iterator):
                raise StopIteration
            self._position += 1
            return self.logs
        batches, self._next_batches = self._next_batches, None
        batches = self._fetch(iterator) if batches is None else batches
        epochs = data.epochs()
        has_run = (batches or (epochs and epochs.ends_together)) and self._run_execution(
            batches, iterator, data
        )
        if not (batches or has_run or self._stopped):
            raise StopIteration
        if data.is_single_batch:
            self.restart()
        return self.logs

    def finish(self, logs: Nest, data: PassData) -> Nest:
        """Takes part in the steps that other ranks still have, and returns the pass's logs."""
        self._position = max(self._position, self.executions_to_skip)
        self.executions_to_skip = 0
        self._spec = data.element_spec if self._spec is None else self._spec
        if self._runs_in_step(None, data):
            # The other ranks expect the batches that this one has announced.
            batches = self._next_batches or []
            while not self._stopped and self._run_execution(batches, None, data):
                batches = []
            if self.needs_broadcast:  # No step has run, so its variables may not all exist yet.
                self._synchronize()
        # It had no data, but its metrics must exist, and it must get the broadcast.
        elif self._last is None:
            self._run_steps([self._prepare(None)], [0] * self._replicas, np.zeros(1, int))
            self._steps_run = 0
        if self._last is not None:
            logs = self._combine(keep_state=True)
        self.restart()
        return logs

    @property
    def _decisions(self) -> list[CollectiveDecision]:
        return [self._rates, *self._state.options.decisions] if self._training else []

    def _has_exact_logs(self, data: PassData) -> bool:
        options = self._state.options
        is_asked_for = options.exact_train_logs if self._training else options.exact_test_logs
        return is_asked_for or data.is_single_batch

    def _fetch(self, iterator: Iterator[Nest]) -> list[Batch]:
        with times.waiting_for_data(is_typical=self._steps_run > 0):
            return fetch(self._model.distribute_strategy, iterator, self._model.steps_per_execution)

    def _runs_in_step(self, batch: Batch | None, data: PassData) -> bool:
        """Whether the ranks must run each step together. If not, they meet only at the pass's
        end."""
        if not self._training and not self._is_prepared:
            self._prepare(batch)
        in_step = self._training or self._has_exact_logs(data) or self.step.needs_all_ranks
        if in_step and not self._has_compared:
            self._has_compared = True
            require_same(  # The ranks meet once per execution, so those must be equally long.
                self._state.exchange,
                "steps_per_execution",
                int(self._model.steps_per_execution),
                "The ranks compiled the model with steps_per_execution={}. Pass the same on every "
                "rank.",
            )
        return in_step

    def _run_execution(
        self, batches: list[Batch], iterator: Iterator[Nest] | None, data: PassData
    ) -> bool:
        """Returns whether any rank ran a step."""
        in_step = self._runs_in_step(batches[0] if batches else None, data)
        workers = self._state.workers if in_step else alone()
        carrier = workers if self._training and isinstance(workers, ProcessCommunicator) else None
        steps, steps_before = self._model.steps_per_execution, self._steps_run
        epochs = data.epochs() if self._state.options.in_fit else None
        index = 0
        while index < steps:
            notes, self._next_notes = self._next_notes, None
            if notes is None:
                own = self._note(batches[index:], self._position if index == 0 else None)
                notes = self._read(
                    workers.exchange(_TRAINING_STEP if self._training else _TEST_STEP, own)
                )
            if notes.stop:
                setattr(self._model, self._stop_flag, True)
                self._stopped = True
            if self._stopped or notes.leader is None:
                break
            own_batches = batches[index : index + notes.steps]
            batch, more = own_batches[0] if own_batches else None, own_batches[1:]
            leader = None if self.needs_broadcast else notes.leader
            if epochs:
                epochs.check([batch, *more], self._steps_run == 0)
            filled = self._prepare(batch)
            if index == 0:
                for decision, proposals in zip(self._decisions, notes.proposals, strict=False):
                    decision.decide(proposals, leader, self._position)
            index += notes.steps
            ahead = carrier and self._note_ahead(batches, index, iterator, data)
            if carrier and ahead:
                carrier.headers.attach(ahead)
            # The other ranks' sizes may be needed to tell which input has the rows.
            counts = [int(notes.counts[workers.rank])]
            if self._replicas > 1:
                counts = list(map(sample_count, batch)) if batch else [0] * self._replicas
            self._run_steps([filled, *more], counts, notes.counts, notes.rows_match)
            if epochs:
                epochs.feed.count(notes.samples, notes.steps)
            # A step that only accumulates makes no call, and so has carried nothing.
            if carrier and ahead and (carried := carrier.headers.attached_notes()):
                self._next_notes = self._read(carried)
        if self._steps_run == steps_before:
            return False
        self._position += 1
        assert self._last is not None
        if self._has_exact_logs(data):
            self.logs = self._combine(keep_state=False)
        else:
            self.logs = log_tools.running_logs(
                self._last[0], self.step.sources, self._state.reduction_method
            )
        return True

    def _note(self, batches: list[Batch], position: int | None) -> bytes:
        """Returns the note for the first of `batches`. `position` is given if that begins an
        execution."""
        shapes, alike = shapes_of(batches[0]) if batches else None, 1
        if shapes is not None and len(batches) > 1 and self.step.can_loop:
            alike += len(list(itertools.takewhile(shapes.__eq__, map(shapes_of, batches[1:]))))
        proposals = [] if position is None else [d.propose(position) for d in self._decisions]
        key = (shapes, alike, proposals)
        if shapes is None or key != self._own_note[0] or self._position == 0:
            note = StepNote(
                np.sum(list(map(row_counts, batches[0])), axis=0).tolist() if batches else (-1, -1),
                self.step.row_shapes(batches[0] if batches else None),
                alike,
                not batches and bool(getattr(self._model, self._stop_flag, False)),
                proposals,
            )
            self._own_note = (key, note.encode())
        return self._own_note[1]

    def _read(self, notes: Notes) -> StepNotes:
        if not (self._notes and notes is self._notes.encoded):
            self._notes = StepNotes(notes)
        return self._notes

    def _note_ahead(
        self,
        batches: list[Batch],
        index: int,
        iterator: Iterator[Nest] | None,
        data: PassData,
    ) -> bytes | None:
        steps, position = self._model.steps_per_execution, self._position + 1
        if index < steps:
            return self._note(batches[index:], None)
        if not (self._state.options.looks_ahead and (epoch := data.epoch())):
            return None
        goes_on = epoch.num_batches is None or position * steps < epoch.num_batches
        self._next_batches = self._fetch(iterator) if iterator is not None and goes_on else None
        return self._note(self._next_batches or [], position)

    def _prepare(self, batch: Batch | None) -> Batch:
        filled = self.step.fill(batch, self._spec)
        if self._is_prepared and not self.needs_broadcast:
            return filled
        self.step.build(
            filled,
            self._state.reduction_method,
            needs_metrics=bool(self._restore and self._position),
        )
        self._is_prepared = True
        if self.needs_broadcast:
            self.needs_broadcast = False
            self._synchronize()
            options = self._state.options
            if self._training and options.verify and options.first_step_check:
                options.first_step_check(self.step, self._state.reduction_method, batch or ())
        return filled

    def _synchronize(self) -> None:
        restore, self._restore = self._restore, None
        if restore:
            restore()
        else:
            self._state.average_moving_statistics()
            self._state.broadcast(self._training)

    def _run_steps(
        self,
        filled: list[Batch],
        counts: list[int],
        rank_counts: np.ndarray,
        rows_match: bool = True,
    ) -> None:
        with times.computing(current.seconds_waited, self._training and self._state.rank == 0):
            self._last = (self.step.run(filled, counts, rank_counts, rows_match), counts)
        self._steps_run += len(filled)
        if self._training:
            self._state.samples_since_averaging += sum(counts) * len(filled)

    def _combine(self, keep_state: bool) -> Nest:
        assert self._last is not None
        return log_tools.combine(
            self._model,
            self._state.workers,
            self.step.sources,
            self.step.whole_metrics,
            *self._last,
            position=self._steps_run,
            method=self._state.reduction_method,
            keep_state=keep_state,
        )
