"""Ways to find out which ranks of a stalled job are missing. They open no port of their own."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hvdtape._comm.engines.rendezvous import request

if TYPE_CHECKING:
    from mpi4py import MPI

# A probe may only advance MPI's progress engine, so one miss does not mean that nothing came.
_PROBES = 20


class MpiRollCall:
    """A gossip protocol on its own communicator. A rank sends all that it knows to the ranks at a
    distance of a power of two, so news takes few hops, and gets around a stopped rank."""

    def __init__(self, communicator: "MPI.Intracomm") -> None:
        self._communicator = communicator
        rank, size = communicator.rank, communicator.size
        distances = [sign * 2**power for power in range(size.bit_length()) for sign in (1, -1)]
        self._neighbours = {(rank + distance) % size for distance in distances} - {rank}
        self._table = np.zeros((size, 2), np.int64)
        """For each rank, how often it has posted, and its last position."""
        self._has_news = self._is_closed = False
        self._sends: list[MPI.Request] = []
        self._receipts: list[tuple[MPI.Request, np.ndarray]] = []
        self._lock = threading.Lock()

    def post(self, position: int) -> bool:
        with self._lock:
            if not self._is_closed:
                own = self._table[self._communicator.rank]
                own[:], self._has_news = (own[0] + 1, position), True
        self.relay()
        return True

    def read(self) -> dict[int, int] | None:
        self.relay()
        ranks = np.flatnonzero(self._table[:, 0])
        return dict(zip(ranks.tolist(), self._table[ranks, 1].tolist(), strict=True))

    def relay(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._receive()
            self._sends = [send for send in self._sends if not send.Test()]
            if self._has_news:
                self._has_news, table, send = False, self._table.copy(), self._communicator.Isend
                self._sends += [send(table, rank) for rank in self._neighbours]

    def gather(self, note: str) -> list[str]:
        own, lengths = note.encode(), np.empty(self._communicator.size, np.int64)
        self._communicator.Allgather(np.array([len(own)], np.int64), lengths)
        joined = np.empty(lengths.sum(), np.uint8)
        self._communicator.Allgatherv(own, [joined, lengths])
        return [part.tobytes().decode() for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._communicator.Free()

    def _receive(self) -> None:
        """Takes in the tables that have come. It never blocks, since a sender may have stopped
        halfway."""
        misses = 0
        while misses < _PROBES:
            if message := self._communicator.Improbe():
                table = np.empty_like(self._table)
                self._receipts.append((message.Irecv(table), table))
            else:
                misses += 1
        receipts, self._receipts = self._receipts, []
        for receipt, table in receipts:
            if not receipt.Test():
                self._receipts.append((receipt, table))
            elif (is_newer := table[:, 0] > self._table[:, 0]).any():
                self._table[is_newer], self._has_news = table[is_newer], True


class RendezvousRollCall:
    """A roll call through the store of `horovodrun --gloo`, which returns all values in one
    answer."""

    def __init__(self, rank: int, size: int, scope: str = "hvdtape") -> None:
        self._rank = rank
        self._size = size
        self._scope = scope
        self._scopes = 0

    def subset(self, ranks: Sequence[int]) -> "RendezvousRollCall | None":
        scope = self._new_scope()
        if self._rank not in ranks:
            return None
        return RendezvousRollCall(ranks.index(self._rank), len(ranks), scope)

    def post(self, position: int) -> bool:
        with contextlib.suppress(OSError):
            request("PUT", f"/{self._scope}/{self._rank}", str(position))
            return True
        return False

    def read(self) -> dict[int, int] | None:
        with contextlib.suppress(OSError):
            posted = json.loads(request("GET", f"/{self._scope}/*"))
            return {int(rank): int(position) for rank, position in posted.items()}
        return None

    def relay(self) -> None:
        pass

    def gather(self, note: str) -> list[str]:
        scope = self._new_scope()
        request("PUT", f"/{scope}/{self._rank}", note)
        while len(notes := json.loads(request("GET", f"/{scope}/*"))) < self._size:
            time.sleep(max(0.02, self._size / 500))
        return [notes[str(rank)] for rank in range(self._size)]

    def close(self) -> None:
        pass

    def _new_scope(self) -> str:
        self._scopes += 1
        return f"{self._scope}_{self._scopes}"
