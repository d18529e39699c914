"""Finds the communicators for a public call, which passes them down as arguments."""

import contextlib
import contextvars
import dataclasses
import numbers
import weakref
from collections.abc import Iterator

import tensorflow as tf

from hvdtape._comm.backends.backend import Backend
from hvdtape._comm.communicator import Communicator, ReplicaCommunicator, alone
from hvdtape._comm.engines import strategy as strategies
from hvdtape._comm.engines.launcher import find_launcher
from hvdtape._comm.engines.protocol import ProcessEngine, Topology
from hvdtape._comm.job.membership import Membership
from hvdtape._comm.job.step_times import times
from hvdtape._comm.job.trace_events import Timeline
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._comm.sample_weights import SampleWeights
from hvdtape._compat.errors import NotInitializedError, bad_argument
from hvdtape._compat.types import RankSet
from hvdtape._native.ledger import Ledger


@dataclasses.dataclass(eq=False)
class _Alone:
    process_set_id: int | None = -1
    ranks: list[int] | None = None


ALONE: RankSet = _Alone()
"""Stands for a set that holds only the calling rank."""


@dataclasses.dataclass
class Job:
    backend: str = "single"
    topology: Topology = dataclasses.field(default_factory=Topology)
    engine: ProcessEngine | None = None
    communicator: ProcessCommunicator | None = None
    """None if the job has one rank, and can get no more."""
    timeout: float = 0.0
    sets: dict[RankSet, ProcessCommunicator | None] = dataclasses.field(default_factory=dict)
    """Each set's communicator, if it holds this rank and others."""
    timeline: Timeline = dataclasses.field(default_factory=Timeline)
    membership: Membership | None = None
    """Only under Horovod's elastic driver."""

    @property
    def world(self) -> Communicator:
        return self.communicator or alone()

    def calls_beside(self, own: ProcessCommunicator) -> int:
        found = filter(None, [self.communicator, *self.sets.values()])
        return sum(other.ledger.read().calls_ended for other in found if other is not own)


@dataclasses.dataclass(frozen=True)
class Stats:
    """What this process has sent since it started."""

    reductions: int
    """Completed reductions. A set of gradients counts once, however many buckets it fills."""
    bytes_sent: int
    """Payload that left this rank. A plain allreduce is counted as a ring sends it."""
    collectives: int
    """Completed collectives of every kind, hvdtape's own control messages included."""
    seconds_waiting: float = 0.0
    """Time on the host, from when a collective had all its inputs until it ended."""
    seconds_waiting_for_data: float = 0.0
    """In `fit`, `evaluate` and `lockstep`."""
    seconds_computing: float = 0.0
    """In their steps, less the time in collectives."""


_job: Job | None = None
_lone_job: contextvars.ContextVar[Job | None] = contextvars.ContextVar("hvdtape_job", default=None)
_strategies: weakref.WeakKeyDictionary[tf.distribute.Strategy, Route] = weakref.WeakKeyDictionary()
_sample_weights: weakref.WeakKeyDictionary[Communicator, SampleWeights] = (
    weakref.WeakKeyDictionary()
)
_ledgers: list[Ledger] = []
"""The ledgers that `stats` adds up, which include those of closed communicators."""


def replace(job: Job | None) -> Job | None:
    """Makes `job` the current one, and returns the one before."""
    global _job
    previous, _job = _job, job
    if job and job.communicator:
        adopt(job.communicator)
    return previous


def adopt(communicator: Communicator) -> None:
    """Makes `stats` count this communicator's calls."""
    _ledgers.append(communicator.ledger)


def is_initialized() -> bool:
    """Returns whether `init` has been called, and `shutdown` has not.

    Examples:
        >>> hvd.is_initialized()
        True
    """
    return _job is not None


def in_elastic_job() -> bool:
    return is_initialized() and job().membership is not None


@contextlib.contextmanager
def acting_alone() -> Iterator[None]:
    """Shows this thread a world of one rank. Other threads, such as a loader's, see the real
    one."""
    token = _lone_job.set(Job(job().backend) if is_initialized() else Job())
    try:
        yield
    finally:
        _lone_job.reset(token)


def is_acting_alone() -> bool:
    return _lone_job.get() is not None


def job() -> Job:
    if lone := _lone_job.get():
        return lone
    if _job is None:
        raise NotInitializedError("hvdtape is not initialized. Call hvd.init() first.")
    return _job


def stats() -> Stats:
    """Reads this process's counters. Subtract two readings to measure a part of a run.

    Returns:
        A record of `reductions`, `collectives` and `bytes_sent`. A set of gradients is one
        reduction, and `collectives` also counts hvdtape's own messages. Bytes are payload, and a
        plain allreduce counts as a ring would send it. `seconds_waiting` is the time in
        collectives. `fit`, `evaluate` and `lockstep` on several ranks also count
        `seconds_waiting_for_data` and `seconds_computing`.

    Examples:
        >>> before = hvd.stats()
        >>> _ = hvd.allreduce(tf.ones([1000]))
        >>> hvd.stats().bytes_sent - before.bytes_sent
        4000
    """
    totals = [ledger.read() for ledger in _ledgers]
    return Stats(
        sum(found.reductions for found in totals),
        sum(found.bytes_sent for found in totals),
        sum(found.calls_ended for found in totals),
        sum((found.seconds_waited for found in totals), 0.0),
        times.seconds_waiting_for_data,
        times.seconds_computing,
    )


