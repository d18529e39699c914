"""A worker's place in an elastic job, which lasts for as long as the driver hears from it."""

import contextlib
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, NoReturn

from hvdtape._comm.engines import rendezvous
from hvdtape._comm.engines.horovod import silence_limit, stop_horovod
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._compat.log import logger


class Status(NamedTuple):
    """The driver's answer to a heartbeat."""

    is_member: bool = True
    reasons: Mapping[str, str] = {}
    """Why each worker that has left did so."""
    is_latecomer: bool = False
    """Whether the job was under way when this worker started."""
    hosts_changed: bool = False
    is_broken: bool = False
    """Whether a worker has failed, or given up on the others, since they last met."""
    least_workers: int = 1
    waiting: Sequence[int] = ()
    """The ranks that are left, while they are too few to go on."""


def leave(reason: str, status: int = os.EX_TEMPFAIL) -> NoReturn:
    """Ends this worker at once. Only the status 1 would make the driver end the others too."""
    logger.warning("This worker leaves the job: %s.", reason)
    sys.stdout.flush()
    os._exit(status)


class Membership:
    def __init__(self, timeout: float) -> None:
        self.worker = f"{os.environ['HOROVOD_HOSTNAME']}:{os.environ['HOROVOD_LOCAL_RANK']}"
        self.status = Status()
        self._limit = silence_limit(timeout)
        self._expires = math.inf
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._beat(self._limit)
        self.holds_state = not self.status.is_latecomer
        threading.Thread(target=self._keep_up, name="hvdtape-heartbeat", daemon=True).start()

    def join(
        self, start: Callable[[], ProcessEngine], meanwhile: Callable[[], None] = lambda: None
    ) -> ProcessEngine:
        """Meets the other workers, and retries if one is lost. The meeting runs in another thread,
        while this one calls `meanwhile`."""

        def attempt(result: Future[ProcessEngine]) -> None:
            try:
                result.set_result(start())
            except Exception as error:
                result.set_exception(error)

        while True:
            result: Future[ProcessEngine] = Future()
            thread = threading.Thread(target=attempt, args=[result], daemon=True)
            thread.start()
            while thread.is_alive():
                thread.join(0.05)
                meanwhile()
            self._renew()
            if not isinstance(result.exception(), ValueError):
                return result.result()
            stop_horovod()  # A worker was lost while they met.

    def has_lost_a_worker(self) -> bool:
        return self.status.is_broken

    def require_place(self) -> None:
        """Exits if the driver has not heard from this worker in time. The driver waits a little
        longer, so a worker always stops before it is replaced."""
        if time.monotonic() > self._expires:
            leave(f"the driver has not heard from it for {self._limit} s, and goes on without it")

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._beat(math.inf)

    def _keep_up(self) -> None:
        # The driver answers about a hundred heartbeats a second, however large the job.
        period = min(self._limit / 5, max(0.5, int(os.environ["HOROVOD_SIZE"]) / 100))
        while not self._stopped.wait(period):
            self._renew()

    def _renew(self) -> None:
        self.require_place()
        with contextlib.suppress(OSError):
            self._beat(self._limit)

    def _beat(self, seconds: float) -> None:
        with self._lock:
            seconds = math.inf if self._stopped.is_set() else seconds
            sent, path = time.monotonic(), f"/heartbeat/{self.worker}:{seconds + 1}"
            answer = rendezvous.request("GET", path, timeout=self._limit / 5)
            self.require_place()
            self.status, self._expires = Status(**json.loads(answer)), sent + seconds
        if not self.status.is_member:
            leave(self.status.reasons.get(self.worker, "a worker on its host failed"))
