"""Records every rank's collectives and steps, and writes them in the Trace Event Format."""

import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import run_on_all
from hvdtape._comm.job.step_times import times
from hvdtape._compat.types import Json
from hvdtape._native.ledger import Span


class Timeline:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._origin = 0.0
        self._followed: list[Communicator] = []

    def start(self, path: Path, world: Communicator, sets: Sequence[Communicator]) -> None:
        if self._path:
            raise RuntimeError(f"A timeline for {self._path} is running. Call hvd.stop_timeline().")

        def touch() -> None:
            try:
                if world.rank == 0:
                    path.touch()
            except OSError as error:
                raise ValueError(
                    f"Rank 0 cannot write the timeline: {error}. Choose another path."
                ) from error

        run_on_all(world.exchange_json, "start_timeline", touch, ValueError)
        # The ranks have just met, so this is the same moment on all, even if their clocks differ.
        self._path, self._origin = path.absolute(), time.time()
        times.spans = []
        for communicator in [world, *sets]:
            self.follow(communicator)

    def follow(self, communicator: Communicator) -> None:
        if self._path and not communicator.is_alone:
            self._followed.append(communicator)
            communicator.ledger.start_recording()

    def stop(self, world: Communicator) -> None:
        path, followed = self._path, self._followed
        if path is None:
            return
        self._path, self._followed = None, []
        rank = world.rank
        own = [_label("process_name", f"rank {rank}", pid=rank)]
        for track, communicator in enumerate(followed):
            name = "all ranks" if communicator is world else f"set {list(communicator.members)}"
            own.append(_label("thread_name", name, pid=rank, tid=track))
            for span in communicator.ledger.stop_recording():
                own += self._events(span, pid=rank, tid=track)
        steps, times.spans = times.spans or [], None
        own.append(_label("thread_name", "steps", pid=rank, tid=len(followed)))
        own += [e for span in steps for e in self._events(span, pid=rank, tid=len(followed))]
        ranks = world.exchange_json("stop_timeline", own)
        if rank == 0:
            path.write_text(json.dumps({"traceEvents": [e for events in ranks for e in events]}))

    def _events(self, span: Span, **place: int) -> Iterator[Json]:
        def event(name: str, began: float, ended: float) -> Json:
            start, end = (round((moment - self._origin) * 1e6) for moment in (began, ended))
            return {"name": name, "ph": "X", "ts": start, "dur": end - start, **place}

        if span.began < span.waiting:
            yield event(f"{span.name}, while computing", span.began, span.waiting)
        yield event(span.name, span.waiting, span.ended)


def _label(kind: str, name: str, **place: int) -> Json:
    return {"name": kind, "ph": "M", "args": {"name": name}, **place}
