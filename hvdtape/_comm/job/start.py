"""`init`, which reads its options and the launcher's, and starts the engine that they choose."""

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from hvdtape._comm.engines import rendezvous
from hvdtape._comm.engines.horovod import start_horovod
from hvdtape._comm.engines.launcher import (
    GLOO,
    Launcher,
    find_launcher,
    horovod_is_installed,
    is_elastic,
)
from hvdtape._comm.engines.mpi import MpiEngine, load_mpi, split
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._comm.gpus import is_turned_off
from hvdtape._comm.job import current, devices, lifecycle
from hvdtape._comm.job import process_sets as sets
from hvdtape._comm.job.current import Job
from hvdtape._comm.job.membership import Membership
from hvdtape._comm.locality import expects_shared_memory_alone, obstacle_in_environment
from hvdtape._compat.versions import warn_if_untested

if TYPE_CHECKING:
    from mpi4py import MPI

Comm: TypeAlias = "Sequence[int] | MPI.Intracomm | None"
ProcessSets: TypeAlias = Iterable[sets.ProcessSet] | Literal["dynamic"] | None
_DEFAULT_TIMEOUT_SECONDS = 1800.0


def init(
    backend: str | None = None,
    timeout: float | None = None,
    *,
    comm: Comm = None,
    process_sets: ProcessSets = None,
) -> None:
    """Joins the job that a launcher started. Without a launcher, the world has one rank.

    Calling it again changes nothing, and raises if `comm` or `process_sets` would have to.

    Args:
        backend: "horovod" or "mpi". Defaults to HVDTAPE_BACKEND, then to Horovod where it is
            installed, then to MPI.
        timeout: Seconds that a collective may wait before the job ends. Defaults to
            HVDTAPE_TIMEOUT, then to 1800.
        comm: An mpi4py communicator, or a list of the launcher's ranks, that is to be the whole
            job. Only those processes call `init`.
        process_sets: The `ProcessSet`s to add, the same on every rank, or "dynamic" if
            `add_process_set` is to add them later.

    Examples:
        >>> hvd.init(timeout=600)
        >>> hvd.size()
        2
    """
    start(backend, timeout, comm, process_sets)


def start(
    backend: str | None,
    timeout: float | None,
    comm: Comm = None,
    process_sets: ProcessSets = None,
    communicate_alone: bool = False,
) -> None:
    """Does the work of `init`. With `communicate_alone`, even a lone rank sends through its engine,
    so that a benchmark can measure that."""
    backend, timeout = _choose_backend(backend), _choose_timeout(timeout)
    first_sets = _choose_sets(process_sets)
    obstacle_in_environment()  # A bad setting raises before the job starts.
    is_turned_off()
    rendezvous.require_our_launcher()
    if current.is_initialized():
        if comm and not _is_the_job(comm):
            raise ValueError(
                f"hvd.init has run with other ranks than comm={comm!r}. Pass `comm` to its first "
                "call, or use hvd.add_process_set."
            )
        if missing := [found for found in first_sets if found not in current.job().sets]:
            raise ValueError(f"hvd.init has run without {missing}. Use hvd.add_process_set.")
        return
    job, world = Job(), None
    if launcher := find_launcher():
        world = _choose_world(comm, launcher)
        job = Job(
            backend, timeout=timeout, membership=Membership(timeout) if is_elastic() else None
        )
        has_sets = process_sets is not None
        begin = functools.partial(_start_engine, launcher, backend, timeout, world, has_sets)
        engine = job.membership.join(begin) if job.membership else begin()
        lifecycle.connect(job, engine, communicate_alone or job.membership is not None)
    elif comm and not _is_the_job(comm):
        raise ValueError(
            f"comm={comm!r} has other ranks, but no launcher that hvdtape knows has started this "
            "process. Start the job with mpirun, horovodrun or srun."
        )
    sets.global_process_set.ranks = list(range(job.topology.size))
    sets.global_process_set.mpi_comm = world
    lifecycle.install(job)
    if job.topology.rank == 0:
        warn_if_untested()
    devices.set_up(job.topology, has_nccl=bool(job.engine and job.engine.has_nccl))
    if first_sets:
        sets.add_at_start(first_sets, world)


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


def _choose_sets(given: ProcessSets) -> list[sets.ProcessSet]:
    listed = [] if given is None or str(given).lower() == "dynamic" else list(given)
    found = [item for item in listed if isinstance(item, sets.ProcessSet)]
    if len(found) < len(listed):
        raise ValueError(
            f'process_sets={given!r} cannot be used. Pass a list of hvd.ProcessSet, or "dynamic".'
        )
    return found


def _is_the_job(comm: "Sequence[int] | MPI.Intracomm") -> bool:
    """Whether `comm` has the job's processes, in the same order."""
    is_list = isinstance(comm, Iterable)
    if not (find_launcher() and current.is_initialized()):
        return list(comm) == [0] if is_list else getattr(comm, "size", 0) == 1  # type: ignore[arg-type]
    if (world := sets.global_process_set.mpi_comm) is None and is_list:
        return list(comm) == sets.global_process_set.ranks  # type: ignore[arg-type]
    everyone = load_mpi().COMM_WORLD

    def launched(found: "MPI.Intracomm") -> list[int]:
        return found.group.Translate_ranks(range(found.size), everyone.group)

    return (list(comm) if is_list else launched(comm)) == launched(world or everyone)  # type: ignore[arg-type]


def _choose_world(comm: Comm, launcher: Launcher) -> "MPI.Intracomm | None":
    if not comm:
        return None
    if launcher.name == GLOO:
        raise ValueError(f"init(comm=...) needs MPI, and `{GLOO}` has none. Use a process set.")
    mpi = load_mpi()
    if not isinstance(comm, Iterable):
        if not isinstance(comm, mpi.Intracomm):
            raise ValueError(f"comm={comm!r} is no list of ranks and no mpi4py communicator.")
        return comm
    world, ranks = mpi.COMM_WORLD, list(comm)
    if world.rank not in sets.parse_ranks(ranks) or not set(ranks) <= set(range(world.size)):
        raise ValueError(
            f"comm={comm!r} cannot be used on rank {world.rank} of {world.size}. List ranks of the "
            "launch, and call hvd.init with that list on those alone."
        )
    return split(world, ranks)


def _start_engine(
    launcher: Launcher, backend: str, timeout: float, world: "MPI.Intracomm | None", has_sets: bool
) -> ProcessEngine:
    if launcher.name == GLOO and backend == "mpi":
        raise RuntimeError(
            f"backend='mpi' cannot reach the ranks that `{GLOO}` started. Launch with "
            "`horovodrun --mpi` or `mpirun`, or use backend='horovod'."
        )
    engine: ProcessEngine
    if backend == "horovod":
        engine = start_horovod(timeout, world, has_sets, expects_shared_memory_alone())
    else:
        engine = MpiEngine(world)
    if world is None and not is_elastic() and launcher.size not in (None, engine.size):
        raise RuntimeError(
            f"{launcher.name} started {launcher.size} processes, but the {backend} backend sees "
            f"{engine.size}, so each would train alone. The launcher and the backend must use the "
            "same MPI: see `hvdtape doctor`. Under srun, pass --mpi=pmix."
        )
    return engine
