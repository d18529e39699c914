"""Keeps two jobs from writing backups to one folder, on storage that has no locks.

The job that holds the folder keeps an empty file in it, and gives that a new name every few
seconds. A name that stays the same is that of a job that has died.
"""

import contextlib
import hashlib
import os
import re
import socket
import threading
import time
from pathlib import Path

from hvdtape._recovery.backups.storage import FAILURES, BackupError, Folder

RENEWAL_SECONDS, LAPSE_SECONDS = 2.0, 10.0
_NAME = re.compile(r"(?P<owner>claim-\d+-(?P<host>\w+)-(?P<pid>\d+))-\d+")


class Claim:
    def __init__(self, folder: Folder, patience: float = 0) -> None:
        """Raises if another job still holds the folder after `patience` seconds."""
        self._folder, self._lock, self._released = folder, threading.Lock(), threading.Event()
        self._owner, self._renewals = f"claim-{time.time_ns():020}-{_host()}-{os.getpid()}", 0
        self._pid = os.getpid()
        folder.make()
        folder.touch(self._name)
        threading.Thread(target=self._renew, name="hvdtape-claim", daemon=True).start()
        try:
            self._outlast_others(time.monotonic() + patience)
        except BaseException:
            self.release()
            raise

    def require_held(self) -> None:
        with self._lock:
            if self._name not in self._folder.names():
                raise BackupError(
                    f"This job has lost its claim on {self._folder.path}: another job has taken "
                    "that folder over, or it was emptied. Give each job a folder of its own."
                )

    def release(self) -> None:
        if os.getpid() == self._pid:  # A data loader's forked worker does not own the claim.
            self._released.set()
            with self._lock, contextlib.suppress(*FAILURES):
                self._folder.remove(self._name)

    @property
    def _name(self) -> str:
        return f"{self._owner}-{self._renewals}"

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with self._lock, contextlib.suppress(*FAILURES):  # The next attempt may succeed.
                if self._released.is_set() or (old := self._name) not in self._folder.names():
                    return
                self._folder.touch(f"{self._owner}-{self._renewals + 1}")
                self._renewals += 1
                self._folder.remove(old)

    def _outlast_others(self, deadline: float) -> None:
        """Waits until other claims have lapsed, or raises. Of two that start together, the later
        yields."""
        began, first = time.monotonic(), None
        while others := self._others():
            first = first or set(others)
            renewed = [others[name] for name in others.keys() - first]
            has_lapsed = time.monotonic() - began > LAPSE_SECONDS
            if renewed and time.monotonic() < deadline:
                began, first = time.monotonic(), set(others)
            elif renewed and (has_lapsed or min(renewed) < self._owner):
                raise BackupError(
                    f"Another job is writing backups to {self._folder.path}. Give each job a "
                    "folder of its own, or stop the other one first."
                )
            elif has_lapsed:
                for name in others:
                    self._folder.remove(name)
                return
            time.sleep(RENEWAL_SECONDS / 10)

    def _others(self) -> dict[str, str]:
        """Returns the other claims' owners by file name. It deletes those whose process has
        ended."""
        found = {}
        for match in filter(None, map(_NAME.fullmatch, self._folder.names())):
            if match["owner"] == self._owner:
                continue
            if match["host"] == _host() and not _is_another_process(int(match["pid"])):
                self._folder.remove(match[0])
            else:
                found[match[0]] = match["owner"]
        return found


def _host() -> str:
    """Identifies the host and its PID namespace, since containers may share a host name."""
    identity = f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _is_another_process(pid: int) -> bool:
    """Whether another process has this PID. Within one process, as in a notebook, the newer claim
    wins."""
    return pid != os.getpid() and Path(f"/proc/{pid}").exists()
