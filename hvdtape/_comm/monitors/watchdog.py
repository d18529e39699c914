"""Ends the whole job, with its cause, when a collective never completes."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from hvdtape._comm.calls import SHUTDOWN
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._compat.log import logger
from hvdtape._native.ledger import Ledger, Totals

_WARN_AFTER_SECONDS = 60.0
# A launcher kills every rank once one has failed. This lets the others finish their reports.
_GRACE_SECONDS = 2.0
_ABORT_SECONDS = 5.0
_ABANDONED = 2**62
"""The position that a rank posts while it waits for an elastic job to restart."""


class Position(NamedTuple):
    begun: int = 0
    """Grows by two with each call: once for its header, and once for its messages on a GPU."""
    waiting_in: str | None = None

    @classmethod
    def of(cls, totals: Totals) -> "Position":
        """Takes the GPU's position if that has work pending, since the host may have run ahead of
        it."""
        if totals.device_in is not None:
            return cls(2 * totals.device_call + 1, totals.device_in)
        return cls(2 * totals.calls_begun, totals.waiting_in)


_Action = Callable[[Position, float], bool]
"""A response to a stall. It gets the stall's seconds, and returns whether it has been carried
out."""


def end_job(engine: ProcessEngine, grace: float = _GRACE_SECONDS) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(grace)
    # MPI's abort waits for the launcher, which may be behind a cut link. This needs no GIL.
    faulthandler.dump_traceback_later(_ABORT_SECONDS, file=2, exit=True)
    engine.abort()
    os._exit(1)  # A normal exit would wait for the other ranks.


class Watchdog:
    """A thread that reads host memory only, so no stuck device can hold it up."""

    def __init__(
        self,
        engine: ProcessEngine,
        ledger: Ledger,
        timeout: float,
        polls: Sequence[Callable[[], None]],
        calls_elsewhere: Callable[[], int],
        end_calls: Callable[[], None],
        find_failure: Callable[[], str | None],
    ) -> None:
        """`polls` are further checks to run about once a second. Each gets its own thread, because
        a stuck XLA program locks the variables that a check may read."""
        self.leave: Callable[[str], NoReturn] | None = None
        """Ends this rank alone. While it is set, a stall fails the collectives and not the job."""
        self._engine = engine
        self._rank = engine.topology.rank
        self._ledger = ledger
        self._end_calls = end_calls
        self._find_failure = find_failure
        self._timeout = timeout
        self._calls_elsewhere = calls_elsewhere
        self._calls_seen = 0
        self._signs_of_life: dict[int, int] = {}
        self._warn_after = min(_WARN_AFTER_SECONDS, timeout / 2)
        self._stopped = threading.Event()
        self._tick = min(1.0, self._warn_after / 10)
        self._threads = [
            threading.Thread(target=self._watch, name="hvdtape-watchdog", daemon=True),
            *(
                threading.Thread(target=self._poll, args=[poll], name="hvdtape-checks", daemon=True)
                for poll in polls
            ),
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def abandon(self) -> None:
        self.stop()
        if self._engine.roll_call:
            self._engine.roll_call.post(_ABANDONED)

    def _watch(self) -> None:
        last, since = Position(), time.monotonic()
        actions = self._plan(last)
        while not self._stopped.wait(self._tick):
            now = Position.of(self._ledger.read())
            if now != last:
                self._calls_seen = self._calls_elsewhere()
            elif self._engine.roll_call:
                self._engine.roll_call.relay()
            elapsed = time.monotonic() - since
            is_due = bool(actions) and elapsed >= actions[0][0]
            if now != last or self._is_work_elsewhere(now, elapsed, is_due):
                last, since, actions = now, time.monotonic(), self._plan(now)
            elif is_due and actions[0][1](now, elapsed):
                del actions[0]

    def _poll(self, poll: Callable[[], None]) -> None:
        try:
            while not self._stopped.wait(self._tick):
                poll()
        except Exception:
            logger.exception("A background check failed, and will not run again.")

    def _is_work_elsewhere(self, now: Position, elapsed: float, is_due: bool) -> bool:
        """Whether a missing rank is making progress in another process set, which is no stall. Such
        a rank posts its number of calls there, negated."""
        if now.waiting_in is not None:
            if not is_due:
                return False
            before = self._signs_of_life
            self._signs_of_life = {rank: n for rank, n in self._posted().items() if n < 0}
            return bool(self._signs_of_life.items() - before.items())
        if elapsed < self._warn_after / 5 or (calls := self._calls_elsewhere()) == self._calls_seen:
            return False
        self._calls_seen = calls
        if self._engine.roll_call and self._is_awaited(now):
            self._engine.roll_call.post(-calls)
        return True

    def _plan(self, now: Position) -> list[tuple[float, _Action]]:
        """Returns the actions to take during a stall, each with its delay in seconds."""
        if now.waiting_in is None:
            # A little early, so that the others' deadline does not end this rank first.
            late = self._timeout * 0.9
            return [(late, self._report_if_awaited), (late, self._leave_if_abandoned)]
        return [
            (self._warn_after / 2, self._answer_roll_call),
            (self._warn_after, self._warn),
            (self._timeout, self._give_up),
            (self._timeout * 2, self._leave_if_stuck),
        ]

    def _answer_roll_call(self, now: Position, elapsed: float) -> bool:
        roll_call = self._engine.roll_call
        return not roll_call or roll_call.post(now.begun) or elapsed >= self._warn_after

    def _warn(self, now: Position, elapsed: float) -> bool:
        present = self._present(now)
        # Waiting longer cannot help after a failure.
        if not self.leave and (failure := self._find_failure()):
            logger.error("Ending the job: %s %s", self._describe(now, elapsed, present), failure)
            end_job(self._engine)
        if self._engine.rank == min(present or [0]):
            situation = self._describe(now, elapsed, present)
            outcome = "The job goes on without them" if self.leave else "The job ends"
            logger.warning("%s %s after %g s (timeout).", situation, outcome, self._timeout)
        return True

    def _give_up(self, now: Position, elapsed: float) -> bool:
        situation = self._describe(now, elapsed, self._present(now))
        if self.leave:
            logger.warning("%s It starts again with the ranks that answer.", situation)
            self._end_calls()
            return True
        logger.error("Ending the job: %s If that wait is expected, raise `timeout`.", situation)
        self._print_stacks()
        end_job(self._engine)

    def _report_if_awaited(self, now: Position, elapsed: float) -> bool:
        """Prints this rank's stacks if it is outside any collective while the others wait for
        it."""
        if not self._is_awaited(now):
            return False
        logger.error("Rank %d keeps the others waiting.", self._rank)
        self._print_stacks()
        return True

    def _leave_if_abandoned(self, now: Position, elapsed: float) -> bool:
        if self.leave and _ABANDONED in self._posted().values():
            self.leave(f"it has kept the others waiting for {elapsed:.0f} s")
        return self.leave is None

    def _leave_if_stuck(self, now: Position, elapsed: float) -> bool:
        if self.leave:
            self._print_stacks()
            self.leave(f"it is stuck in {now.waiting_in}")
        return True

    def _is_awaited(self, now: Position) -> bool:
        return max(self._posted().values(), default=0) > now.begun

    def _posted(self) -> dict[int, int]:
        return (self._engine.roll_call.read() if self._engine.roll_call else None) or {}

    def _present(self, now: Position) -> set[int] | None:
        """Returns the ranks that have reached this call, or None if the roll call has no answer."""
        if not self._engine.roll_call or (posted := self._engine.roll_call.read()) is None:
            return None
        return {rank for rank in posted if posted[rank] >= now.begun} | {self._engine.rank}

    def _describe(self, now: Position, elapsed: float, present: set[int] | None) -> str:
        members = self._engine.members
        if not self._engine.roll_call:
            who = "This MPI has no MPI_THREAD_MULTIPLE, so the missing ranks are unknown."
        elif present is None:
            who = "horovodrun does not answer the roll call, so the missing ranks are unknown."
        elif missing := [rank for index, rank in enumerate(members) if index not in present]:
            who = f"Missing ranks: {', '.join(map(str, missing))}."
        else:
            who = "Every rank has entered it, so a link or a device is stuck."
        if now.waiting_in == SHUTDOWN.name:
            who += " To let one rank work on alone, first call hvd.shutdown() on all."
        where = str(now.waiting_in)
        if self._engine.size < self._engine.topology.size:
            where += f" of the process set {list(members)}"
        return f"Rank {self._rank} has waited {elapsed:.0f} s in {where}. {who}"

    def _print_stacks(self) -> None:
        logger.error("Python stacks of rank %d:", self._rank)
        faulthandler.dump_traceback(2, all_threads=True)
