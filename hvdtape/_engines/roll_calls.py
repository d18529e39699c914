"""Ways to take the roll call of a stalled job. They use only what the launcher already opened."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hvdtape._engines.rendezvous import request

if TYPE_CHECKING:
    from mpi4py import MPI

# Open MPI makes a group's communicator with ordinary messages of tag 0 on its parent. If notes
# could match those, each would take the other's messages.
_NOTE_TAG = 1


def split(world: "MPI.Intracomm", ranks: Sequence[int]) -> "MPI.Intracomm | None":
    """Only those among `ranks` take part, and they get a communicator in that order."""
    return world.Create_group(world.group.Incl(list(ranks))) if world.rank in ranks else None


class MpiRollCall:
    """Point-to-point messages on a communicator of their own."""

    def __init__(self, communicator: "MPI.Intracomm") -> None:
        self._communicator = communicator
        self._positions: dict[int, int] = {}
        self._sends: list[MPI.Request] = []

    @classmethod
    def open(cls, world: "MPI.Intracomm | None") -> "MpiRollCall | None":
        """A roll call, unless this MPI cannot be called from a second thread."""
        from mpi4py import MPI

        if MPI.Is_initialized() and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            return cls((world or MPI.COMM_WORLD).Dup())
        return None

    def subset(self, ranks: Sequence[int]) -> "MpiRollCall | None":
        part = split(self._communicator, ranks)
        return MpiRollCall(part) if part else None

    def post(self, position: int) -> None:
        note = np.array([self._communicator.rank, position], np.int64)
        self._sends = [send for send in self._sends if not send.Test()]
        for rank in range(self._communicator.size):
            self._sends.append(self._communicator.Isend(note, rank, _NOTE_TAG))

    def read(self) -> dict[int, int]:
        note = np.empty(2, np.int64)
        # One probe may only move a message along, so a single miss does not mean there is none.
        for _ in range(100 * self._communicator.size):
            if self._communicator.Iprobe(tag=_NOTE_TAG):
                self._communicator.Recv(note, tag=_NOTE_TAG)
                self._positions[int(note[0])] = int(note[1])
        return dict(self._positions)


class RendezvousRollCall:
    """Values in the store of `horovodrun --gloo`."""

    def __init__(self, rank: int, size: int, scope: str = "hvdtape") -> None:
        self._rank = rank
        self._size = size
        self._scope = scope
        self._subsets = 0

    def subset(self, ranks: Sequence[int]) -> "RendezvousRollCall | None":
        self._subsets += 1
        if self._rank not in ranks:
            return None
        scope = f"{self._scope}_{self._subsets}"
        return RendezvousRollCall(ranks.index(self._rank), len(ranks), scope)

    def post(self, position: int) -> None:
        with contextlib.suppress(OSError):
            request("PUT", f"/{self._scope}/{self._rank}", str(position))

    def read(self) -> dict[int, int]:
        positions = {}
        with contextlib.suppress(OSError):  # Behind a cut link, no rank can be heard from.
            for rank in range(self._size):
                if note := request("GET", f"/{self._scope}/{rank}"):
                    positions[rank] = int(note)
        return positions
