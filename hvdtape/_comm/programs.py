"""Calls whose messages are ops of an XLA program.

XLA reuses a variable's memory as it likes, so a program that failed halfway could leave garbage.
The ranks therefore agree on all of a program's calls in one header, before it is launched. Only
calls in a loop or a conditional cannot be known by then. In such a program, each call compares its
own header, and the caller keeps the variables' old values.
"""

import contextlib
import dataclasses
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.transport import Checks
from hvdtape._compat.errors import is_horovod_style, use_horovod_style
from hvdtape._compat.placement import keep_until_split, kept_until_split
from hvdtape._native import custom_calls
from hvdtape._native.ledger import Cost
from hvdtape._native.ops import NativeOp

_MARK = "hvdtape_in_program_"
_numbers = itertools.count()
_calls: "weakref.WeakValueDictionary[int, ProgramCall]" = weakref.WeakValueDictionary()
Results = TypeVar("Results")
Epilogue = Callable[[], object]
"""Adds ops that are to run after a program."""


class Prologue(NamedTuple):
    """Work in front of a program, which is seldom due."""

    add_ops: Callable[[], tf.Tensor | tf.Operation | None]
    """Returns the last op. The ops ask by themselves whether the work is due."""
    run: Callable[[], None]
    """Does the same from Python."""


class ProgramBackend(Protocol):
    device: str

    @property
    def program_token(self) -> tf.Variable:
        """XLA orders ops by their data alone, so each call reads this first, and writes it last."""

    @property
    def agrees_in_program(self) -> bool:
        """Whether a custom call can carry a header."""

    @property
    def launches_from_python(self) -> bool:
        """Whether a native header is all that a program needs around it."""

    def find_failure(self) -> str | None: ...

    def announce(self, checks: Checks, call: Call | None) -> tuple[tf.Operation, Epilogue]:
        """Adds the op in which the ranks agree on a program's calls. With None, they will do so
        within the program."""


@dataclasses.dataclass(eq=False)
class ProgramCall:
    """A run of custom calls. Without `checks` it is no collective, and needs no header."""

    backend: ProgramBackend
    checks: Checks | None = None
    call: Call = dataclasses.field(default_factory=lambda: Call("bookkeeping"))
    after: Sequence[tf.Tensor] = ()
    """The call's inputs. If one comes from outside XLA, the step is cut before the call."""
    prologue: Prologue | None = None
    epilogue: Epilogue | None = None
    cost: Cost = dataclasses.field(default_factory=Cost)
    is_horovod_style: bool = dataclasses.field(default_factory=is_horovod_style)

    def __post_init__(self) -> None:
        self._number = next(_numbers)
        self._first_token: tf.Tensor | None = None
        self._token: tf.Tensor | None = None
        _calls[self._number] = self
        keep_until_split(self)

    def add(self, op: NativeOp) -> list[tf.Tensor]:
        """Adds the op behind the call's earlier ones, and returns its results."""
        self._begin()
        with tf.name_scope(f"{_MARK}{self._number}_{op.name}"), tf.control_dependencies(self.after):
            self._token, *results = custom_calls.add(op, self._token, self.backend.device)
        self.after = ()
        return results

    def join_factor(self, ledger: int) -> tf.Tensor:
        op = NativeOp("Factor", [ledger], (), [tf.TensorSpec([], tf.float32)])
        # A header from before the program needs no token, which would hold back every update.
        token = self._begin() if self.backend.agrees_in_program else tf.constant(0.0)
        return custom_calls.add(op, token, self.backend.device)[1]

    def end(self, cost: Cost | None = None) -> None:
        if cost and self.checks:
            self.cost, ledger = cost, self.checks.ledger.number
            self.add(NativeOp("Leave", [ledger, cost.calls, cost.reductions, cost.bytes_sent]))
        self.backend.program_token.assign(self._token, read_value=False)

    def _begin(self) -> tf.Tensor:
        """Returns a token that exists once the ranks have agreed on the call."""
        if self._first_token is None:
            calls = (found for found in kept_until_split() if isinstance(found, ProgramCall))
            backends = dict.fromkeys(found.backend for found in calls)
            self._first_token = self._token = tf.add_n([b.program_token for b in backends])
            if self.checks and self.backend.agrees_in_program:
                self.add(NativeOp("Enter", self.checks.headers.agreement_settings(self.call)))
                self._first_token = self._token
        return self._first_token


