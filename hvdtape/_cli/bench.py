"""Measure this cluster's allreduce with each engine and compression. Run it under a launcher."""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from hvdtape._engines.launcher import GLOO, find_launcher, horovod_is_installed

_WORTHWHILE = 1.1  # A smaller gain is within the noise, and not worth a lossy format.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--megabytes", type=_positive, default=100, help="of float32 gradients")
    parser.add_argument("--repeats", type=_positive, default=9, help="timings of each case")
    parser.add_argument("--backend", choices=["horovod", "mpi"], help="measure only this engine")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    launcher = find_launcher()
    if launcher is None or launcher.size == 1:
        print("This needs several ranks. Run: horovodrun -np 2 hvdtape bench", file=sys.stderr)
        return 2
    import hvdtape as hvd

    backends = ["horovod"] * horovod_is_installed() + ["mpi"] * (launcher.name != GLOO)
    if arguments.backend:
        backends = [arguments.backend]
    elif len(backends) > 1:
        # If Horovod started MPI it would also end it, and MPI cannot start twice.
        from mpi4py import MPI  # noqa: F401
    seconds = {}
    for backend in backends:
        hvd.init(backend)
        rank, size = hvd.rank(), hvd.size()
        seconds[backend] = _measure(arguments.megabytes, arguments.repeats)
        hvd.shutdown()
    if rank == 0:
        result = {"ranks": size, "megabytes": arguments.megabytes, "seconds": seconds}
        print(json.dumps(result) if arguments.json else _table(seconds, size, arguments.megabytes))
    return 0


def _measure(megabytes: int, repeats: int) -> dict[str, float]:
    import tensorflow as tf

    import hvdtape as hvd
    from hvdtape._compression import NAMES

    sizes = [1_000_000] * (megabytes // 4) + [250_000] * (megabytes % 4)
    tensors = [tf.random.normal([size]) for size in sizes]
    steps = {
        name: tf.function(functools.partial(hvd.grouped_allreduce, compression=name))
        for name in NAMES
    }

    def timed(step: Callable[..., Any]) -> float:
        hvd.barrier()
        began = time.perf_counter()
        step(tensors)
        tf.test.experimental.sync_devices()
        return float(hvd.allreduce(time.perf_counter() - began, op=hvd.Max))

    rounds = [{name: timed(step) for name, step in steps.items()} for _ in range(repeats + 2)]
    return {name: statistics.median(times[name] for times in rounds[2:]) for name in steps}


def _table(seconds: dict[str, dict[str, float]], ranks: int, megabytes: int) -> str:
    lines = [
        f"{megabytes} MB of float32 gradients on {ranks} ranks",
        f"{'engine':<9}{'compression':<13}{'ms':>9}{'gradient MB/s':>15}{'speed-up':>10}",
    ]
    for backend, times in seconds.items():
        lines += [
            f"{backend:<9}{name:<13}{time * 1e3:>9.1f}{megabytes / time:>15.0f}"
            f"{times['none'] / time:>10.2f}"
            for name, time in times.items()
        ]
    for backend, times in seconds.items():
        paying = [name for name in times if times["none"] / times[name] >= _WORTHWHILE]
        if paying:
            verdict = (
                f"{', '.join(paying)} pay here; {min(paying, key=times.__getitem__)} is fastest"
            )
        else:
            verdict = "compression does not pay on this link; use compression='none'"
        lines.append(f"With {backend}: {verdict}.")
    return "\n".join(lines)
