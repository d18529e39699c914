"""The communicator of a launcher's processes, whose every call is compared and watched."""

import contextlib
import dataclasses
import functools
import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import tensorflow as tf

from hvdtape._comm.backends import choice
from hvdtape._comm.backends.backend import Booked, ProcessBackend
from hvdtape._comm.backends.compiling import CompilingBackend
from hvdtape._comm.backends.nccl_check import WrongValuesError
from hvdtape._comm.background import Background
from hvdtape._comm.calls import JOIN, SHUTDOWN, Call, MismatchError, TensorOrder
from hvdtape._comm.communicator import Body, Communicator, Result, Signature, Tensors
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._comm.headers import Headers, log_call
from hvdtape._comm.monitors.drift import DriftCheck
from hvdtape._comm.monitors.finite import FiniteCheck
from hvdtape._comm.monitors.shard_log import ShardLog
from hvdtape._comm.monitors.stragglers import StragglerCheck
from hvdtape._comm.monitors.watchdog import Watchdog
from hvdtape._comm.notes import Notes
from hvdtape._comm.programs import ProgramCall, Prologue
from hvdtape._comm.sequencer import CLOSED, CallSequencer
from hvdtape._comm.transport import Checks
from hvdtape._comm.wire import Wire
from hvdtape._compat import tf_compat
from hvdtape._compat.layers import require_synchronized
from hvdtape._compat.placement import HOST, refuse_v1_graph, will_be_split
from hvdtape._compat.traces import Traced, Traces, trace
from hvdtape._compat.types import Nest, Variable
from hvdtape._compat.variables import as_rows
from hvdtape._native.ledger import Cost, Ledger
from hvdtape._native.ops import NativeOp


