"""Names a rank that is steadily late. It is the one that never has to wait for the others."""

import statistics
import time

import numpy as np

from hvdtape._comm.headers import Headers
from hvdtape._compat.log import logger
from hvdtape._native.ledger import Ledger

_POLLS_PER_WINDOW, _CALLS_PER_WINDOW, _WINDOWS = 5, 2, 3
_PART_OF_TIME = 0.2


class StragglerCheck:
    def __init__(self, headers: Headers, ledger: Ledger) -> None:
        self._headers, self._ledger, self._members = headers, ledger, headers.members
        self._polls = self._calls = 0
        self._waits, self._since = np.zeros(len(self._members)), time.monotonic()
        self._late_windows = np.zeros(len(self._members), int)
        self._named: set[int] = set()

    def poll(self) -> None:
        """Compares the waiting times that the headers have brought. The watchdog calls this."""
        self._polls += 1
        calls = self._ledger.read().calls_ended
        if self._polls < _POLLS_PER_WINDOW or calls < self._calls + _CALLS_PER_WINDOW:
            return
        waits, now = self._headers.seconds_waited(), time.monotonic()
        parts = (waits - self._waits) / (now - self._since)
        self._polls, self._calls, self._waits, self._since = 0, calls, waits, now
        lateness = statistics.median_high(parts) - parts
        self._late_windows = np.where(lateness > _PART_OF_TIME, self._late_windows + 1, 0)
        for index in set(np.flatnonzero(self._late_windows >= _WINDOWS).tolist()) - self._named:
            self._named.add(index)
            logger.warning(
                "Rank %d is steadily late: the others spend %.0f%% of their time waiting for it. "
                "Check its input pipeline and its device, and see hvd.start_timeline.",
                self._members[index],
                min(lateness[index], 1) * 100,
            )