def seconds_waited() -> float:
    return sum((ledger.read().seconds_waited for ledger in _ledgers), 0.0)


def processes(
    strategy: tf.distribute.Strategy | None = None, process_set: RankSet | None = None
) -> Communicator:
    """Returns the communicator of the launcher's processes, or of this one alone. Raises if the job
    or the strategy does not allow training here."""
    strategy = strategy or tf.distribute.get_strategy()
    strategies.require_supported(strategy)
    count = strategies.worker_count(strategy)
    if _job is None and is_global(process_set) and not strategies.is_default(strategy):
        launcher = find_launcher()
        if launcher is None or launcher.size in (1, count):
            return alone()
    communicator = job().world
    if not communicator.is_alone and count > 1:
        raise RuntimeError(
            "MultiWorkerMirroredStrategy already joins the processes, and hvd.init() has joined "
            "them again. Leave out hvd.init(), or use MirroredStrategy inside each rank."
        )
    if process_set is None or is_global(process_set):
        return communicator
    if process_set is ALONE or _lone_job.get():
        return alone()
    require_member(process_set)
    return job().sets[process_set] or alone()


def processes_only(name: str, process_set: RankSet | None) -> Communicator:
    """As `processes`, for a collective that cannot span a strategy's replicas or workers."""
    found = route(process_set)
    if found.replicas or found.workers is not processes(None, process_set):
        raise NotImplementedError(
            f"hvd.{name} does not span a strategy's replicas or workers. Start one process per "
            "device with horovodrun."
        )
    return found.workers


def is_global(process_set: RankSet | None) -> bool:
    return process_set is None or getattr(process_set, "process_set_id", None) == 0


@tf.autograph.experimental.do_not_convert
def require_member(process_set: RankSet) -> None:
    if is_global(process_set):
        return
    if not any(process_set is added for added in job().sets):
        raise bad_argument(
            f"process_set={process_set!r} is not part of this job. Pass what hvd.add_process_set "
            "has returned, or a hvd.ProcessSet that hvd.init was given."
        )
    if (rank := job().topology.rank) not in (process_set.ranks or ()):
        raise bad_argument(
            f"Rank {rank} is not in the process set {process_set.ranks}. Put this call under "
            "`if process_set.included()`."
        )


def place_of_root(root_rank: int, communicator: Communicator, process_set: RankSet | None) -> int:
    """Converts `root_rank`, a rank of the job, to an index among the communicator's members."""
    is_lone_set = communicator.is_alone and not is_global(process_set)
    members = [job().topology.rank] if is_lone_set else communicator.members
    if not isinstance(root_rank, numbers.Integral) or int(root_rank) not in members:
        choice = f"from 0 to {len(members) - 1}"
        if not is_global(process_set):
            choice = f"of the process set {list(members)}"
        raise bad_argument(f"root_rank={root_rank!r} is no rank here. Pass one {choice}.")
    return members.index(int(root_rank))


def workers(
    strategy: tf.distribute.Strategy | None = None, process_set: RankSet | None = None
) -> Communicator:
    """The processes that train together, whether a launcher or a strategy joined them."""
    strategy = strategy or tf.distribute.get_strategy()
    found = processes(strategy, process_set)
    return _of_strategy(strategy).workers if found.is_alone else found


def route(process_set: RankSet | None = None) -> Route:
    """Returns the communicators that a collective must cross when it is called from here."""
    if context := strategies.replica_context():  # A strategy's replicas span its workers.
        return route_over(processes(None, process_set), _of_strategy(context.strategy).replicas)
    return route_over(workers(None, process_set))


def members(strategy: tf.distribute.Strategy, process_set: RankSet | None = None) -> Route:
    """Returns the route over all that train a model that was made under `strategy`."""
    found = workers(strategy, process_set)
    return route_over(found, _of_strategy(strategy).replicas)


def route_over(workers: Communicator, replicas: Communicator | None = None) -> Route:
    """Builds a route, with the sample weights that `fit` sets for these members."""
    # A strategy's replicas span its workers, so a step inside them knows only the replicas.
    first = workers if isinstance(workers, ProcessCommunicator) else replicas or workers
    if first.is_alone:
        return Route(workers)
    if first not in _sample_weights:
        _sample_weights[first] = SampleWeights(weakref.proxy(first))
    return Route(workers, replicas, _sample_weights[first])


def _of_strategy(strategy: tf.distribute.Strategy) -> Route:
    if strategy.num_replicas_in_sync == 1:
        return Route(alone())
    if strategy not in _strategies:
        engine = strategies.ReplicaEngine(strategy.num_replicas_in_sync)
        _strategies[strategy] = Route(
            alone(), replicas := ReplicaCommunicator(Backend(engine, Ledger()))
        )
        adopt(replicas)
    found = _strategies[strategy]
    wanted = strategies.worker_count(strategy) > 1 and not strategies.replica_context()
    if wanted and found.workers.is_alone:
        with tf.init_scope():
            joined = Communicator(Backend(strategies.WorkerEngine(strategy), Ledger()))
        found = _strategies[strategy] = found._replace(workers=joined)
        adopt(joined)
    return found
