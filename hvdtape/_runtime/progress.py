"""Tells the watchdog how many calls this rank has begun, and whether it waits in the last."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._placement import HOST, on_host
from hvdtape._runtime.host import HostVariable
from hvdtape._runtime.stopwatch import Stopwatch

_PROBE_SECONDS = 0.1


class Position(NamedTuple):
    begun: int = 0
    waiting_in: str | None = None


class Progress:
    """A call in a graph holds a lock. However its step ends, TensorFlow then releases it, whereas
    an op that marked the end would be skipped after an error."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self._in_python = Position()
        self._names: list[str] = []
        self._begun_in_graphs = HostVariable(np.array(0, np.int64))
        self._name_index = HostVariable(np.array(0, np.int64))
        self._last_seen = self._last_ended = 0
        self._probe: threading.Thread | None = None

    @contextlib.contextmanager
    def waiting(self, name: str, begins: bool = True) -> Iterator[None]:
        """Brackets a call in Python or, unless it `begins`, one more of its messages."""
        self._in_python = Position(self._in_python.begun + begins, name)
        began = time.time()
        try:
            yield
        finally:
            self.stopwatch.add(name, began, time.time())
            self._in_python = Position(self._in_python.begun)

    def begin_in_graph(self, name: str) -> tf.Tensor:
        """Returns the lock, for `end_in_graph`."""
        if name not in self._names:
            self._names.append(name)
        with on_host():
            self._name_index.in_graph.assign(self._names.index(name), read_value=False)
            self._begun_in_graphs.in_graph.assign_add(1, read_value=False)
            return tf.raw_ops.MutexLock(mutex=self._mutex)

    def end_in_graph(self, lock: tf.Tensor) -> tf.Operation:
        with on_host():
            return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)

    def read(self) -> Position:
        """For the watchdog's thread. It reads host memory only, and never blocks for long."""
        in_python, in_graphs = self._in_python, int(self._begun_in_graphs.read())
        waiting_in = in_python.waiting_in
        may_wait = waiting_in is None and in_graphs == self._last_seen != self._last_ended
        if may_wait and self._is_locked(in_graphs):
            waiting_in = self._names[int(self._name_index.read())]
        self._last_seen = in_graphs
        return Position(in_python.begun + in_graphs, waiting_in)

    @functools.cached_property
    def _mutex(self) -> tf.Tensor:
        with tf.init_scope(), tf.device(HOST):
            return tf.raw_ops.MutexV2(shared_name=f"hvdtape_progress_{id(self):x}")

    def _is_locked(self, begun: int) -> bool:
        def wait_for_lock() -> None:
            with tf.device(HOST):
                tf.raw_ops.MutexLock(mutex=self._mutex)  # Dropping the result releases it.
            self._last_ended = begun

        if self._probe is None or not self._probe.is_alive():
            self._probe = threading.Thread(target=wait_for_lock, name="hvdtape-probe", daemon=True)
            self._probe.start()
            self._probe.join(_PROBE_SECONDS)
        return self._probe.is_alive()
