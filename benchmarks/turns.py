"""Times contenders in turns, in the same processes, and checks their results first."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.engines.horovod import tuning
from hvdtape._comm.locality import expects_shared_memory_alone

ALONE = "no communication"
Step = Callable[[], object]
Samples = dict[str, list[float]]


@contextlib.contextmanager
def turn_of(contender: str) -> Iterator[None]:
    """Horovod's own contenders get a Horovod with its own cycle time. Beside the MPI engine it
    has its own fusion too, which it cannot get back once hvdtape has started it.

    Its thread polls even when idle, so it runs only in the turns of those that have started it.
    """
    is_theirs = contender.startswith("Horovod")
    is_ours = hvd.backend() == "horovod"
    if not is_theirs and not (is_ours and contender.startswith(ALONE)):
        yield
        return
    import horovod.tensorflow as horovod

    if is_ours:
        horovod.shutdown()
    if is_theirs:
        with mock.patch.dict(os.environ, tuning(False, False) if is_ours else {}):
            horovod.init()
    yield
    if is_theirs:
        horovod.shutdown()
    if is_ours:
        with mock.patch.dict(os.environ, tuning(expects_shared_memory_alone(), False)):
            horovod.init()


def in_turns(steps: dict[str, Step], rounds: int, calls: int = 1) -> Samples:
    """Milliseconds per call on the slowest rank. Each turn starts with two untimed calls."""
    times: Samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            with turn_of(name):
                step(), step()
                _barrier()
                began = time.perf_counter()
                for _ in range(calls):
                    step()
                elapsed = (time.perf_counter() - began) / calls * 1e3
            times[name].append(max(hvd.allgather_object(elapsed)))
    return times


def _barrier() -> None:
    """Not through Horovod where that can be avoided, since it may be stopped."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
    else:
        hvd.barrier()


def check(name: str, found: Sequence, expected: Sequence, tolerance: float) -> None:
    for value, wanted in zip(found, expected, strict=True):
        error = np.linalg.norm(tf.convert_to_tensor(value) - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:
            raise SystemExit(f"{name} gives a wrong result: relative error {error}")
