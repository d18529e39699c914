"""What the backends have in common whose collectives can be a part of an XLA program."""

import abc
import collections
import contextlib
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.calls import Call
from hvdtape._comm.programs import Epilogue, ProgramCall
from hvdtape._comm.transport import Checks, Transport
from hvdtape._comm.wire import Wire
from hvdtape._compat import tf_compat
from hvdtape._native.ledger import Cost, Ledger
from hvdtape._native.ops import NativeOp


class CompilingBackend(ProcessBackend, abc.ABC):
    """It is a `ProgramBackend`, which describes the members."""

    device: str

    @functools.cached_property
    def program_token(self) -> tf.Variable:
        return tf_compat.plain_variable(0.0, self.device)

    @property
    def agrees_in_program(self) -> bool:
        return True

    @property
    def launches_from_python(self) -> bool:
        return True

    @abc.abstractmethod
    def announce(self, checks: Checks, call: Call | None) -> tuple[tf.Operation, Epilogue]: ...

    @abc.abstractmethod
    def program_transport(self, call: ProgramCall) -> "ProgramTransport": ...

    def checked_wire(self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]) -> Wire:
        if not (call.is_static and self.compiles_calls()):
            return super().checked_wire(checks, call, inputs)
        transport = self.program_transport(ProgramCall(self, checks, call, inputs))
        return self.wire_over(transport, call.key)

    def take_part(self, call: Call, own_keys: bool, send: Callable[[Call, Wire], None]) -> None:
        """The ops of a program's calls are interleaved, so this runs them in the same order."""
        if not call.parts:
            super().take_part(call, own_keys, send)
            return
        turns = collections.deque(call.turns)

        def make(part: int) -> None:
            def await_turn() -> None:
                while turns[0] != part:
                    make(turns[0])
                turns.popleft()

            transport = self.direct_transport()
            transport.await_turn = await_turn
            send(call.parts[part], self.wire_over(transport, call.key))

        while turns:
            make(turns[0])
        self.seal([tf.constant(0)])


class ProgramTransport(Transport):
    """Sends by custom calls. `programs.Launch` adds the header."""

    call: ProgramCall

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def join_factor(self, ledger: Ledger) -> tf.Tensor:
        return self.call.join_factor(ledger.number)

    def received(self) -> list[tf.Tensor]:
        return []

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        self.call.end(cost)

    def _run_native(self, op: NativeOp) -> list[tf.Tensor]:
        return self.call.add(op)
