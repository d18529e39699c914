"""Starts and stops the job, and says who is in it."""

import atexit
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtape import _log
from hvdtape._engines import strategy as strategies
from hvdtape._engines.horovod import HorovodEngine
from hvdtape._engines.launcher import GLOO, Launcher, find_launcher, horovod_is_installed
from hvdtape._engines.mpi import MpiEngine
from hvdtape._engines.protocol import ProcessEngine, Topology
from hvdtape._runtime.calls import SHUTDOWN, MismatchError
from hvdtape._runtime.groups import Group, ProcessGroup, ReplicaGroup, WorkerGroup, replica_context
from hvdtape._runtime.watchdog import Watchdog

_DEFAULT_TIMEOUT_SECONDS = 1800.0


@dataclasses.dataclass
class _World:
    backend: str = "single"
    topology: Topology = dataclasses.field(default_factory=Topology)
    engine: ProcessEngine | None = None
    group: ProcessGroup | None = None
    watchdog: Watchdog | None = None
    pid: int = dataclasses.field(default_factory=os.getpid)


_world: _World | None = None


def init(backend: str | None = None, timeout: float | None = None, **unsupported: Any) -> None:
    """Joins the job that a launcher started. Without a launcher, the world has one rank.

    Calling it again changes nothing.

    Args:
        backend: "horovod" or "mpi". Defaults to HVDTAPE_BACKEND, then to Horovod where it is
            installed, then to MPI.
        timeout: Seconds that a collective may wait before the job ends. Defaults to
            HVDTAPE_TIMEOUT, then to 1800.
    """
    global _world
    for name, value in unsupported.items():
        if name not in ("comm", "process_sets"):
            raise TypeError(f"init() got an unexpected keyword argument {name!r}")
        if value is not None:
            raise NotImplementedError(
                f"init({name}=...): process sets are not offered by hvdtape yet. Leave it out."
            )
    backend, timeout = _choose_backend(backend), _choose_timeout(timeout)
    if _world is not None:
        return
    launcher = find_launcher()
    world = _start(launcher, backend, timeout) if launcher else _World()
    _log.configure(world.topology.rank)
    _pin_gpu(world.topology)
    _world = world
    # Registered after the engines' own handlers, so that it runs before them.
    atexit.register(_leave)


def shutdown() -> None:
    """Waits for every rank to get here, then stops the engine. Runs by itself at exit."""
    global _world
    world, _world = _world, None
    atexit.unregister(_leave)
    if world is None or world.engine is None or world.pid != os.getpid():
        return
    if world.group and world.watchdog:
        # No deadline here: one rank may well evaluate or save long after the others are done.
        world.watchdog.stop()
        try:
            world.group.exchange(SHUTDOWN, b"")
        except MismatchError as error:
            _log.logger.error("Ending the job: %s", error)
            world.watchdog.end_job()
    world.engine.shutdown()


def _leave() -> None:
    watchdog = _world and _world.watchdog
    try:
        shutdown()
    except tf.errors.OpError as error:  # Python would ignore it here, and exit with status 0.
        _log.logger.error("Ending the job: another rank is gone. %s", error.message)
        if watchdog:
            watchdog.end_job()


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


def _start(launcher: Launcher, backend: str, timeout: float) -> _World:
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
    if engine.size == 1:
        return _World(backend, engine.topology, engine)
    return _World(backend, engine.topology, engine, ProcessGroup(engine), Watchdog(engine, timeout))


def _pin_gpu(topology: Topology) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    if topology.local_size > 1 and len(gpus) > 1 and tf.config.get_visible_devices("GPU") == gpus:
        # TensorFlow refuses once devices are in use, and then the user has chosen them.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices(gpus[topology.local_rank % len(gpus)], "GPU")


def _current() -> _World:
    if _world is None:
        raise RuntimeError("hvdtape is not initialized. Call hvd.init() first.")
    return _world


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not."""
    return _world is not None


def backend() -> str:
    """The engine between processes: "horovod", "mpi", or "single" without a launcher."""
    return _current().backend


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return _current().topology.rank


def size() -> int:
    """The number of processes that the launcher started."""
    return _current().topology.size


def local_rank() -> int:
    """This process's number among those on its host."""
    return _current().topology.local_rank


def local_size() -> int:
    """The number of processes on this host."""
    return _current().topology.local_size


def cross_rank() -> int:
    """This process's number among those with its `local_rank`; usually its host's number."""
    return _current().topology.cross_rank


def cross_size() -> int:
    """The number of processes with this `local_rank`; usually the number of hosts."""
    return _current().topology.cross_size


def is_homogeneous() -> bool:
    """Whether every host runs the same number of ranks."""
    return bool(_current().topology.is_homogeneous)


def poll_in_background(check: Callable[[bool], None]) -> None:
    """Has the watchdog run `check(False)` about once a second, and `check(True)` at the end."""
    if _world and _world.watchdog:
        _world.watchdog.polls.add(check)


def process_group(strategy: tf.distribute.Strategy | None = None) -> ProcessGroup | None:
    """The launcher's processes, if there are several. Raises if training cannot start here."""
    strategy = strategy or tf.distribute.get_strategy()
    strategies.require_supported(strategy)
    workers = strategies.worker_count(strategy)
    if _world is None and not strategies.is_default(strategy):
        launcher = find_launcher()
        if launcher is None or launcher.size in (1, workers):
            return None
    group = _current().group
    if group and workers > 1:
        raise RuntimeError(
            "MultiWorkerMirroredStrategy already joins the processes, and hvd.init() has joined "
            "them again. Leave out hvd.init(), or use MirroredStrategy inside each rank."
        )
    return group


_worker_group = functools.lru_cache(maxsize=4)(WorkerGroup)


def host_group(strategy: tf.distribute.Strategy | None = None) -> Group | None:
    """The processes that train together, whether a launcher or a strategy joined them."""
    strategy = strategy or tf.distribute.get_strategy()
    group = process_group(strategy)
    return _worker_group(strategy) if strategies.worker_count(strategy) > 1 else group


def groups() -> list[Group]:
    """The groups that a collective called from here must cross, innermost first."""
    context = replica_context()
    found = [ReplicaGroup(context), process_group()] if context else [host_group()]
    return [group for group in found if group]
