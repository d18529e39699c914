"""Connects the job to its ranks, and ends it: in order, after an error, or in a fork."""

import atexit
import ctypes
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

import tensorflow as tf

from hvdtape._comm.calls import MismatchError
from hvdtape._comm.engines.horovod import lost_connection, silence_limit, start_horovod
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._comm.job import current
from hvdtape._comm.job import process_sets as sets
from hvdtape._comm.job.current import Job
from hvdtape._comm.monitors.watchdog import end_job
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import fork, log
from hvdtape._compat.types import Keyword

_PR_SET_PDEATHSIG = 1
_FORKED = (
    "This process was forked from a rank, and cannot take part in collectives. Call them in the "
    "rank itself, not in a data loader's workers."
)


def install(job: Job) -> None:
    """Makes it the current job, which ends with the process."""
    current.replace(job)
    if job.communicator:
        sys.excepthook = _EndsJob(job, sys.excepthook)
    fork.undo_in_child.append(_disown)
    # Registered after the engines' own handlers, so that it runs before them.
    atexit.register(_leave)
    log.configure(job.topology.rank)
    _take_sigterm_from_launcher()


def _take_sigterm_from_launcher() -> None:
    """Treats SIGUSR2 as SIGTERM. `horovodrun` forwards SIGTERM in that form, because Open MPI would
    otherwise kill the ranks at once."""
    is_free = signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
    is_main = threading.current_thread() is threading.main_thread()
    if "HOROVOD_SIGUSR2_IS_SIGTERM" in os.environ and is_free and is_main:
        signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
        if os.getpgrp() != os.getpid():  # A script has started this rank, and dies of the signal.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGUSR2)


def connect(job: Job, engine: ProcessEngine, communicates_alone: bool) -> None:
    job.engine, job.topology = engine, engine.topology
    if engine.size > 1 or communicates_alone:
        options: dict[str, Keyword] = {}
        if job.membership:
            options["silence_limit"] = silence_limit(job.timeout)
            options["has_lost_a_rank"] = job.membership.has_lost_a_worker
        job.communicator = ProcessCommunicator(engine, job.timeout, job.calls_beside, **options)


def rejoin(job: Job, meanwhile: Callable[[], None]) -> None:
    """Connects an elastic job anew, to the workers that are now in it, after a change."""
    assert job.membership
    begin = functools.partial(start_horovod, job.timeout, None, has_subsets=False)
    connect(job, job.membership.join(begin, meanwhile), communicates_alone=True)
    assert job.communicator
    sets.global_process_set.ranks = list(range(job.topology.size))
    current.adopt(job.communicator)
    job.timeline.follow(job.communicator)
    atexit.unregister(_leave)  # Horovod has registered its own handler once more.
    atexit.register(_leave)
    log.configure(job.topology.rank)


def shutdown() -> None:
    """Waits for every rank to get here, then stops the engine. It runs by itself at exit.

    Like any collective, it waits at most for `init`'s timeout. Functions that were traced before
    it raise afterwards, and distributed models are traced anew.

    Examples:
        >>> hvd.shutdown()
        >>> hvd.is_initialized()
        False
    """
    job = current.replace(None)
    # This process never started a job, or is the fork of one that did.
    if _disown not in fork.undo_in_child:
        return
    fork.undo_in_child.remove(_disown)
    _remove_hooks()
    if job and job.communicator:
        try:
            for process_set in list(job.sets):
                sets.close(job, process_set)
            job.timeline.stop(job.communicator)
            job.communicator.close()
        except MismatchError as error:
            log.logger.error("Ending the job: %s", error)
            end_job(job.communicator.engine)
    elif job:
        job.timeline.stop(job.world)
        if job.engine:
            job.engine.shutdown()
    if job and job.membership:
        job.membership.stop()


_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


class _EndsJob:
    """An `excepthook` that ends the whole job, since the others would wait for a rank that
    raised."""

    def __init__(self, job: Job, previous: _ExceptHook) -> None:
        self.previous = previous
        self._job = job
        self._pid = os.getpid()

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self.previous(kind, error, trace)
        # Another library's hook may have wrapped this one, and so kept it in place.
        if os.getpid() == self._pid and current.is_initialized() and (engine := self._job.engine):
            is_loss = isinstance(error, tf.errors.OpError) and lost_connection(error)
            # The driver ends the other workers only for status 1.
            if is_loss and self._job.membership:
                log.logger.warning("This worker leaves the job: it is outside hvd.elastic.run.")
                os._exit(os.EX_TEMPFAIL)
            cause = traceback.format_exception_only(kind, error)[-1].strip().splitlines()[0]
            log.logger.error("Ending the job: rank %d raised %s", engine.rank, cause)
            end_job(engine, grace=0.2)


def _remove_hooks() -> None:
    atexit.unregister(_leave)
    if isinstance(sys.excepthook, _EndsJob):
        sys.excepthook = sys.excepthook.previous


def _disown() -> None:
    """Refuses collectives in a forked child, which may still ask for its rank."""
    _remove_hooks()
    job = current.job()
    for communicator in filter(None, [job.communicator, *job.sets.values()]):
        communicator.refuse_calls(_FORKED)


def _leave() -> None:
    engine = current.job().engine
    try:
        shutdown()
    except tf.errors.OpError as error:  # Python would ignore it here, and exit with status 0.
        log.logger.error("Ending the job: another rank is gone. %s", error.message)
        if engine:
            end_job(engine)
