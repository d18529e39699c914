"""Calls whose messages are ops of an XLA program on a GPU.

The host could read nothing in such a program without waiting for it. So the ranks agree on all of
a program's calls before it is launched, and the program only moves numbers.
"""

import contextlib
import dataclasses
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import tensorflow as tf

from hvdtape._base.errors import is_horovod_style, use_horovod_style
from hvdtape._base.placement import keep_until_split
from hvdtape._communicator.calls import Call
from hvdtape._communicator.transport import Checks
from hvdtape._native.ledger import Cost

_MARK = "hvdtape_in_program_"
_numbers = itertools.count()
_calls: "weakref.WeakValueDictionary[int, ProgramCall]" = weakref.WeakValueDictionary()
Results = TypeVar("Results")


class Announcer(Protocol):
    device: str

    def announce(self, checks: Checks, call: Call, cost: Cost) -> tf.Tensor:
        """Adds the header's ops. Returns a token on the device."""

    def conclude(self, checks: Checks, token: tf.Tensor, launched: tf.Operation) -> None:
        """Keeps the next call behind the program."""


@dataclasses.dataclass(eq=False)
class ProgramCall:
    announcer: Announcer
    checks: Checks | None = None
    """None for what needs no header."""
    call: Call = dataclasses.field(default_factory=lambda: Call("a check"))
    cost: Cost = dataclasses.field(default_factory=Cost)
    is_horovod_style: bool = dataclasses.field(default_factory=is_horovod_style)

    def __post_init__(self) -> None:
        self._number = next(_numbers)
        _calls[self._number] = self
        keep_until_split(self)

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """For its custom calls, each of which takes a token first and returns one first."""
        with tf.name_scope(f"{_MARK}{self._number}_"):
            yield


def is_in_program(op_name: str) -> bool:
    return _MARK in op_name


def calls_in(ops: Iterable[tf.Operation]) -> list[ProgramCall]:
    marks = (re.search(rf"{_MARK}(\d+)_", op.name) for op in ops if is_in_program(op.name))
    # A function that is called twice makes its calls twice, but the ops' names differ by then.
    starts = {mark.string[: mark.end()]: int(mark[1]) for mark in marks if mark}
    return [_calls[number] for number in starts.values()]


def launch(
    calls: Sequence[ProgramCall], program: Callable[[], tuple[Results, tf.Operation]]
) -> tuple[Results, tf.Operation]:
    """Adds a header for each communicator that the calls use, and then the op of `program`."""
    if not calls:
        return program()
    if any(found.is_horovod_style for found in calls):
        use_horovod_style()
    announced = []
    for announcer, checks in {c.announcer: c.checks for c in calls if c.checks}.items():
        own = [found for found in calls if found.announcer is announcer and found.checks]
        cost = Cost(*map(sum, zip(*(found.cost for found in own), strict=True)))
        token = announcer.announce(checks, Call.of_program([c.call for c in own]), cost)
        announced.append((announcer, checks, token))
    tokens = [token for _, _, token in announced]
    with tf.device(calls[0].announcer.device), tf.control_dependencies(tokens):
        results, launched = program()
    for announcer, checks, token in announced:
        announcer.conclude(checks, token, launched)
    return results, launched
