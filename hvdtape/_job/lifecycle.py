"""Starts and stops the job."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

import tensorflow as tf

from hvdtape import _fork, _log
from hvdtape._engines.horovod import HorovodEngine
from hvdtape._engines.launcher import GLOO, Launcher, find_launcher, horovod_is_installed
from hvdtape._engines.mpi import MpiEngine
from hvdtape._engines.protocol import ProcessEngine
from hvdtape._job import current, devices
from hvdtape._job.current import Job
from hvdtape._runtime.calls import MismatchError
from hvdtape._runtime.processes import ProcessCommunicator
from hvdtape._runtime.watchdog import end_job

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_FORKED = (
    "This process was forked from a rank, and cannot take part in collectives. Call them in the "
    "rank itself, not in a data loader's workers."
)


def init(backend: str | None = None, timeout: float | None = None, **unsupported: object) -> None:
    """Joins the job that a launcher started. Without a launcher, the world has one rank.

    Calling it again changes nothing.

    Args:
        backend: "horovod" or "mpi". Defaults to HVDTAPE_BACKEND, then to Horovod where it is
            installed, then to MPI.
        timeout: Seconds that a collective may wait before the job ends. Defaults to
            HVDTAPE_TIMEOUT, then to 1800.
    """
    for name, value in unsupported.items():
        if name not in ("comm", "process_sets"):
            raise TypeError(f"init() got an unexpected keyword argument {name!r}")
        if value is not None:
            raise NotImplementedError(
                f"init({name}=...): process sets are not offered by hvdtape yet. Leave it out."
            )
    start(backend, timeout)


def start(backend: str | None, timeout: float | None, communicate_alone: bool = False) -> None:
    """With `communicate_alone`, even a lone rank sends through its engine, to measure that."""
    backend, timeout = _choose_backend(backend), _choose_timeout(timeout)
    if current.is_initialized():
        return
    job = Job()
    if launcher := find_launcher():
        engine = _start_engine(launcher, backend, timeout)
        wanted = engine.size > 1 or communicate_alone
        communicator = ProcessCommunicator(engine, timeout, devices.check_gpus) if wanted else None
        job = Job(backend, engine.topology, engine, communicator)
    current.replace(job)
    if job.engine and job.communicator:
        sys.excepthook = _EndsJob(job.engine, sys.excepthook)
    _fork.undo_in_child.append(_disown)
    # Registered after the engines' own handlers, so that it runs before them.
    atexit.register(_leave)
    _log.configure(job.topology.rank)
    devices.pin_gpu(job.topology, has_nccl=bool(job.engine and job.engine.has_nccl))


def shutdown() -> None:
    """Waits for every rank to get here, then stops the engine. Runs by itself at exit.

    Like any collective, it waits at most for `init`'s timeout.
    """
    job = current.replace(None)
    if _disown not in _fork.undo_in_child:  # Never started, or started by this one's parent.
        return
    _fork.undo_in_child.remove(_disown)
    _remove_hooks()
    if job and job.communicator:
        try:
            job.communicator.close()
        except MismatchError as error:
            _log.logger.error("Ending the job: %s", error)
            end_job(job.communicator.engine)
    elif job and job.engine:
        job.engine.shutdown()


_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]


class _EndsJob:
    """The other ranks would wait for one that has raised."""

    def __init__(self, engine: ProcessEngine, previous: _ExceptHook) -> None:
        self.previous = previous
        self._engine = engine
        self._pid = os.getpid()

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self.previous(kind, error, trace)
        # Another library's hook may have wrapped this one, and so kept it in place.
        if os.getpid() == self._pid and current.is_initialized():
            cause = traceback.format_exception_only(kind, error)[-1].strip().splitlines()[0]
            _log.logger.error("Ending the job: rank %d raised %s", self._engine.rank, cause)
            end_job(self._engine, grace=0.2)


def _remove_hooks() -> None:
    atexit.unregister(_leave)
    if isinstance(sys.excepthook, _EndsJob):
        sys.excepthook = sys.excepthook.previous


def _disown() -> None:
    """A forked child may still ask for the rank."""
    _remove_hooks()
    if communicator := current.job().communicator:
        communicator.refuse_calls(_FORKED)


def _leave() -> None:
    engine = current.job().engine
    try:
        shutdown()
    except tf.errors.OpError as error:  # Python would ignore it here, and exit with status 0.
        _log.logger.error("Ending the job: another rank is gone. %s", error.message)
        if engine:
            end_job(engine)


def _choose_backend(backend: str | None) -> str:
    source = "HVDTAPE_BACKEND" if backend is None else "backend"
    if backend is None:
        backend = os.environ.get(source) or ("horovod" if horovod_is_installed() else "mpi")
    if backend not in ("horovod", "mpi"):
        raise ValueError(f"{source}={backend!r} is unknown. Use 'horovod' or 'mpi'.")
    return backend


def _choose_timeout(timeout: float | None) -> float:
    source = "HVDTAPE_TIMEOUT" if timeout is None else "timeout"
    value = (os.environ.get(source) or _DEFAULT_TIMEOUT_SECONDS) if timeout is None else timeout
    with contextlib.suppress(TypeError, ValueError):
        if float(value) > 0:
            return float(value)
    raise ValueError(f"{source}={value!r} is not a duration. Give a number of seconds above 0.")


def _start_engine(launcher: Launcher, backend: str, timeout: float) -> ProcessEngine:
    if launcher.name == GLOO and backend == "mpi":
        raise RuntimeError(
            f"backend='mpi' cannot reach the ranks that `{GLOO}` started. Launch with "
            "`horovodrun --mpi` or `mpirun`, or use backend='horovod'."
        )
    engine: ProcessEngine = HorovodEngine(timeout) if backend == "horovod" else MpiEngine()
    if launcher.size not in (None, engine.size):
        raise RuntimeError(
            f"{launcher.name} started {launcher.size} processes, but the {backend} engine sees "
            f"{engine.size}, so each would train alone. The launcher and the engine must use the "
            "same MPI: see `hvdtape doctor`. Under srun, pass --mpi=pmix."
        )
    return engine
