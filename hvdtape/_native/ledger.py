"""The ledger holds a communicator's counts, its open waits and its last headers.

Python, graphs and XLA all write to the same one. Reading it runs no op, so a stuck step cannot hold
up the watchdog.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.errors import raising_interrupts
from hvdtape._compat.placement import current_device
from hvdtape._native import ops
from hvdtape._native.exports import HEADER_WORDS
from hvdtape._native.library import Raising, load


class Totals(NamedTuple):
    reductions: int
    bytes_sent: int
    calls_ended: int
    calls_begun: int
    seconds_waited: float
    waiting_in: str | None
    device_in: str | None
    """The name of the oldest call whose messages the GPU has not finished."""
    device_call: int
    """The number of that call, counted from the first."""
    refusal: str | None
    """The message of a check that has failed on the GPU."""
    collectives_launched: int
    """The collectives started in the background. Ranks that differ in this are out of step."""


class Cost(NamedTuple):
    """What a header and its messages add to the totals."""

    reductions: int = 0
    bytes_sent: int | tf.Tensor = 0
    calls: int = 1


class Span(NamedTuple):
    """A call's times, in Unix seconds. From `began` to `waiting`, its inputs were being
    computed."""

    name: str
    began: float
    waiting: float
    ended: float


class Updates(ctypes.Structure):
    """Counts the updates of some variables, in the native ledger's memory."""

    _fields_ = (("count", ctypes.c_int64), ("due_after", ctypes.c_int64))
    count: int
    due_after: int
    """The count from which a step calls back into Python, to compare the variables."""


