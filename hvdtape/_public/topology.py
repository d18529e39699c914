"""Who is in the job."""

from hvdtape._job import current


def backend() -> str:
    """The engine between processes: "horovod", "mpi", or "single" without a launcher."""
    return current.job().backend


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return current.job().topology.rank


def size() -> int:
    """The number of processes that the launcher started."""
    return current.job().topology.size


def local_rank() -> int:
    """This process's number among those on its host."""
    return current.job().topology.local_rank


def local_size() -> int:
    """The number of processes on this host."""
    return current.job().topology.local_size


def cross_rank() -> int:
    """This process's number among those with its `local_rank`; usually its host's number."""
    return current.job().topology.cross_rank


def cross_size() -> int:
    """The number of processes with this `local_rank`; usually the number of hosts."""
    return current.job().topology.cross_size


def is_homogeneous() -> bool:
    """Whether every host runs the same number of ranks."""
    return bool(current.job().topology.is_homogeneous)
