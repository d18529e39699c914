"""Calls whose messages are ops of an XLA program on a GPU.

The host could read nothing in such a program without waiting for it. So the ranks agree on all of
a program's calls before it is launched, and the program only moves numbers.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.transport import Checks
from hvdtape._compat.errors import is_horovod_style, use_horovod_style
from hvdtape._compat.placement import keep_until_split
from hvdtape._native.ledger import Cost

_MARK = "hvdtape_in_program_"
_numbers = itertools.count()
_calls: "weakref.WeakValueDictionary[int, ProgramCall]" = weakref.WeakValueDictionary()
Results = TypeVar("Results")


class Announcer(Protocol):
    device: str

    def announce(self, checks: Checks, call: Call) -> tf.Operation:
        """Adds the op in which the ranks agree on the call."""

    def conclude(self, checks: Checks, after: Sequence[tf.Operation], cost: Cost) -> None:
        """Counts the call, and keeps the next one behind those ops."""


@dataclasses.dataclass(eq=False)
class ProgramCall:
    announcer: Announcer
    checks: Checks | None = None
    """None for a check that needs no header."""
    call: Call = dataclasses.field(default_factory=lambda: Call("a check"))
    cost: Cost = dataclasses.field(default_factory=Cost)
    is_horovod_style: bool = dataclasses.field(default_factory=is_horovod_style)

    def __post_init__(self) -> None:
        self._number = next(_numbers)
        _calls[self._number] = self
        keep_until_split(self)

    def marking(self, op: str) -> contextlib.AbstractContextManager[object]:
        """Returns the name scope that marks the call's ops. Each takes and returns a token
        first."""
        return tf.name_scope(f"{_MARK}{self._number}_{op}")


class CallSite(NamedTuple):
    """One occurrence of a call in a step. A function that is inlined twice has two for each
    call."""

    scope: str
    call: ProgramCall


def is_in_program(op_name: str) -> bool:
    return _MARK in op_name


def site_of(op: tf.Operation) -> CallSite:
    mark = re.search(rf"{_MARK}(\d+)_", op.name)
    assert mark
    return CallSite(op.name[: mark.start()], _calls[int(mark[1])])


def is_start(op: tf.Operation) -> bool:
    return bool(re.search(rf"{_MARK}\d+_Start", op.name))


def launch(
    ops: Sequence[tf.Operation],
    chain: Sequence[tf.Operation],
    program: Callable[[], tuple[Results, tf.Operation]],
) -> tuple[Results, tf.Operation]:
    """Adds a header for each communicator that `ops` use, and then the op that launches `program`.
    `chain` lists the custom calls in the order in which they will run."""
    uses = list(dict.fromkeys(site_of(op) for op in ops if is_in_program(op.name)))
    if not uses:
        return program()
    if any(use.call.is_horovod_style for use in uses):
        use_horovod_style()
    headers: list[tf.Operation] = []
    endings = []
    for announcer, checks in {c.announcer: c.checks for _, c in uses if c.checks}.items():
        own = [use for use in uses if use.call.announcer is announcer and use.call.checks]
        places = {use: place for place, use in enumerate(own)}
        turns = [places[site_of(op)] for op in chain if is_start(op) and site_of(op) in places]
        call = Call.of_program([use.call.call for use in own], turns)
        cost = Cost(*map(sum, zip(*(use.call.cost for use in own), strict=True)))
        with tf.control_dependencies(headers[-1:]):
            headers.append(announcer.announce(checks, call))
        endings.append(functools.partial(announcer.conclude, checks, cost=cost))
    with tf.device(uses[0].call.announcer.device), tf.control_dependencies(headers):
        results, launched = program()
    for conclude in endings:
        conclude([launched])
    return results, launched
