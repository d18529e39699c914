"""Times a communicator's calls on the host, for `stats` and the timeline."""

import functools
import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape import _compat
from hvdtape._placement import HOST, on_host
from hvdtape._runtime.host import HostVariable


class Span(NamedTuple):
    """A call, in seconds since the epoch. Until `waiting`, the step still computed its inputs."""

    name: str
    began: float
    waiting: float
    ended: float


def now_in_graph() -> tf.Tensor:
    with on_host():
        if _compat.ops_are_deterministic():  # TensorFlow then refuses its own clock.
            return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
        return tf.timestamp()


class Stopwatch:
    def __init__(self) -> None:
        self.waited_in_python = 0.0
        self.waited_in_graphs = HostVariable(np.array(0.0))
        self._spans: list[Span] | None = None
        self._is_recording = HostVariable(np.array(0, np.int32))
        self._names: list[str] = []

    @property
    def waited(self) -> float:
        return self.waited_in_python + float(self.waited_in_graphs.read())

    def add(self, name: str, began: float, ended: float) -> None:
        self.waited_in_python += ended - began
        if self._spans is not None:
            self._spans.append(Span(name, began, began, ended))

    def add_in_graph(
        self, name: str, began: tf.Tensor, waiting: tf.Tensor, ended: tf.Tensor
    ) -> None:
        if name not in self._names:
            self._names.append(name)
        with on_host():
            self.waited_in_graphs.in_graph.assign_add(ended - waiting, read_value=False)
            row = tf.stack([float(self._names.index(name)), began, waiting, ended])
            self._queue.enqueue_many(tf.tile([row], [self._is_recording.in_graph, 1]))

    def start_recording(self) -> None:
        """It also acts on graphs that were traced before."""
        self._spans = []
        self._is_recording.write(np.array(1, np.int32))

    def stop_recording(self) -> list[Span]:
        spans, self._spans = self._spans or [], None
        self._is_recording.write(np.array(0, np.int32))
        if self._names:
            with tf.device(HOST):
                rows = self._queue.dequeue_many(self._queue.size()).numpy().tolist()
            spans += [Span(self._names[int(index)], *times) for index, *times in rows]
        return spans

    @functools.cached_property
    def _queue(self) -> tf.queue.FIFOQueue:
        with tf.init_scope(), tf.device(HOST):
            return tf.queue.FIFOQueue(-1, tf.float64, shapes=[4])
