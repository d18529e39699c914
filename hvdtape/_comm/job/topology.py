"""Who is in the job."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._comm.job.process_sets import global_process_set
from hvdtape._compat.errors import bad_argument
from hvdtape._compat.placement import on_host

_NOT_INITIALIZED, _UNKNOWN_SET = -1, -3  # Horovod's codes.


def backend() -> str:
    """Returns the engine between processes: "horovod", "mpi", or "single" without a launcher.

    Examples:
        >>> hvd.backend()
        'mpi'
    """
    return current.job().backend


def rank() -> int:
    """Returns this process's number, from 0 to `size() - 1`.

    Examples:
        >>> hvd.allgather_object(hvd.rank())
        [0, 1]
    """
    return current.job().topology.rank


def size() -> int:
    """Returns the number of processes that the launcher started.

    The replicas and workers of a `tf.distribute` strategy do not count.

    Examples:
        >>> hvd.size()
        2
    """
    return current.job().topology.size


def local_rank() -> int:
    """Returns this process's number among those on its host.

    Examples:
        >>> hvd.allgather_object(hvd.local_rank())
        [0, 1]
    """
    return current.job().topology.local_rank


def local_size() -> int:
    """Returns the number of processes on this host.

    Examples:
        >>> hvd.local_size()
        2
    """
    return current.job().topology.local_size


def cross_rank() -> int:
    """Returns this process's number among those with its `local_rank`; usually its host's.

    Examples:
        >>> hvd.allgather_object(hvd.cross_rank())
        [0, 0]
    """
    return current.job().topology.cross_rank


def cross_size() -> int:
    """Returns the number of processes with this `local_rank`; usually the number of hosts.

    Examples:
        >>> hvd.cross_size()
        1
    """
    return current.job().topology.cross_size


def is_homogeneous() -> bool:
    """Returns whether every host runs the same number of ranks.

    Examples:
        >>> hvd.is_homogeneous()
        True
    """
    return bool(current.job().topology.is_homogeneous)


@tf.autograph.experimental.do_not_convert
def rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `rank()` as an int32 scalar, which a graph reads when it runs.

    Args:
        name: The name of the operation in a graph.

    Examples:
        >>> print(hvd.allgather(hvd.rank_op()).numpy())
        [0 1]
    """
    return _at_run_time(rank, name)


@tf.autograph.experimental.do_not_convert
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_rank()` as an int32 scalar, which a graph reads when it runs.

    Args:
        name: The name of the operation in a graph.

    Examples:
        >>> print(hvd.allgather(hvd.local_rank_op()).numpy())
        [0 1]
    """
    return _at_run_time(local_rank, name)


@tf.autograph.experimental.do_not_convert
def local_size_op(name: str | None = None) -> tf.Tensor:
    """Returns `local_size()` as an int32 scalar, which a graph reads when it runs.

    Args:
        name: The name of the operation in a graph.

    Examples:
        >>> int(hvd.local_size_op())
        2
    """
    return _at_run_time(local_size, name)


@tf.autograph.experimental.do_not_convert
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Returns the size of the job or of a process set, which a graph reads when it runs.

    Args:
        process_set_id: The set's `process_set_id`. The whole job has 0.
        name: The name of the operation in a graph.

    Examples:
        >>> int(hvd.size_op())
        2
    """

    def read() -> int:
        if (ranks := _ranks_of(process_set_id)) is None:
            raise bad_argument(f"No process set has the id {process_set_id}. Add it first.")
        return len(ranks)

    return _at_run_time(read, name)


@tf.autograph.experimental.do_not_convert
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Says whether a process set holds this rank. A graph reads that when it runs.

    Args:
        process_set_id: The set's `process_set_id`. The whole job has 0.
        name: The name of the operation in a graph.

    Returns:
        An int32 scalar: 1 or 0, or -1 before `init`, or -3 if there is no such set.

    Examples:
        >>> int(hvd.process_set_included_op())
        1
    """

    def read() -> int:
        if not current.is_initialized():
            return _NOT_INITIALIZED
        ranks = _ranks_of(process_set_id)
        return _UNKNOWN_SET if ranks is None else int(rank() in ranks)

    return _at_run_time(read, name)


def _ranks_of(process_set_id: int) -> list[int] | None:
    known = (global_process_set, *current.job().sets)
    return next((found.ranks for found in known if found.process_set_id == process_set_id), None)


def _at_run_time(read: Callable[[], int], name: str | None) -> tf.Tensor:
    if tf.executing_eagerly():
        return tf.constant(read(), tf.int32)
    with on_host():
        value = tf.numpy_function(lambda: np.int32(read()), [], tf.int32, name=name)
        return tf.ensure_shape(value, [])
