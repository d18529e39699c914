"""The ranks of one host, and the segment of memory that they share."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdtape._native.exports import checked
from hvdtape._native.library import load


class Address(NamedTuple):
    """A segment has no name. Other processes of its user reach it through its maker's."""

    process: int
    descriptor: int
    inode: int

    @classmethod
    def of_new_segment(cls) -> "Address":
        """It is empty until a `Group` takes over the descriptor."""
        if (descriptor := load().functions.hvdtape_create_segment()) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(os.getpid(), descriptor, os.fstat(descriptor).st_ino)

    def open(self) -> int:
        path = Path(f"/proc/{self.process}/fd/{self.descriptor}")
        # In another namespace of processes, the number would be a stranger's.
        if path.stat().st_ino != self.inode or "memfd:hvdtape" not in str(path.readlink()):
            raise OSError(f"{path} belongs to another process")
        return os.open(path, os.O_RDWR)


class Group:
    def __init__(
        self, descriptor: int, rank: int, members: Sequence[int], silence_limit: float = 0
    ) -> None:
        """Takes over the descriptor. `members` are ranks of the job, and `rank` is a place among
        them. Unless `silence_limit` is 0, a member that is stopped for so long counts as lost."""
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
        """For any thread. Ends the collective under way and all later ones, on every member."""
        reason = f"Rank {self._member} has left the shared memory of its host."
        self._native.hvdtape_group_leave(self.number, reason.encode())

    def close(self) -> None:
        self.leave()
        self._native.hvdtape_group_close(self.number)
