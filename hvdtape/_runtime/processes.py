"""The communicator of a launcher's processes, whose every call is compared and watched."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.protocol import ProcessEngine
from hvdtape._engines.strategy import once_per_process
from hvdtape._placement import on_host, refuse_v1_graph
from hvdtape._runtime.background import Background
from hvdtape._runtime.calls import JOIN, SHUTDOWN, Arrangement, Call, MismatchError
from hvdtape._runtime.communicator import Body, Communicator, Result, Signature, Tensors
from hvdtape._runtime.drift import DriftCheck
from hvdtape._runtime.finite import FiniteCheck
from hvdtape._runtime.headers import Headers
from hvdtape._runtime.order import CLOSED, Order
from hvdtape._runtime.progress import Progress
from hvdtape._runtime.stragglers import StragglerCheck
from hvdtape._runtime.transports import (
    Checks,
    KeyedTransport,
    PythonTransport,
    Transport,
    log_call,
)
from hvdtape._runtime.watchdog import Watchdog
from hvdtape._runtime.wire import Wire
from hvdtape._traces import Traced, Traces, trace
from hvdtape._types import Nest, Variable


class ProcessCommunicator(Communicator):
    engine: ProcessEngine

    def __init__(
        self,
        engine: ProcessEngine,
        timeout: float,
        before_first_call: Callable[["ProcessCommunicator"], None] | None = None,
        calls_beside: Callable[["ProcessCommunicator"], int] = lambda _: 0,
    ) -> None:
        """`calls_beside` counts the calls of this process's other communicators."""
        super().__init__(engine)
        self.rank, self.members = engine.rank, engine.members
        self.headers = Headers(engine, self.counters.stopwatch)
        self.background = Background()
        self.finite_check = FiniteCheck()
        self.drift_check = DriftCheck(self)
        self._named_calls = Arrangement()
        self._order = Order()
        self._progress = Progress(self.counters.stopwatch)
        self._checks = Checks(engine, self.headers, self._order, self._progress, self.background)
        self._eager_graphs = Traces(capacity=64)
        self._before_first_call = before_first_call
        self._refusal: str | None = None
        stragglers = StragglerCheck(self.headers, self.counters, self.members)
        polls = [self.finite_check.poll, stragglers.poll] if self.rank == 0 else []
        self._watchdog = Watchdog(
            engine, self._progress, timeout, polls, lambda: calls_beside(self)
        )

    def run(
        self,
        call: Call,
        body: Body,
        inputs: Tensors,
        *,
        is_reduction: bool = False,
        signature: Signature | None = None,
    ) -> Tensors:
        def run(first: Tensors) -> Tensors:
            self._prepare()
            arranged = call
            if call.given_name is not None:
                self._named_calls = self._named_calls.then(call.given_name)
                arranged = dataclasses.replace(call, arrangement=self._named_calls)
            with self._scope(call):
                if tf.executing_eagerly():
                    return self._run_eagerly(arranged, body, first, is_reduction, signature)
                return self._add_to_graph(arranged, body, first, is_reduction)

        return self.as_member(run, inputs)

    def exchange(self, call: Call, note: bytes) -> list[bytes]:
        self._prepare()
        with self._progress.waiting(call.name):
            notes = self.headers.exchange(call, note)
        log_call(call)
        self.counters.count_call()
        return notes

    def as_member(self, function: Callable[..., Result], *args: Nest) -> Result:
        return once_per_process(function, *args)

    def with_known_shapes(
        self, function: Callable[[Tensors], Tensors], inputs: Tensors, results: list[tf.TensorSpec]
    ) -> Tensors:
        """A header holds a digest of the shapes, so such a call runs eagerly in each step."""

        def add_to_graph(first: Tensors) -> Tensors:
            self._prepare()
            with _compat.stop_recording(), tf.control_dependencies([self._order.enter()]):
                dtypes = [spec.dtype for spec in results]
                found = self.background.run(lambda *known: function(list(known)), first, dtypes)
            for tensor, spec in zip(found, results, strict=True):
                tensor.set_shape(spec.shape)
            self._order.leave(found)
            return found

        return function(inputs) if tf.executing_eagerly() else self.as_member(add_to_graph, inputs)

    def watch(self, variables: Sequence[Variable]) -> None:
        if self.rank == 0:
            self.finite_check.watch(variables)
        self._prepare()
        with _compat.stop_recording():
            self.as_member(functools.partial(self.drift_check.count_step, variables))

    def count_reduced_by_hand(self, values: int) -> None:
        self.as_member(functools.partial(self.drift_check.count_reduced_by_hand, values))

    def watch_if_reduced_by_hand(self, variables: Sequence[Variable]) -> None:
        with _compat.stop_recording():
            self.as_member(
                functools.partial(self.drift_check.count_step_if_reduced_by_hand, variables)
            )

    def between_calls(self, predicate: tf.Tensor, work: Callable[[], None]) -> tf.Tensor:
        """In a graph, runs `work` if the predicate holds. It may make eager calls."""
        with tf.control_dependencies([self._order.enter()]):
            done = self.background.run_if(predicate, work)
        self._order.leave([done])
        return done

    def join(self, stand_in: Callable[[Call, Wire], None]) -> int:
        """Has `stand_in` make the others' calls until all have joined. Returns the last to."""
        self._prepare()
        for missed in itertools.count():  # noqa: B007
            with self._progress.waiting(JOIN.name), self._scope(JOIN):
                call, own_keys = self.headers.follow()
                if call == JOIN:
                    break
                if call.recipe:
                    prefix = call.key if own_keys else call.slug
                    stand_in(call, self._wire(Transport(self.engine), prefix))
        self._named_calls = Arrangement()
        self.drift_check.restart()
        counts = self.exchange_json("the end of join", missed)
        return max(rank for rank, n in zip(self.members, counts, strict=True) if n == min(counts))

    def close(self) -> None:
        """Waits, at most for the timeout, until every rank is here. Then stops the engine."""
        if self._refusal:
            return
        self.finite_check.look_everywhere()
        self.exchange(SHUTDOWN, b"")
        self._drop_traces()
        with self._progress.waiting(SHUTDOWN.name, begins=False):
            self.engine.shutdown()
        self._watchdog.stop()

    @contextlib.contextmanager
    def recovering(self, leave: Callable[[str], NoReturn]) -> Iterator[None]:
        """A stall makes the calls raise, and the rank that causes it calls `leave`."""
        self._watchdog.leave = leave
        try:
            yield
        finally:
            self._watchdog.leave = None

    def abandon(self) -> None:
        """Closes without the other ranks. Their successors' steps must be traced again."""
        self._watchdog.abandon()
        self._drop_traces()
        self.engine.shutdown()
        self._order.forget_traces()

    def _drop_traces(self) -> None:
        self.refuse_calls(CLOSED)
        self._order.close()
        self._eager_graphs.clear()
        super().close()

    def refuse_calls(self, reason: str) -> None:
        self._refusal = reason

    def _prepare(self) -> None:
        if self._refusal:
            raise RuntimeError(self._refusal)
        refuse_v1_graph()
        if check := self._before_first_call:
            self._before_first_call = None
            with tf.init_scope():
                check(self)

    def _add_to_graph(self, call: Call, body: Body, inputs: Tensors, is_reduction: bool) -> Tensors:
        kind = KeyedTransport if self.engine.has_graph_ops else PythonTransport
        transport = kind(self._checks, call)
        wire = self._wire(transport, call.key)
        results = body(wire, inputs)
        ended = transport.end(inputs, wire.received)
        with on_host(), tf.control_dependencies([ended]):
            self.counters.count_call(is_reduction, wire.bytes_sent)
        self._order.leave([ended])
        return results

    def _run_eagerly(
        self,
        call: Call,
        body: Body,
        inputs: Tensors,
        is_reduction: bool,
        signature: Signature | None,
    ) -> Tensors:
        def send(prefix: str, *tensors: tf.Tensor) -> Sequence[tf.Tensor | int]:
            wire = self._wire(Transport(self.engine, self.engine.has_graph_ops), prefix)
            return [*body(wire, list(tensors)), wire.bytes_sent]

        graph = signature and self._graph_if_recurring(signature, functools.partial(send, call.key))
        with (
            self._progress.waiting(call.name),
            tf.profiler.experimental.Trace(f"hvdtape_{call.slug}"),
        ):
            try:
                own_keys = self.headers.agree(call, own_keys=graph is not None, eager=True)
            except MismatchError:
                self._named_calls = Arrangement()  # The ranks go on from a common start.
                raise
            if graph:
                *results, bytes_sent = _compat.call_flat(graph, inputs)
            else:  # Each new key costs Horovod a graph, so a call that may not recur shares keys.
                *results, bytes_sent = send(call.key if own_keys else call.slug, *inputs)
        log_call(call)
        self.counters.count_call(is_reduction, bytes_sent)
        return results

    def _graph_if_recurring(
        self, signature: Signature, send: Callable[..., Sequence[tf.Tensor | int]]
    ) -> Traced | None:
        """Packing op by op is slow, but tracing pays only for a call that comes again."""
        graphs: list[Traced | None] = self._eager_graphs.get(signature, list)
        if len(graphs) < 2:
            graphs.append(trace(lambda *t: send(*t), signature.specs()) if graphs else None)
        return graphs[-1]
