"""Groups run calls. A job has up to two: a strategy's replicas, and the processes."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.protocol import Engine
from hvdtape._engines.strategy import ReplicaEngine, WorkerEngine
from hvdtape._runtime import headers
from hvdtape._runtime.calls import Call
from hvdtape._runtime.ledger import ledger
from hvdtape._runtime.uncompiled import outside_xla
from hvdtape._runtime.wire import Wire

Body = Callable[[Wire, Any], Any]


def replica_context() -> tf.distribute.ReplicaContext | None:
    """The context of the replica that runs this code, if a strategy has several."""
    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def once_per_process(function: Callable[..., Any], *args: Any) -> Any:
    """Runs `function` on the first local replica's arguments, and gives all its result."""
    context = replica_context()
    if context is None:
        return function(*args)

    def merged(strategy: tf.distribute.Strategy, per_replica: Any) -> Any:
        with tf.device(strategy.extended.worker_devices[0]):
            return function(*strategy.experimental_local_results(per_replica)[0])

    return context.merge_call(merged, args=(args,))


class Group:
    """A group that takes its members' word that they make the same calls."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.size = engine.size

    def run(
        self,
        call: Call,
        body: Body,
        inputs: Any,
        *,
        shapes: Callable[[Any], Sequence[tf.Tensor]] = lambda _: (),
        reductions: int = 0,
        count_bytes: bool = True,
    ) -> Any:
        """Runs `body(wire, inputs)`, which sends the messages of `call`.

        `shapes(inputs)` are run-time shapes on which the members must agree as well.
        """
        with _compat.stop_recording(), tf.name_scope("hvdtape_" + call.name.replace(" ", "_")):
            wire = Wire(self.engine, self._prefix(call), self._start(call, inputs, shapes(inputs)))
            try:
                result = body(wire, inputs)
            except Exception:
                if tf.executing_eagerly():
                    self._finish(call, 0, 0)
                raise
            with outside_xla(), tf.control_dependencies(wire.received):
                self._finish(call, reductions, wire.bytes_sent if count_bytes else 0)
            return result

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        """Eagerly gathers one control message from each member."""
        framed = tf.constant(np.frombuffer(len(message).to_bytes(8, "big") + message, np.uint8))
        rest = self.engine.allgather(framed, "control").numpy().tobytes()
        messages = []
        while rest:
            end = 8 + int.from_bytes(rest[:8], "big")
            messages.append(rest[8:end])
            rest = rest[end:]
        return messages

    def exchange_json(self, name: str, note: Any) -> list[Any]:
        return [json.loads(text) for text in self.exchange(Call(name), json.dumps(note).encode())]

    def _prefix(self, call: Call) -> str:
        # Horovod caches its negotiation by key, so a call that recurs gets keys of its own.
        return f"{call.name.replace(' ', '_')}_{call.digest:x}"

    def _start(self, call: Call, inputs: Any, shapes: Sequence[tf.Tensor]) -> tf.Tensor | None:
        return None

    def _finish(self, call: Call, reductions: int, bytes_sent: Any) -> None:
        def record(sent: Any) -> None:
            ledger.start(call)
            ledger.finish(call, reductions, sent)

        once_per_process(record, bytes_sent)


class ReplicaGroup(Group):
    """The replicas of a strategy. They run one program, so they cannot disagree."""

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        super().__init__(ReplicaEngine(context))


class WorkerGroup(Group):
    """The processes of a MultiWorkerMirroredStrategy."""

    def __init__(self, strategy: tf.distribute.MultiWorkerMirroredStrategy) -> None:
        super().__init__(WorkerEngine(strategy))


class ProcessGroup(Group):
    """The processes of a launcher. Every call is checked against the others' and watched."""

    def run(self, call: Call, body: Body, inputs: Any, **options: Any) -> Any:
        run = super().run
        return once_per_process(lambda first: run(call, body, first, **options), inputs)

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        return headers.exchange(self.engine, call, message)

    def _start(self, call: Call, inputs: Any, shapes: Sequence[tf.Tensor]) -> tf.Tensor | None:
        # Waiting for an input keeps a step that fails early on every rank, at the end of its
        # data say, from leaving a header behind on only some of them.
        tensors = [t for t in tf.nest.flatten(inputs, expand_composites=True) if tf.is_tensor(t)]
        with outside_xla(), tf.control_dependencies(tensors[-1:]):
            ledger.start(call)
        gate = headers.agree(self.engine, call, shapes)
        return None if tf.executing_eagerly() else gate

    def _finish(self, call: Call, reductions: int, bytes_sent: Any) -> None:
        ledger.finish(call, reductions, bytes_sent)
