"""The ranks of one host, and the segment of memory that they share."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdtape._native.exports import checked
from hvdtape._native.library import load


class Address(NamedTuple):
    """Where to find a segment. It has no name, so other processes open its creator's descriptor."""

    process: int
    descriptor: int
    inode: int

    @classmethod
    def of_new_segment(cls) -> "Address":
        """Creates a segment, which stays empty until a `Group` takes over its descriptor."""
        if (descriptor := load().functions.hvdtape_create_segment()) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(os.getpid(), descriptor, os.fstat(descriptor).st_ino)

    def open(self) -> int:
        path = Path(f"/proc/{self.process}/fd/{self.descriptor}")
        # In another PID namespace, this number would belong to an unrelated process.
        if path.stat().st_ino != self.inode or "memfd:hvdtape" not in str(path.readlink()):
            raise OSError(f"{path} belongs to another process")
        return os.open(path, os.O_RDWR)


class Group:
    def __init__(
        self, descriptor: int, rank: int, members: Sequence[int], silence_limit: float = 0
    ) -> None:
        """Takes over the descriptor. `members` are ranks of the job, and `rank` is an index into
        them. A member that is stopped for `silence_limit` seconds counts as lost, unless that is
        0."""
        self.rank, self.size = rank, len(members)
        self._native, self._member = load().functions, members[rank]
        listed = (ctypes.c_int64 * self.size)(*members)
        self.number = checked(
            self._native.hvdtape_group_open, descriptor, rank, listed, self.size, silence_limit
        )

    def set_interruptible(self, interruptible: bool) -> None:
        """Says whether SIGINT is to end a wait."""
        self._native.hvdtape_group_set_interruptible(self.number, interruptible)

    def leave(self) -> None:
        """Fails the current collective and all later ones, on every member. Any thread may call
        it."""
        reason = f"Rank {self._member} has left the shared memory of its host."
        self._native.hvdtape_group_leave(self.number, reason.encode())

    def close(self) -> None:
        self.leave()
        self._native.hvdtape_group_close(self.number)
