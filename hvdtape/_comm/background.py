"""Lets a graph run eager collectives, for what is rare or cannot be traced."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import tensorflow as tf

from hvdtape._comm.host import branch
from hvdtape._comm.python_ops import python_op
from hvdtape._compat.errors import is_horovod_style
from hvdtape._compat.placement import HOST, on_host, outside_xla
from hvdtape._compat.traces import Traced, trace

_Work = Callable[..., Sequence[tf.Tensor] | None]


class Background:
    """Runs one piece of work at a time in a thread, while the graph waits on a queue.

    A `py_function` would hold one of TensorFlow's threads, perhaps the only one, which the
    collectives need.
    """

    def __init__(self) -> None:
        self._result: Future[Sequence[tf.Tensor] | None] = Future()
        self._works: weakref.WeakValueDictionary[int, _Work] = weakref.WeakValueDictionary()
        self._branches: dict[bool, tuple[Traced, Traced]] = {}

    def run(
        self, work: _Work, inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
    ) -> list[tf.Tensor]:
        """Adds ops that run `work(*inputs)` in every step."""
        with outside_xla():
            started = tf.py_function(functools.partial(self._start, work), inputs, [])
            return self._wait(started, self._done.queue_ref, dtypes, is_horovod_style())

    def run_if(self, predicate: tf.Tensor, work: Callable[[], None]) -> tf.Tensor:
        """Adds an op that runs `work` if the predicate holds. Returns an int32 zero."""
        self._works[id(work)] = work
        # This keeps `work` alive with the graph.
        tf.compat.v1.add_to_collection("hvdtape_works", work)
        if (style := is_horovod_style()) not in self._branches:
            self._branches[style] = self._trace_branches(style)
        with on_host():
            inputs = [tf.constant(id(work), tf.int64), self._done.queue_ref]
            return branch(predicate, *self._branches[style], inputs)

    @functools.cached_property
    def _done(self) -> tf.queue.FIFOQueue:
        with tf.init_scope(), tf.device(HOST):
            return tf.queue.FIFOQueue(-1, tf.bool, shapes=[()])

    def _trace_branches(self, horovod_style: bool) -> tuple[Traced, Traced]:
        def start(key: tf.Tensor) -> None:
            self._start(self._works[int(key)])

        def hvdtape_rarely(key: tf.Tensor, queue: tf.Tensor) -> tf.Tensor:
            self._wait(tf.py_function(start, [key], []), queue, [], horovod_style)
            return tf.constant(0)

        def hvdtape_usually(key: tf.Tensor, queue: tf.Tensor) -> tf.Tensor:
            return tf.constant(0)

        specs = [tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.resource)]
        return trace(hvdtape_rarely, specs), trace(hvdtape_usually, specs)

    def _start(self, work: _Work, *inputs: tf.Tensor) -> None:
        result = self._result = Future()

        def run() -> None:
            try:
                result.set_result(work(*inputs))
            except Exception as error:
                result.set_exception(error)
            with tf.device(HOST):
                self._done.enqueue(True)

        threading.Thread(target=run, name="hvdtape-background", daemon=True).start()

    def _wait(
        self,
        started: tf.Operation,
        queue: tf.Tensor,
        dtypes: Sequence[tf.DType],
        horovod_style: bool,
    ) -> list[tf.Tensor]:
        with tf.control_dependencies([started]), tf.device(HOST):
            done = tf.raw_ops.QueueDequeueV2(handle=queue, component_types=[tf.bool])
        with tf.control_dependencies(done):
            return python_op(lambda: self._result.result() or [], [], dtypes, horovod_style)
