"""Counts what a communicator has sent, for `stats`."""

import dataclasses

import numpy as np
import tensorflow as tf

from hvdtape._placement import on_host
from hvdtape._runtime.host import HostVariable
from hvdtape._runtime.stopwatch import Stopwatch


@dataclasses.dataclass(frozen=True)
class Stats:
    """What this process has sent since it started."""

    reductions: int
    """Completed reductions. A set of gradients counts once, however many buckets it fills."""
    bytes_sent: int
    """Payload that left this rank. A plain allreduce is counted as a ring sends it."""
    collectives: int
    """Completed collectives of every kind, hvdtape's own control messages included."""
    seconds_waiting: float = 0.0
    """Time on the host, from when a collective had all its inputs until it ended."""


class Counters:
    """`read` gives the first three fields of `Stats`."""

    def __init__(self) -> None:
        self.stopwatch = Stopwatch()
        self._eager = np.zeros(3, np.int64)
        self._in_graphs = HostVariable(np.zeros(3, np.int64))

    def read(self) -> np.ndarray:
        return self._eager + self._in_graphs.read()

    def count_call(self, is_reduction: bool = False, bytes_sent: int | tf.Tensor = 0) -> None:
        increments = [int(is_reduction), bytes_sent, 1]
        if tf.executing_eagerly():
            self._eager = self._eager + np.array(increments, np.int64)
            return
        with on_host():
            increments = tf.convert_to_tensor(increments, tf.int64)
            self._in_graphs.in_graph.assign_add(increments, read_value=False)

    def calls(self) -> tf.Tensor:
        """A number that grows from one call to the next."""
        if tf.executing_eagerly():
            return tf.constant(self.read()[2])
        with on_host():
            return self._in_graphs.in_graph[2]
