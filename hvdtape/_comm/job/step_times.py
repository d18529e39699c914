"""Measures where the training loops spend their time, and warns if they wait for their input."""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from hvdtape._compat.log import logger
from hvdtape._native.ledger import Span

_WINDOW_SECONDS, _WINDOW_STEPS = 2.0, 10


class StepTimes:
    def __init__(self) -> None:
        self.seconds_waiting_for_data = self.seconds_computing = 0.0
        self.spans: list[Span] | None = None
        """The recorded spans, which are kept only while a timeline runs."""
        self.has_warned = False
        self._waited = 0.0
        self._window = np.zeros(3)
        """The seconds spent on data, the seconds spent in steps, and the number of steps."""

    @contextlib.contextmanager
    def waiting_for_data(self, is_typical: bool) -> Iterator[None]:
        """Times the wait for a batch. That for a pass's first batch is not typical: it fills
        buffers."""
        began = time.time()
        yield
        seconds = self._end("waiting for data", began)
        self.seconds_waiting_for_data += seconds
        self._waited = seconds * is_typical

    @contextlib.contextmanager
    def computing(self, seconds_waited: Callable[[], float], may_warn: bool) -> Iterator[None]:
        """Times a step. `seconds_waited` reads the total time in collectives, which is
        subtracted."""
        began, waited = time.time(), seconds_waited()
        yield
        seconds = self._end("step", began)
        self.seconds_computing += max(seconds - (seconds_waited() - waited), 0)
        if may_warn and not self.has_warned:
            self._judge(seconds)

    def _end(self, name: str, began: float) -> float:
        ended = time.time()
        if self.spans is not None:
            self.spans.append(Span(name, began, began, ended))
        return ended - began

    def _judge(self, step: float) -> None:
        self._window += (self._waited, step, 1)
        self._waited, (data, steps, count) = 0.0, self._window
        if data + steps < _WINDOW_SECONDS or count < _WINDOW_STEPS:
            return
        self._window = np.zeros(3)
        if data > steps:
            self.has_warned = True
            logger.warning(
                "The input bounds this job: it waits for data %.0f%% of the time. Read and parse "
                "in parallel, end the pipeline with prefetch, and give each rank more CPUs.",
                100 * data / (data + steps),
            )


times = StepTimes()
