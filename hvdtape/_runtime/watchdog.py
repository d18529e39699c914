"""Ends the whole job, with its cause, when a rank raises or a collective never completes."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from hvdtape._engines.protocol import ProcessEngine
from hvdtape._log import logger
from hvdtape._runtime.ledger import Entries, ledger

_WARN_AFTER_SECONDS = 60.0
# A launcher kills every rank once one has failed. This lets the others finish their reports.
_GRACE_SECONDS = 2.0
_ABORT_SECONDS = 5.0


class Watchdog:
    def __init__(self, engine: ProcessEngine, timeout: float) -> None:
        self.polls: set[Callable[[bool], None]] = set()
        """Checks to run now and then, away from the training step."""
        self._engine = engine
        self._timeout = timeout
        self._warn_after = min(_WARN_AFTER_SECONDS, timeout / 2)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hvdtape-watchdog", daemon=True)
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_exception
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._poll(last=True)
        if sys.excepthook == self._on_exception:
            sys.excepthook = self._previous_hook

    def _poll(self, last: bool = False) -> None:
        for poll in list(self.polls):
            try:
                poll(last)
            except Exception:  # The watch for stalls must go on.
                logger.exception("A background check failed, and will not run again.")
                self.polls.discard(poll)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._previous_hook(kind, error, trace)
        cause = traceback.format_exception_only(kind, error)[-1].strip().splitlines()[0]
        logger.error("Ending the job: rank %d raised %s", self._engine.rank, cause)
        self.end_job(grace=0.2)

    def end_job(self, grace: float = _GRACE_SECONDS) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(grace)
        # MPI's abort waits for the launcher, which may be behind a cut link. This needs no GIL.
        faulthandler.dump_traceback_later(_ABORT_SECONDS, file=2, exit=True)
        self._engine.abort()
        os._exit(1)  # A normal exit would wait for the other ranks.

    def _watch(self) -> None:
        last, since = Entries(), time.monotonic()
        steps: list[tuple[float, Callable[[Entries, float], bool]]] = []
        while not self._stopped.wait(min(1.0, self._warn_after / 10)):
            self._poll()
            now = ledger.read()
            if now != last:
                last, since = now, time.monotonic()
                steps = self._steps(waiting=now.started > now.finished)
            elapsed = time.monotonic() - since
            if steps and elapsed >= steps[0][0] and steps[0][1](now, elapsed):
                del steps[0]

    def _steps(self, waiting: bool) -> list[tuple[float, Callable[[Entries, float], bool]]]:
        """What to do, and after how long, if nothing moves. Each returns whether it is done."""
        if not waiting:
            return [(self._timeout, self._confess)]
        return [
            (self._warn_after / 2, self._announce),
            (self._warn_after, self._warn),
            (self._timeout, self._give_up),
        ]

    def _announce(self, now: Entries, elapsed: float) -> bool:
        if self._engine.board:
            self._engine.board.post(now.started)
        return True

    def _warn(self, now: Entries, elapsed: float) -> bool:
        present = self._present(now.started)
        if self._engine.rank == min(present):
            situation = self._describe(now, elapsed, present)
            logger.warning("%s The job ends after %g s (timeout).", situation, self._timeout)
        return True

    def _give_up(self, now: Entries, elapsed: float) -> bool:
        situation = self._describe(now, elapsed, self._present(now.started))
        logger.error("Ending the job: %s If that wait is expected, raise `timeout`.", situation)
        self._print_stacks()
        self.end_job()
        return True

    def _confess(self, now: Entries, elapsed: float) -> bool:
        """This rank is in no collective. If others wait for it, its stack is the one to see."""
        board = self._engine.board
        if not board or max(board.read().values(), default=0) <= now.started:
            return False
        logger.error("Rank %d keeps the others waiting.", self._engine.rank)
        self._print_stacks()
        return True

    def _present(self, position: int) -> set[int]:
        posted = self._engine.board.read() if self._engine.board else {}
        return {rank for rank in posted if posted[rank] >= position} | {int(self._engine.rank)}

    def _describe(self, now: Entries, elapsed: float, present: set[int]) -> str:
        missing = sorted(set(range(self._engine.size)) - present)
        if not self._engine.board:
            who = "This MPI has no MPI_THREAD_MULTIPLE, so the missing ranks are unknown."
        elif missing:
            who = f"Missing ranks: {', '.join(map(str, missing))}."
        else:
            who = "Every rank has entered it, so a link or a device is stuck."
        name = ledger.names.get(now.pending, "a collective")
        return f"Rank {self._engine.rank} has waited {elapsed:.0f} s in {name}. {who}"

    def _print_stacks(self) -> None:
        logger.error("Python stacks of rank %d:", self._engine.rank)
        faulthandler.dump_traceback(2, all_threads=True)
