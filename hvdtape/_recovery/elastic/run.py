"""`elastic.run`: repeats a function until it has ended on a job whose workers may change."""

import collections
import contextlib
import functools
import logging
import signal
import uuid
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.engines.horovod import is_from_nccl, lost_connection
from hvdtape._comm.engines.roll_calls import RendezvousRollCall
from hvdtape._comm.job import current, lifecycle
from hvdtape._comm.job.membership import Membership, leave
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import fork
from hvdtape._compat.log import logger
from hvdtape._recovery.elastic.changes import Changes, HostsUpdatedInterrupt
from hvdtape._recovery.elastic.journal import Journal, active_journal
from hvdtape._recovery.elastic.states import (
    Handover,
    ObjectState,
    call_reset_callbacks,
    commits_of,
    take_over,
)

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
_MOST_FAILURES = 4


def run(func: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a training function, which starts again whenever workers leave or join.

    A `fit` of a distributed model in it then goes on where it was. Any other training keeps its
    progress in a state, which is the function's first argument, and commits it. Outside an elastic
    job, the state is synchronized and the function just runs.

    Args:
        func: What every worker calls. A reset callback must repeat any collective before it.

    Returns:
        A function with the same arguments and result.

    Examples:
        >>> @hvd.elastic.run
        ... def train(state):
        ...     while state.step < 3:
        ...         state.step += 1
        ...         state.commit()
        ...     return state.step
        >>> train(hvd.elastic.ObjectState(step=0))
        3
    """

    @functools.wraps(func)
    def elastic(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = (*args[:1], kwargs.get("state"))
        state = next((found for found in given if isinstance(found, ObjectState)), None)
        job = current.job()
        if job.membership is None or active_journal.get():
            if state:
                state.sync()
            return func(*args, **kwargs)
        if job.sets:
            raise RuntimeError("Horovod cannot keep process sets in an elastic job. Remove them.")
        return _Run(job, job.membership, state).repeat(lambda: func(*args, **kwargs))

    return elastic


class _Note(NamedTuple):
    """What a worker tells the others when they meet."""

    worker: str
    process: str
    holds_state: bool
    has_restarted: bool
    commits: int
    progress: list[int]


class _Run:
    def __init__(self, job: current.Job, membership: Membership, state: ObjectState | None) -> None:
        self._job, self._membership, self._state = job, membership, state
        self._changes = Changes(membership)
        self._journal = Journal(self._changes)
        self._process = uuid.uuid4().hex
        self._members: list[_Note] = []
        self._was_reset = False
        self._progress_due: list[int] | None = None
        """How far the others had come, once this worker has met them."""
        self._failures: collections.Counter[str] = collections.Counter()

    def repeat(self, work: Callable[[], Result]) -> Result:
        with contextlib.ExitStack() as stack:
            stack.callback(active_journal.reset, active_journal.set(self._journal))
            stack.enter_context(fork.handling(signal.SIGTERM, self._changes.on_sigterm))
            # A worker that was suspended must check its place before it writes any file.
            check = self._membership.require_place
            stack.enter_context(fork.handling(signal.SIGCONT, lambda *_: check()))
            while True:
                try:
                    return self._attempt(work)
                except HostsUpdatedInterrupt as interrupt:
                    needs_backup = interrupt.is_for_sigterm  # No worker may be left to carry on.
                except tf.errors.OpError as error:
                    if (cause := lost_connection(error)) is None:
                        raise
                    self._count_failure(cause, error)
                    needs_backup = False
                self._reset(needs_backup)

    def _count_failure(self, cause: str, error: tf.errors.OpError) -> None:
        """Ends the job if the same workers keep failing at one place, since then none was really
        lost."""
        level = logging.WARNING if is_from_nccl(cause) else logging.INFO
        logger.log(level, "A collective failed, so the workers meet again: %s", cause)
        workers = [note.process for note in self._members]
        place = str((workers, self._journal.progress, commits_of(self._state)))
        self._failures[place] += 1
        if self._failures[place] == _MOST_FAILURES:
            raise RuntimeError(
                f"The same workers have failed {_MOST_FAILURES} times with no progress. Check the "
                f"network, and NCCL's settings with NCCL_DEBUG=INFO. The last error: {cause}"
            ) from error

    def _attempt(self, work: Callable[[], Result]) -> Result:
        world = self._job.communicator
        assert world
        with world.recovering(leave):
            if self._was_reset:
                self._after_reset(world)
            self._meet(world)
            result = work()
            world.exchange(Call("the end of elastic.run"), b"")
        return result

    def _meet(self, world: ProcessCommunicator) -> None:
        journal, state = self._journal, self._state
        has_caught_up = self._progress_due is not None and journal.progress >= self._progress_due
        self._membership.holds_state |= has_caught_up
        own = _Note(
            self._membership.worker,
            self._process,
            self._membership.holds_state,
            journal.has_restarted,
            commits_of(state),
            journal.progress,
        )
        notes = [_Note(*note) for note in world.exchange_json("elastic.run", own)]
        if not (holders := [rank for rank, note in enumerate(notes) if note.holds_state]):
            raise RuntimeError(
                "Every worker that held the training state has left. Start the job again; with "
                "BackupAndRestore it carries on from the last backup."
            )
        first, furthest = holders[0], max(holders, key=lambda rank: notes[rank].progress)
        journal.has_restarted = any(note.has_restarted for note in notes)
        summary = journal.summary() if world.rank == furthest else None
        journal.follow(world.exchange_json("the progress of fit", summary)[furthest], furthest)
        if commits := notes[first].commits:
            journal.close()
        if state:
            peers = [rank for rank in holders if notes[rank].commits == commits]
            take_over(state, Handover(world, peers, commits, journal.has_restarted))
        self._progress_due = [] if commits else notes[furthest].progress
        self._membership.holds_state |= journal.progress >= self._progress_due
        if world.rank == first and journal.has_restarted:
            self._report(notes, f"commit {commits}" if commits else f"step {journal.steps}")
        self._members = notes

    def _report(self, notes: list[_Note], place: str) -> None:
        reasons = self._membership.status.reasons
        before, now = ({note.process for note in found} for found in (self._members, notes))
        events = [
            f"Rank {rank} ({note.worker}) left: {reasons.get(note.worker, 'it was lost')}."
            for rank, note in enumerate(self._members)
            if note.process not in now
        ]
        events += [
            f"Rank {rank} ({note.worker}) joined: the host discovery lists it."
            for rank, note in enumerate(notes)
            if note.process not in before
        ]
        cause = " ".join(events) or "The workers lost touch, and have met again."
        logger.warning("%s Training goes on with %d ranks from %s.", cause, len(notes), place)

    def _reset(self, needs_backup: bool) -> None:
        journal, world = self._journal, self._job.communicator
        assert world
        rank, size = world.rank, world.size
        journal.has_restarted = self._was_reset = True
        if self._state:
            self._state.restore()
        journal.rewind()
        if needs_backup and rank == 0 and (folder := journal.write_backup()):
            logger.warning("A rank got SIGTERM, so %s now holds a backup.", folder)
        world.abandon()
        self._leave_if_terminated()
        steps = RendezvousRollCall(rank, size, "hvdtape_steps")
        steps.post(sum(record.progress.steps for record in journal.records.values()))
        has_spoken = False

        def meanwhile() -> None:
            nonlocal has_spoken
            if (waiting := self._membership.status.waiting) and not has_spoken:
                has_spoken, posted = True, steps.read() or {}
                if rank == max(sorted(waiting), key=lambda other: posted.get(other, 0)):
                    self._report_shortage(len(waiting))
            self._leave_if_terminated()

        lifecycle.rejoin(self._job, meanwhile)

    def _after_reset(self, world: ProcessCommunicator) -> None:
        if self._state:
            self._journal.follows_fits = False
            try:
                call_reset_callbacks(self._state, world)
            finally:
                self._journal.follows_fits = True
        self._journal.take_again()

    def _report_shortage(self, workers: int) -> None:
        folder = self._journal.write_backup()
        logger.warning(
            "Only %d workers are left, and the job needs %d (--min-np), so it waits for more. %s",
            workers,
            self._membership.status.least_workers,
            f"{folder} holds a backup." if folder else "It has no BackupAndRestore to write to.",
        )

    def _leave_if_terminated(self) -> None:
        if self._changes.got_sigterm:
            leave("it got SIGTERM", 128 + signal.SIGTERM)