class Ledger:
    """A handle to a native ledger, which is never freed, because any graph may still count in
    it."""

    def __init__(self) -> None:
        self._native = load().functions
        self.number = int(self._native.hvdtape_ledger_open())
        self._agree = Raising(self._native.hvdtape_agree)
        self._names: list[str] = []
        self._join_factor = 1.0
        self._join_factors: dict[str, tf.Variable] = {}
        """A copy of the join factor for each device on which a graph reads it."""

    def read(self) -> Totals:
        words = (ctypes.c_int64 * len(Totals._fields))()
        self._native.hvdtape_read_totals(self.number, words)
        reductions, sent, ended, begun, waited, host, device, call, refusal, launched = words
        names = [self._names[name] if name >= 0 else None for name in (host, device, refusal)]
        return Totals(
            reductions,
            sent,
            ended,
            begun,
            waited / 1e9,
            names[0],
            names[1],
            call,
            names[2],
            launched,
        )

    @contextlib.contextmanager
    def waiting(self, name: str, begins: bool = True) -> Iterator[None]:
        """Records that Python waits in a call. With `begins=False`, the wait continues an earlier
        call."""
        ticket = self._native.hvdtape_begin_wait(self.number, self.index(name), begins)
        try:
            with raising_interrupts():
                yield
        finally:
            self.end(ticket)

    def agree(self, settings: bytes) -> int:
        """Does what the op "Agree" does with these settings. Returns a ticket for `end`."""
        ticket = ctypes.c_int64()
        self._agree(settings, ctypes.byref(ticket))
        return ticket.value

    def end(self, ticket: int) -> None:
        self._native.hvdtape_end_wait(self.number, ticket)

    def count(self, cost: Cost) -> None:
        self._native.hvdtape_count(self.number, cost.calls, cost.reductions, int(cost.bytes_sent))

    def updates(self, key: int) -> Updates:
        return Updates.from_address(self._native.hvdtape_updates(self.number, key))

    def dismiss_refusals(self) -> None:
        self._native.hvdtape_dismiss_refusals(self.number)

    def set_join_factor(self, factor: float) -> None:
        """Sets the factor that turns an average over all ranks into one over those that have not
        joined."""
        if factor != self._join_factor:
            self._join_factor = factor
            self._native.hvdtape_set_join_factor(self.number, factor)
            for device, variable in self._join_factors.items():
                with tf.device(device):
                    variable.assign(factor, read_value=False)

    def join_factor(self, after: Sequence[tf.Tensor | tf.Operation]) -> tf.Tensor | None:
        """Returns the join factor, or None for 1. It is known only once a call's header has
        arrived, so a graph reads it `after` those ops."""
        if tf.executing_eagerly():
            return None if self._join_factor == 1 else tf.constant(self._join_factor)
        if (device := current_device()) not in self._join_factors:
            self._join_factors[device] = tf_compat.plain_variable(self._join_factor, device)
        with tf.control_dependencies(after):
            return self._join_factors[device].read_value()

    def start_recording(self) -> None:
        self._native.hvdtape_set_recording(self.number, True)

    def stop_recording(self) -> list[Span]:
        self._native.hvdtape_set_recording(self.number, False)
        spans, rows = [], np.empty((4096, 4), np.int64)
        while count := self._native.hvdtape_take_spans(self.number, rows.ctypes.data, len(rows)):
            for name, *times in rows[:count].tolist():
                spans.append(Span(self._names[name], *(moment / 1e9 for moment in times)))
        return spans

    def attach(self, note: bytes) -> None:
        """Appends these words to the headers of the next calls."""
        self._native.hvdtape_attach(self.number, note)

    def header(self, identity: Sequence[int]) -> np.ndarray:
        words, header = np.array(identity, np.int64), np.empty(HEADER_WORDS, np.int64)
        self._native.hvdtape_header(self.number, words.ctypes.data, header.ctypes.data)
        return header

    def keep_headers(self, headers: np.ndarray) -> None:
        self._native.hvdtape_keep_headers(self.number, headers.ctypes.data, len(headers))

    def last_headers(self, ranks: int) -> np.ndarray:
        headers = np.zeros((ranks, HEADER_WORDS), np.int64)
        self._native.hvdtape_last_headers(self.number, headers.ctypes.data, ranks)
        return headers

    # The rest adds ops to a graph. Each method takes a token to wait for, and returns the next.

    def wait_settings(self, name: str, identity: Sequence[int] | None) -> list[int]:
        """Returns the settings of an op that begins a wait. With an `identity` it begins a new
        call, and without one it continues the current call."""
        return [self.number, self.index(name), identity is not None, *(identity or [0] * 5)]

    def begin(
        self, token: tf.Tensor, name: str, identity: Sequence[int] | None = None
    ) -> list[tf.Tensor]:
        """Begins a wait, and returns the token, a ticket and the header. TensorFlow frees the
        ticket when the step ends or fails, which ends the wait."""
        results = [ops.TICKET, tf.TensorSpec([HEADER_WORDS], tf.int64)]
        return ops.run("Begin", token, self.wait_settings(name, identity), (), results)

    def mark_inputs_ready(self, token: tf.Tensor, ticket: tf.Tensor) -> tf.Tensor:
        return ops.run("Mark", token, [self.number], [ticket])[0]

    def compare(self, token: tf.Tensor, headers: tf.Tensor) -> tf.Tensor:
        """Keeps the headers, and returns whether the ranks disagree."""
        return ops.run("Compare", token, [self.number], [headers], [tf.TensorSpec([], tf.bool)])[1]

    def end_call(self, token: tf.Tensor | int, ticket: tf.Tensor | int, cost: Cost) -> tf.Tensor:
        """Ends a call's wait and counts its cost. A ticket of 0 means that there was no wait."""
        inputs = [tf.convert_to_tensor(value, tf.int64) for value in (ticket, cost.bytes_sent)]
        return ops.run("End", token, [self.number, cost.calls, cost.reductions, 0], inputs)[0]

    def calls_ended(self) -> tf.Tensor:
        """Adds an op that reads how many calls have ended by the time that it runs."""
        return ops.run("Calls", 0, [self.number], (), [tf.TensorSpec([], tf.int64)])[1]

    def index(self, name: str) -> int:
        """The number by which the native ledger knows a name."""
        if name not in self._names:
            self._names.append(name)
        return self._names.index(name)


def ranks_disagree(headers: np.ndarray) -> bool:
    return bool(load().functions.hvdtape_ranks_disagree(headers.ctypes.data, len(headers)))