class ProcessCommunicator(Communicator):
    engine: ProcessEngine
    backend: ProcessBackend

    def __init__(
        self,
        engine: ProcessEngine,
        timeout: float,
        calls_beside: Callable[["ProcessCommunicator"], int] = lambda _: 0,
        silence_limit: float = 0,
        has_lost_a_rank: Callable[[], bool] = lambda: False,
    ) -> None:
        """`calls_beside` counts the calls of this process's other communicators. Unless
        `silence_limit` is 0, the job is elastic, and a rank that is stopped for so long is lost."""
        super().__init__(choice.of_engine(engine, Ledger()))
        self.engine, self.members = engine, engine.members
        self.headers = Headers(self.backend.engine, self.members, self.ledger)
        self.background = Background()
        self.finite_check = FiniteCheck()
        self.shard_log = ShardLog(self)
        self.drift_check = DriftCheck(self, self.ledger, self.shard_log)
        self._named_calls = TensorOrder()
        self._order = CallSequencer()
        self._checks = Checks(self.headers, self._order, self.ledger, self.background)
        self._eager_graphs = Traces(capacity=64)
        self._has_lost_a_rank = has_lost_a_rank
        self._silence_limit = silence_limit
        self._is_connected = False
        self._refusal: str | None = None
        polls = [self._follow_sigint_handler]
        if self.rank == 0:
            polls += [self.finite_check.poll, StragglerCheck(self.headers, self.ledger).poll]
        if silence_limit:
            polls.append(self._free_device_from_lost_rank)
        self._watchdog = Watchdog(
            engine,
            self.ledger,
            timeout,
            polls,
            lambda: calls_beside(self),
            self._end_calls,
            lambda: self.backend.find_failure(),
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
            self.connect()
            ordered = call
            if call.given_name is not None:
                self._named_calls = self._named_calls.then(call.given_name)
                ordered = dataclasses.replace(call, order=self._named_calls)
            with self._scope(call):
                if tf.executing_eagerly():
                    return self._run_eagerly(ordered, body, first, is_reduction, signature)
                return self._add_to_graph(ordered, body, first, is_reduction)

        return self.as_member(run, inputs)

    def exchange(self, call: Call, note: bytes) -> Notes:
        self.connect()
        with self.ledger.waiting(call.name):
            notes = self.headers.exchange(call, note)
        log_call(call)
        self.ledger.count(Cost())
        return notes

    def as_member(self, function: Callable[..., Result], *args: Nest) -> Result:
        return once_per_process(function, *args)

    def with_known_shapes(
        self, function: Callable[[Tensors], Tensors], inputs: Tensors, results: list[tf.TensorSpec]
    ) -> Tensors:
        """Runs `function` eagerly in each step, since a header holds a digest of the real
        shapes."""

        def add_to_graph(first: Tensors) -> Tensors:
            self.connect()
            with tf_compat.stop_recording(), tf.control_dependencies([self._order.enter()]):
                dtypes = [spec.dtype for spec in results]
                found = self.background.run(lambda *known: function(list(known)), first, dtypes)
            for tensor, spec in zip(found, results, strict=True):
                tensor.set_shape(spec.shape)
            self._order.leave(found)
            return found

        return function(inputs) if tf.executing_eagerly() else self.as_member(add_to_graph, inputs)

    def compiles_calls(self) -> bool:
        if will_be_split():
            self.connect()
        return self.backend.compiles_calls()

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        self.connect()
        return super().require(condition, message)

    def is_cycle_ending(
        self, counter: tf.Variable, period: int
    ) -> contextlib.AbstractContextManager[tf.Tensor]:
        self.compiles_calls()  # This connects, since a compiled step must know its backend by now.
        return super().is_cycle_ending(counter, period)

    def join_factor(self, after: Sequence[tf.Tensor]) -> tf.Tensor | None:
        return self.ledger.join_factor(after)

    def watch(self, variables: Sequence[Variable], horovod_style: bool) -> None:
        if not horovod_style:
            require_synchronized(variables)
        if self.rank == 0:
            self.finite_check.watch([v for v in variables if as_rows(v) is None])
        self.connect()
        with tf_compat.stop_recording():
            self.as_member(functools.partial(self.drift_check.count_step, variables, horovod_style))

    def count_reduced_by_hand(self, values: int) -> None:
        self.as_member(functools.partial(self.drift_check.count_reduced_by_hand, values))

    def watch_if_reduced_by_hand(self, variables: Sequence[Variable], horovod_style: bool) -> None:
        count = self.drift_check.count_step_if_reduced_by_hand
        with tf_compat.stop_recording():
            self.as_member(functools.partial(count, variables, horovod_style))

    def between_calls(self, predicate: tf.Tensor, work: Callable[[], None]) -> tf.Tensor:
        """Adds ops that run `work` if the predicate holds. It may make eager calls."""
        with tf.control_dependencies([self._order.enter()]):
            done = self.background.run_if(predicate, work)
        self._order.leave([done])
        return done

    def keep_books(self, add_ops: Callable[[], Booked]) -> Booked:
        return self.backend.keep_books(add_ops)

    def keep_books_in_program(self, op: NativeOp, prologue: Prologue) -> None:
        """Adds `op` to the XLA program that is being traced, and the prologue in front of it."""
        assert isinstance(self.backend, CompilingBackend)
        add_ops = functools.partial(self.keep_books, prologue.add_ops)
        call = ProgramCall(self.backend, prologue=prologue._replace(add_ops=add_ops))
        call.add(op)
        call.end()

    def join(self, join: Call, take_part: Callable[[Call, Wire], None]) -> int:
        """Calls `take_part` for each of the other ranks' calls until all have joined. Returns the
        rank that joined last."""
        self.connect()
        for missed in itertools.count():  # noqa: B007
            with self.ledger.waiting(JOIN.name), self._scope(JOIN):
                call, own_keys = self.headers.follow(join)
                if call == JOIN:
                    break
                if call.join_plan:
                    self.backend.take_part(call, own_keys, take_part)
        self._named_calls = TensorOrder()
        self.ledger.set_join_factor(1.0)
        self.drift_check.restart()
        self.shard_log.restart()
        counts = self.exchange_json("the end of join", missed)
        return max(zip((-count for count in counts), self.members, strict=True))[1]

    def close(self) -> None:
        """Waits, at most for the timeout, until every rank is here. Then stops the engine."""
        if self._refusal:
            return
        self.backend.settle()
        self.finite_check.look_everywhere()
        self.exchange(SHUTDOWN, b"")
        if self.engine.roll_call:
            self.engine.roll_call.close()
        # Once one rank has stopped Horovod, MPI may end on all. So none may still use the roll
        # call.
        self.exchange(SHUTDOWN, b"")
        with self.ledger.waiting(SHUTDOWN.name, begins=False):
            self._drop_traces()
            self.engine.shutdown()
        self._watchdog.stop()

    @contextlib.contextmanager
    def recovering(self, leave: Callable[[str], NoReturn]) -> Iterator[None]:
        """Within this, a stall fails the calls instead of the job, and the stalled rank calls
        `leave`."""
        self._watchdog.leave = leave
        try:
            yield
        finally:
            self._watchdog.leave = None

    def abandon(self) -> None:
        """Closes without waiting for the other ranks. Steps must be traced again for the next
        communicator."""
        self._watchdog.abandon()
        self.backend.leave()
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

    def connect(self) -> None:
        """Chooses the backend, on all ranks together, the first time that it is called. `init`
        cannot do that, because making a tensor would stop the user from configuring the GPUs."""
        if self._refusal:
            raise RuntimeError(self._refusal)
        refuse_v1_graph()
        if self._is_connected:
            return
        self._is_connected = True
        try:
            with tf.init_scope(), tf_compat.stop_recording():
                choice.choose(
                    self.engine, self.backend, self.exchange_json, self._silence_limit, self._adopt
                )
        # A script that catches this must not go on with wrong sums.
        except WrongValuesError as error:
            self.refuse_calls(str(error))
            raise

    def _adopt(self, backend: ProcessBackend) -> None:
        self.backend, self.headers.engine = backend, backend.engine
        self._follow_sigint_handler()

    def _backend_for(self, call: Call) -> ProcessBackend:
        return self.backend.on_host if call.on_host else self.backend

    def _follow_sigint_handler(self) -> None:
        """Lets Ctrl-C end a wait, unless the script has its own handler and so wants to finish the
        step."""
        raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self.backend.set_interruptible(raises)

    def _free_device_from_lost_rank(self) -> None:
        """Aborts NCCL if a rank is lost, since its kernels would wait for that rank forever."""
        if self.ledger.read().device_in and (
            self._has_lost_a_rank() or self.backend.find_failure()
        ):
            self.backend.leave()

    def _end_calls(self) -> None:
        """Makes the calls that are under way raise, as if a rank were lost. The watchdog calls
        this."""
        self.backend.leave()
        self.engine.shutdown()

    def _add_to_graph(self, call: Call, body: Body, inputs: Tensors, is_reduction: bool) -> Tensors:
        backend = self._backend_for(call)
        wire = backend.checked_wire(self._checks, call, inputs)
        results, received = body(wire, inputs), wire.transport.received()
        cost = Cost(is_reduction, wire.bytes_sent)
        wire.transport.end([*received, *backend.seal(received)], cost)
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
            backend = self._backend_for(call)
            results = body(wire := backend.wire(prefix), list(tensors))
            if not (sealed := backend.seal(wire.transport.received())):
                return [*results, wire.bytes_sent]
            # This keeps the seal from being pruned.
            with tf.device(HOST), tf.control_dependencies(sealed):
                return [*results, tf.identity(tf.convert_to_tensor(wire.bytes_sent, tf.int64))]

        graph = signature and self._graph_if_recurring(signature, functools.partial(send, call.key))
        with (
            self.ledger.waiting(call.name),
            tf.profiler.experimental.Trace(f"hvdtape_{call.slug}"),
        ):
            try:
                own_keys = self.headers.agree(call, own_keys=graph is not None, eager=True)
            except MismatchError:
                # Reset, so that the ranks agree again after the error.
                self._named_calls = TensorOrder()
                raise
            if graph:
                *results, bytes_sent = tf_compat.call_flat(graph, inputs)
            # Each new key costs Horovod a graph, so calls that may not recur share their keys.
            else:
                *results, bytes_sent = send(call.key if own_keys else call.slug, *inputs)
        log_call(call)
        self.ledger.count(Cost(is_reduction, bytes_sent))
        return results

    def _graph_if_recurring(
        self, signature: Signature, send: Callable[..., Sequence[tf.Tensor | int]]
    ) -> Traced | None:
        """Returns a traced graph from the second call with a signature on, and None for the first.
        Packing op by op is slow, but tracing pays only for a call that recurs."""
        graphs: list[Traced | None] = self._eager_graphs.get(signature, list)
        if len(graphs) < 2:
            graphs.append(trace(lambda *t: send(*t), signature.specs()) if graphs else None)
        return graphs[-1]
