"""Times contenders in turns, in the same processes, and checks their results first."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np
import tensorflow as tf

import hvdtape as hvd

Step = Callable[[], object]
Samples = dict[str, list[float]]


@contextlib.contextmanager
def turn_of(contender: str) -> Iterator[None]:
    """Horovod's own contenders get a Horovod with its own defaults.

    Its thread polls even when idle, so beside the MPI engine it runs only in their turns.
    """
    if not contender.startswith("Horovod"):
        yield
        return
    import horovod.tensorflow as horovod

    is_ours = hvd.backend() == "horovod"
    if is_ours:
        horovod.shutdown()
    horovod.init()
    yield
    horovod.shutdown()
    if is_ours:
        with mock.patch.dict(os.environ, HOROVOD_FUSION_THRESHOLD="0"):
            horovod.init()


def in_turns(steps: dict[str, Step], rounds: int, calls: int = 1) -> Samples:
    """Milliseconds per call on the slowest rank. Each turn starts with two untimed calls."""
    times: Samples = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            with turn_of(name):
                step(), step()
                hvd.barrier()
                began = time.perf_counter()
                for _ in range(calls):
                    step()
                elapsed = (time.perf_counter() - began) / calls * 1e3
            times[name].append(max(hvd.allgather_object(elapsed)))
    return times


def check(name: str, found: Sequence, expected: Sequence, tolerance: float) -> None:
    for value, wanted in zip(found, expected, strict=True):
        error = np.linalg.norm(tf.convert_to_tensor(value) - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:
            raise SystemExit(f"{name} gives a wrong result: relative error {error}")
