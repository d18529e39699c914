"""Gives each library a launch of its own, and times the launches in turns.

A launch sets up its steps, and then runs one whenever it is asked to. Between its turns it is
stopped, because Horovod's thread polls even when it is idle.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any

import numpy as np

Turn = Callable[[], float]
"""Runs some steps, and returns the milliseconds that one has taken."""
Samples = dict[str, list[float]]
Results = Mapping[str, Turn | list[float]]
"""A list holds figures that the launch has measured by itself."""

_RANKS = (("HOROVOD_RANK", "HOROVOD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
RANK, SIZE = next(
    (
        (int(os.environ[rank]), int(os.environ[size]))
        for rank, size in (*_RANKS, ("RANK", "WORLD_SIZE"))
        if rank in os.environ
    ),
    (0, 1),
)
LIBRARY = os.environ.get("BENCHMARK_LIBRARY", "")


def timed(step: Callable[[], object], calls: int) -> Turn:
    """Each turn starts with untimed calls, which also bring the ranks in step."""

    def turn() -> float:
        for _ in range(min(calls, 2)):
            step()
        began = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - began) / calls * 1e3

    return turn


def check(name: str, found: Sequence, expected: Sequence, tolerance: float) -> None:
    for value, wanted in zip(found, expected, strict=True):
        error = np.linalg.norm(np.asarray(value) - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:
            raise SystemExit(f"{LIBRARY}, {name} gives a wrong result: relative error {error}")


def serve(cases: Sequence[Callable[..., Results]]) -> None:
    """A rank's main function. Its arguments are the socket, a case's name and its options."""
    address, name, options = sys.argv[1:]
    results = {case.__name__: case for case in cases}[name](**json.loads(options))
    turns = {name: found for name, found in results.items() if callable(found)}
    for turn in turns.values():
        turn()
    with connection.Client(address) as driver:
        figures = {name: [] if name in turns else found for name, found in results.items()}
        driver.send((os.getpid(), list(turns), figures))
        while (name := driver.recv()) is not None:
            driver.send(turns[name]())


class Launch:
    def __init__(self, ranks: list[connection.Connection], may_stop: bool) -> None:
        self._ranks = ranks
        pids, turns, figures = zip(*(rank.recv() for rank in ranks), strict=True)
        self._stopped, self._turns = pids * may_stop, turns[0]
        self.samples: Samples = {
            name: np.max([own[name] for own in figures], axis=0).tolist() for name in figures[0]
        }
        self.signal(signal.SIGSTOP)

    def take_turns(self) -> None:
        self.signal(signal.SIGCONT)
        for name in self._turns:
            self.tell(name)
            self.samples[name].append(max(rank.recv() for rank in self._ranks))
        self.signal(signal.SIGSTOP)

    def tell(self, name: str | None) -> None:
        for rank in self._ranks:
            rank.send(name)

    def signal(self, number: int) -> None:
        for pid in self._stopped:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@contextlib.contextmanager
def launched(
    command: Sequence[str | Path], variables: dict[str, str], ranks: int, case: str, options: Any
) -> Iterator[Launch]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(connection.Listener(str(folder / "socket"), backlog=ranks))
        job = subprocess.Popen(
            [*command, listener.address, case, json.dumps(options)],
            env=os.environ | variables,
            stdout=stack.enter_context((folder / "log").open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(job.wait)
        stack.callback(job.terminate)
        try:
            # JAX would take a stopped rank for lost.
            launch = Launch(
                [_accept(listener, job) for _ in range(ranks)], "JAX" not in str(variables)
            )
            stack.callback(launch.signal, signal.SIGCONT)
            yield launch
        except (EOFError, ConnectionError):
            print(
                f"The log of {variables}:\n{(folder / 'log').read_text()[-3000:]}", file=sys.stderr
            )
            raise
        launch.signal(signal.SIGCONT)
        launch.tell(None)
        job.wait(120)


def _accept(listener: connection.Listener, job: subprocess.Popen) -> connection.Connection:
    while not connection.wait([listener._listener._socket], 0.2):
        if job.poll() is not None:
            raise EOFError("The launch has ended before its first turn.")
    return listener.accept()
