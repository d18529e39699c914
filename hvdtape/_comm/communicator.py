"""A communicator runs collective calls among its members, and owns their caches and counts."""

import contextlib
import functools
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol, TypeVar

import tensorflow as tf

from hvdtape._comm import notes
from hvdtape._comm.backends.alone import AloneBackend
from hvdtape._comm.backends.backend import Backend
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.protocol import Member
from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._comm.wire import Wire
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import Average, Sum
from hvdtape._compat.placement import on_host
from hvdtape._compat.traces import Traces
from hvdtape._compat.types import Json, Nest, Variable
from hvdtape._native.ledger import Cost

Tensors = list[tf.Tensor]
Body = Callable[[Wire, Tensors], Tensors]
Result = TypeVar("Result")


class Signature(Hashable, Protocol):
    """Eager calls with equal signatures have the same body, so one graph can serve them."""

    def specs(self) -> list[tf.TensorSpec]: ...


class Communicator:
    """The base class does not compare its members' calls, and so serves a strategy's workers."""

    default_op = Average
    """How gradients are reduced, unless the user says otherwise."""

    is_alone = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.engine: Member = backend.engine
        self.size, self.ledger = backend.engine.size, backend.ledger
        self.members: Sequence[int] = range(self.size)
        """Each member's rank in the job."""
        self.traces = Traces(capacity=512)
        self.codecs: dict[str, object] = {}
        """The codecs used so far, by name. A rank that has joined needs them to take part."""

    @property
    def rank(self) -> int:
        """This process's index among the members. A replica's index is `engine.rank`, a tensor."""
        return int(self.engine.rank)

    def run(
        self,
        call: Call,
        body: Body,
        inputs: Tensors,
        *,
        is_reduction: bool = False,
        signature: Signature | None = None,
    ) -> Tensors:
        """Runs `body(wire, inputs)`, which sends the messages of `call`."""
        with self._scope(call):
            wire = self.backend.wire(call.key)
            results = body(wire, inputs)
            self._count(wire, is_reduction)
        return results

    def exchange(self, call: Call, note: bytes) -> notes.Notes:
        """Eagerly gathers a note from each member."""
        return notes.gather(self.backend.engine, note)

    def exchange_json(self, name: str, note: Json) -> list[Json]:
        return [json.loads(text) for text in self.exchange(Call(name), json.dumps(note).encode())]

    def poll(self, name: str, note: Json) -> dict[int, Json]:
        """Gathers notes, but returns each distinct one only once, under the first member that sent
        it. That is cheap enough for every step."""
        distinct = self.exchange(Call(name), json.dumps(note).encode()).distinct()
        return {member: json.loads(text) for member, text in distinct.items()}

    def as_member(self, function: Callable[..., Result], *args: Nest) -> Result:
        """Runs `function` once for each member that lives in this process."""
        return function(*args)

    def with_known_shapes(
        self, function: Callable[[Tensors], Tensors], inputs: Tensors, results: list[tf.TensorSpec]
    ) -> Tensors:
        """Runs `function`, whose call depends on shapes that a trace may not know."""
        return function(inputs)

    def compiles_calls(self) -> bool:
        """Whether a dense reduction that is traced now can be a part of its XLA program."""
        return False

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """Raises unless `condition` holds, which is equal on all members. Returns the ops to wait
        for."""
        return self.backend.require(condition, message)

    def is_cycle_ending(
        self, counter: tf.Variable, period: int
    ) -> contextlib.AbstractContextManager[tf.Tensor]:
        """Yields whether the counter's next value is a multiple of `period`, as at a window's
        end."""
        return self.backend.is_cycle_ending(counter, period)

    def join_factor(self, after: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """Returns the number of members divided by the number that had not joined, in the call that
        gave these tensors. None stands for 1."""
        return None

    def watch(self, variables: Sequence[Variable], horovod_style: bool) -> None:
        """Registers the variables whose gradients are reduced next, for the drift and NaN
        checks."""

    def count_reduced_by_hand(self, values: int) -> None:
        """Registers a plain allreduce, which may be of gradients although it names no variables."""

    def close(self) -> None:
        self.traces.clear()
        self.backend.close()

    @contextlib.contextmanager
    def _scope(self, call: Call) -> Iterator[None]:
        with tf_compat.stop_recording(), tf.name_scope(f"hvdtape_{call.slug}"):
            yield

    def _count(self, wire: Wire, is_reduction: bool) -> None:
        def count(bytes_sent: int | tf.Tensor) -> None:
            cost = Cost(is_reduction, bytes_sent)
            if tf.executing_eagerly():
                self.ledger.count(cost)
                return
            with on_host():
                self.ledger.end_call(0, 0, cost)

        with tf.control_dependencies(wire.transport.received()):
            once_per_process(count, wire.bytes_sent)


class ReplicaCommunicator(Communicator):
    """The replicas of a strategy. They run one program, so they cannot disagree."""

    default_op = Sum  # Keras has divided the loss by the number of replicas.


class _Alone(Communicator):
    """A world of one. It counts nothing, and so a step that uses it can be compiled whole."""

    is_alone = True

    def exchange(self, call: Call, note: bytes) -> notes.Notes:
        return notes.Notes.alone(note)

    def _count(self, wire: Wire, is_reduction: bool) -> None:
        pass


@functools.cache
def alone() -> Communicator:
    return _Alone(AloneBackend())
