"""Groups of ranks in host memory, and the segment that those of one host share."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtape._native.exports import checked
from hvdtape._native.library import Raising, load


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


class NativeGroup:
    """Ranks whose collectives the native library runs in host memory. Ops know it by its number."""

    def __init__(self, number: int, rank: int, size: int, leaving: str) -> None:
        """`leaving` is the error of the collectives that `leave` ends."""
        self.number, self.rank, self.size = number, rank, size
        self._native, self._leaving = load().functions, leaving
        self._allgather = Raising(self._native.hvdtape_group_allgather)

    def allgather_short(self, words: np.ndarray) -> np.ndarray:
        """Returns a row of int64 words from each member. This is many times as fast as an op."""
        own, found = words.tobytes(), np.empty((self.size, len(words)), np.int64)
        self._allgather(self.number, own, len(own), found.ctypes.data)
        return found

    def set_interruptible(self, interruptible: bool) -> None:
        """Says whether SIGINT is to end a wait."""
        self._native.hvdtape_group_set_interruptible(self.number, interruptible)

    def leave(self) -> None:
        """Fails the current collective and all later ones. Any thread may call it."""
        self._native.hvdtape_group_leave(self.number, self._leaving.encode())

    def close(self) -> None:
        self.leave()
        self._native.hvdtape_group_close(self.number)


class Group(NativeGroup):
    """The ranks of one host. If one leaves, the collectives of all fail."""

    def __init__(
        self, descriptor: int, rank: int, members: Sequence[int], silence_limit: float = 0
    ) -> None:
        """Takes over the descriptor. `members` are ranks of the job, and `rank` is an index into
        them. A member that is stopped for `silence_limit` seconds counts as lost, unless that is
        0."""
        size, open_group = len(members), load().functions.hvdtape_group_open
        listed = (ctypes.c_int64 * size)(*members)
        number = checked(open_group, descriptor, rank, listed, size, silence_limit)
        leaving = f"Rank {members[rank]} has left the shared memory of its host."
        super().__init__(number, rank, size, leaving)
