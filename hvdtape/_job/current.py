"""Finds the communicators for a public call. The layers below are handed them."""

import dataclasses
import weakref

import numpy as np
import tensorflow as tf

from hvdtape._engines import strategy as strategies
from hvdtape._engines.launcher import find_launcher
from hvdtape._engines.protocol import ProcessEngine, Topology
from hvdtape._runtime.communicator import Communicator, ReplicaCommunicator, Route
from hvdtape._runtime.counters import Counters, Stats
from hvdtape._runtime.processes import ProcessCommunicator


@dataclasses.dataclass(frozen=True)
class Job:
    backend: str = "single"
    topology: Topology = dataclasses.field(default_factory=Topology)
    engine: ProcessEngine | None = None
    communicator: ProcessCommunicator | None = None
    """None if the job has one rank."""


_job: Job | None = None
_strategies: weakref.WeakKeyDictionary[tf.distribute.Strategy, Route] = weakref.WeakKeyDictionary()
_counters: list[Counters] = []
"""Those of closed communicators too."""


def replace(job: Job | None) -> Job | None:
    """Makes `job` the current one, and returns the one before."""
    global _job
    previous, _job = _job, job
    if job and job.communicator:
        _counters.append(job.communicator.counters)
    return previous


def is_initialized() -> bool:
    """Whether `init` has been called, and `shutdown` has not."""
    return _job is not None


def job() -> Job:
    if _job is None:
        raise RuntimeError("hvdtape is not initialized. Call hvd.init() first.")
    return _job


def stats() -> Stats:
    """Returns this process's counters. Subtract two readings to measure a part of a run."""
    totals = sum((counters.read() for counters in _counters), np.zeros(3, np.int64))
    return Stats(*totals.tolist())


def processes(strategy: tf.distribute.Strategy | None = None) -> ProcessCommunicator | None:
    """The launcher's processes, if there are several. Raises if training cannot start here."""
    strategy = strategy or tf.distribute.get_strategy()
    strategies.require_supported(strategy)
    workers = strategies.worker_count(strategy)
    if _job is None and not strategies.is_default(strategy):
        launcher = find_launcher()
        if launcher is None or launcher.size in (1, workers):
            return None
    communicator = job().communicator
    if communicator and workers > 1:
        raise RuntimeError(
            "MultiWorkerMirroredStrategy already joins the processes, and hvd.init() has joined "
            "them again. Leave out hvd.init(), or use MirroredStrategy inside each rank."
        )
    return communicator


def hosts(strategy: tf.distribute.Strategy | None = None) -> Communicator | None:
    """The processes that train together, whether a launcher or a strategy joined them."""
    strategy = strategy or tf.distribute.get_strategy()
    return processes(strategy) or _of_strategy(strategy).hosts


def route() -> Route:
    """What a collective that is called from here must cross."""
    if context := strategies.replica_context():  # A strategy's replicas span its workers.
        return Route(_of_strategy(context.strategy).replicas, processes())
    return Route(hosts=hosts())


def members(strategy: tf.distribute.Strategy) -> Route:
    """All who train a model that was made under `strategy`."""
    found = hosts(strategy)
    return Route(_of_strategy(strategy).replicas, found)


def _of_strategy(strategy: tf.distribute.Strategy) -> Route:
    if strategy.num_replicas_in_sync == 1:
        return Route()
    if strategy not in _strategies:
        replicas = ReplicaCommunicator(strategies.ReplicaEngine(strategy.num_replicas_in_sync))
        _strategies[strategy] = Route(replicas)
        _counters.append(replicas.counters)
    found = _strategies[strategy]
    wanted = strategies.worker_count(strategy) > 1 and not strategies.replica_context()
    if wanted and found.hosts is None:
        with tf.init_scope():
            workers = Communicator(strategies.WorkerEngine(strategy))
        found = _strategies[strategy] = found._replace(hosts=workers)
        _counters.append(workers.counters)
    return found
