"""Process sets. Each is one more communicator, among some of the job's ranks."""

import itertools
import json
import numbers
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from hvdtape._comm.calls import Call, find_mismatch
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat.types import RankSet

if TYPE_CHECKING:
    from mpi4py import MPI


class ProcessSet:
    """Some of the job's ranks. Pass it to `init` or `add_process_set`, and then as `process_set`.

    Args:
        ranks_or_comm: Their ranks, or, for `init`, an mpi4py communicator that holds them.

    Examples:
        >>> first = hvd.add_process_set(hvd.ProcessSet([0]))
        >>> hvd.allgather_object(first.included())
        [True, False]
        >>> hvd.remove_process_set(first)
        True
    """

    def __init__(self, ranks_or_comm: "Iterable[int] | MPI.Intracomm") -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: MPI.Intracomm | None = None
        if isinstance(ranks_or_comm, Iterable):
            self.ranks = parse_ranks(ranks_or_comm)
        elif hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
        else:
            raise ValueError(f"{ranks_or_comm!r} is no list of ranks and no mpi4py communicator.")

    def size(self) -> int | None:
        """Its number of ranks, or None unless it has been added."""
        current.job()
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's place in it, or None unless it has been added."""
        if self.process_set_id is None:
            return None
        current.require_member(self)
        return (self.ranks or []).index(current.job().topology.rank)

    def included(self) -> bool | None:
        """Whether it holds this process, or None while its ranks are unknown."""
        return None if self.ranks is None else current.job().topology.rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


def parse_ranks(given: Iterable[int]) -> list[int]:
    ranks = list(given)
    if not all(isinstance(r, numbers.Integral) for r in ranks) or len(set(ranks)) < len(ranks):
        raise ValueError(f"{ranks!r} is no list of ranks. Give whole numbers, each once.")
    return sorted(map(int, ranks))


global_process_set = ProcessSet([])
"""All ranks of the job."""
global_process_set.process_set_id = 0


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Adds a process set to the job. Every rank calls it, member or not.

    With Horovod, `init` must have been given `process_sets`, if only `"dynamic"`.

    Args:
        process_set: A `ProcessSet`, or a list of ranks.

    Returns:
        The `ProcessSet`.

    Examples:
        >>> last = hvd.add_process_set([1])
        >>> last.size()
        1
        >>> hvd.remove_process_set(last)
        True
    """
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks is None:
        raise NotImplementedError("Only hvd.init takes a set that is made from a communicator.")
    _compare("add_process_set", str(added.ranks))
    _add(added)
    if communicator := current.job().sets[added]:
        communicator.connect()  # Connect now, while all its members are known to be here.
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Removes a process set. Every rank calls it, member or not.

    Args:
        process_set: What `add_process_set` returned, or `init` was given.

    Returns:
        Whether it was there.

    Examples:
        >>> first = hvd.add_process_set([0])
        >>> hvd.remove_process_set(first), hvd.remove_process_set(first)
        (True, False)
    """
    job = current.job()
    if process_set not in job.sets:
        return False
    _compare("remove_process_set", str(process_set.ranks))
    close(job, process_set)
    if job.engine and len(ranks := process_set.ranks or []) > 1:
        job.engine.remove_subset(ranks)
    return True


def add_at_start(sets: Sequence[ProcessSet], world: "MPI.Intracomm | None") -> None:
    """Adds the sets that were passed to `init`, without making a tensor, which would initialize the
    GPUs. A set that is made from a communicator may have other members on each rank."""
    described = ", ".join("a communicator" if s.mpi_comm else str(s.ranks) for s in sets)
    calls = [Call("init", (("process sets", text),)) for text in _gather_at_start(described)]
    if len(set(calls)) > 1 and (error := find_mismatch(dict(enumerate(calls)), all_eager=False)):
        raise error
    for given in sets:
        if not given.mpi_comm:
            _add(given)
            continue
        from mpi4py import MPI

        places = given.mpi_comm.group.Translate_ranks(None, (world or MPI.COMM_WORLD).group)
        given.ranks = own = sorted(places)
        for ranks in sorted(map(json.loads, set(_gather_at_start(json.dumps(own))))):
            _add(given if ranks == own else ProcessSet(ranks))


def _gather_at_start(note: str) -> list[str]:
    if (world := current.job().communicator) is None:
        return [note]
    if roll_call := world.engine.roll_call:
        with world.ledger.waiting("init"):
            return roll_call.gather(note)
    return world.exchange_json("init", note)


def close(job: current.Job, process_set: RankSet) -> None:
    if communicator := job.sets[process_set]:
        communicator.close()
    del job.sets[process_set]
    process_set.process_set_id = None


def _compare(name: str, ranks: str) -> None:
    current.job().world.exchange(Call(name, (("process sets", ranks),)), b"")


def _add(process_set: ProcessSet) -> None:
    job, ranks = current.job(), process_set.ranks or []
    if not ranks or ranks[0] < 0 or ranks[-1] >= job.topology.size:
        raise ValueError(
            f"The process set {ranks} cannot be made. Give ranks from 0 to {job.topology.size - 1}."
        )
    if any(ranks == other.ranks for other in (global_process_set, *job.sets)):
        raise ValueError(f"The process set {ranks} is a duplicate. Use the one that is there.")
    communicator = None
    if job.engine and len(ranks) > 1 and (engine := job.engine.subset(ranks)):
        communicator = ProcessCommunicator(engine, job.timeout, job.calls_beside)
    taken = {other.process_set_id for other in job.sets}
    process_set.process_set_id = next(n for n in itertools.count(1) if n not in taken)
    job.sets[process_set] = communicator
    if communicator:
        current.adopt(communicator)
        job.timeline.follow(communicator)
