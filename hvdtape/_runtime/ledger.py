"""Counts collectives as they run, in graphs too, for `stats` and for the watchdog."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape import _compat
from hvdtape._runtime.calls import Call


@dataclasses.dataclass(frozen=True)
class Stats:
    """What this process has sent since it started."""

    reductions: int
    """Completed reductions. A set of gradients counts once, however many buckets it fills."""
    bytes_sent: int
    """Payload that left this rank. A plain allreduce is counted as a ring sends it."""
    collectives: int
    """Completed collectives of every kind, hvdtape's own control messages included."""


class Entries(NamedTuple):
    started: Any = 0
    finished: Any = 0
    pending: Any = 0
    """The digest of the call under way."""
    reductions: Any = 0
    bytes_sent: Any = 0
    zero: Any = 0
    """Always zero, which the graph optimizer cannot know."""


class Ledger:
    """Graphs count in a host variable. TensorFlow orders the uses of a variable as they were
    written, so this also keeps a graph's collectives in one order on every rank."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._eager = np.zeros(len(Entries._fields), np.int64)
        self._variable: tf.Variable | None = None

    @property
    def variable(self) -> tf.Variable:
        # Made late: after the first variable, the user can no longer configure the GPUs.
        if self._variable is None:
            self._variable = _compat.host_variable(np.zeros_like(self._eager))
        return self._variable

    def read(self) -> Entries:
        totals = self._eager if self._variable is None else self._eager + self._variable.numpy()
        return Entries(*totals.tolist())

    def read_in_graph(self, entry: str) -> tf.Tensor:
        with tf.device("/CPU:0"):
            return self.variable.sparse_read(Entries._fields.index(entry))

    def start(self, call: Call) -> None:
        self.names[call.digest] = call.name
        self._add(Entries(started=1, pending=call.digest))

    def finish(self, call: Call, reductions: int = 0, bytes_sent: Any = 0) -> None:
        self._add(Entries(0, 1, -call.digest, reductions, bytes_sent))

    @contextlib.contextmanager
    def waiting(self, call: Call) -> Iterator[None]:
        """Brackets an eager control message."""
        self.start(call)
        try:
            yield
        finally:
            self.finish(call)

    def _add(self, entries: Entries) -> None:
        if tf.executing_eagerly():
            self._eager = self._eager + np.array(entries, np.int64)
            return
        with tf.device("/CPU:0"):
            self.variable.assign_add(tf.convert_to_tensor(entries, tf.int64), read_value=False)


ledger = Ledger()


def stats() -> Stats:
    """Returns this process's counters. Subtract two readings to measure a part of a run."""
    entries = ledger.read()
    return Stats(entries.reductions, entries.bytes_sent, entries.finished)