class CallSite(NamedTuple):
    """One occurrence of a call in a step. A function that is inlined twice has two for each
    call."""

    scope: str
    call: ProgramCall


def is_in_program(op_name: str) -> bool:
    return _MARK in op_name


def site_of(op_name: str) -> CallSite:
    mark = re.search(rf"{_MARK}(\d+)_", op_name)
    assert mark
    return CallSite(op_name[: mark.start()], _calls[int(mark[1])])


def is_start(op_name: str) -> bool:
    """Whether the op starts a wave that travels in the background."""
    return _is_of_kind(op_name, "Start|Send")


def _is_of_kind(op_name: str, kinds: str) -> bool:
    return bool(re.search(rf"{_MARK}\d+_({kinds})", op_name))


class Launch:
    """The headers and the other bookkeeping around one program."""

    def __init__(self, marks: Sequence[str], is_known_ahead: bool) -> None:
        """`marks` are the names of its custom calls, in the order in which they will run.
        `is_known_ahead` says that each of them runs exactly once."""
        sites = list(dict.fromkeys(map(site_of, marks)))
        self._calls = calls = [site.call for site in sites]
        if any(call.is_horovod_style for call in calls):
            use_horovod_style()
        sending = [site_of(mark) for mark in marks if not _is_of_kind(mark, "Enter|Leave")]
        self._headers: list[tuple[ProgramBackend, Checks, Call | None]] = []
        for backend, checks in {call.backend: call.checks for call in calls if call.checks}.items():
            own = [site for site in sites if site.call.backend is backend and site.call.checks]
            places = {site: place for place, site in enumerate(own)}
            turns = [places[site] for site in sending if site in places]
            whole = Call.of_program([site.call.call for site in own], turns)
            self._headers.append((backend, checks, whole if is_known_ahead else None))
        self._settings = [
            (checks.ledger, np.array(checks.headers.agreement_settings(call), np.int64).tobytes())
            for backend, checks, call in self._headers
            if call and backend.launches_from_python
        ]
        self._prologues = [call.prologue for call in calls if call.prologue]
        self._epilogues = [call.epilogue for call in calls if call.epilogue]

    def add_to_graph(
        self, program: Callable[[], tuple[Results, tf.Operation]]
    ) -> tuple[Results, tf.Operation]:
        """`program` adds the op that launches it."""
        before: list[tf.Tensor | tf.Operation | None] = []
        epilogues = []
        for prologue in self._prologues:
            with tf.control_dependencies(before[-1:]):
                before.append(prologue.add_ops())
        for backend, checks, call in self._headers:
            with tf.control_dependencies(before[-1:]):
                header, epilogue = backend.announce(checks, call)
            before.append(header)
            epilogues.append(epilogue)
        device = (
            tf.device(self._calls[0].backend.device) if self._calls else contextlib.nullcontext()
        )
        with device, tf.control_dependencies(before):
            results, launched = program()
        with tf.control_dependencies([launched]):
            for epilogue in (*epilogues, *self._epilogues):
                epilogue()
        return results, launched

    def needs_graph(self) -> bool:
        """Whether the next launch has more to do than `run` can."""
        return len(self._settings) < len(self._headers) or any(
            c.order.is_closed or backend.find_failure() for backend, c, _ in self._headers
        )

    def run(self, program: Callable[[], Results]) -> Results:
        """Launches it from Python, which takes far less time than the ops of a graph would."""
        for prologue in self._prologues:
            prologue.run()
        tickets = []
        try:
            for ledger, settings in self._settings:
                tickets.append((ledger, ledger.agree(settings)))
            results = program()
        finally:
            for ledger, ticket in tickets:
                ledger.end(ticket)
        for epilogue in self._epilogues:
            epilogue()
        return results
