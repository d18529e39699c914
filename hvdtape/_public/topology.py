"""Who is in the job."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hvdtape._errors import bad_argument
from hvdtape._job import current
from hvdtape._job.process_sets import global_process_set
from hvdtape._placement import on_host

_NOT_INITIALIZED, _UNKNOWN_SET = -1, -3  # Horovod's codes.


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


@tf.autograph.experimental.do_not_convert
def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()` as an int32 scalar. A graph reads it when it runs, and not when it is traced."""
    return _at_run_time(rank, name)


@tf.autograph.experimental.do_not_convert
def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()`, read at run time."""
    return _at_run_time(local_rank, name)


@tf.autograph.experimental.do_not_convert
def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()`, read at run time."""
    return _at_run_time(local_size, name)


@tf.autograph.experimental.do_not_convert
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The size of the job or of a process set, read at run time."""

    def read() -> int:
        if (ranks := _ranks_of(process_set_id)) is None:
            raise bad_argument(f"No process set has the id {process_set_id}. Add it first.")
        return len(ranks)

    return _at_run_time(read, name)


@tf.autograph.experimental.do_not_convert
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if the set holds this rank, else 0, read at run time. -1 before `init`; -3 for no set."""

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
