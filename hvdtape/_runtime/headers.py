"""With each call the ranks gather a header, so that none uses data that it has misread.

A header has one key and one shape for every call. So ranks that disagree still meet, and Horovod
answers from its cache. Its int64 words are the call's digest, the three of its arrangement,
whether its messages have keys of their own, the microseconds that the rank has waited so far in
Python and in graphs, a note's serial number and length, and the note if it fits.
"""

import json
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._engines.protocol import Engine, ProcessEngine
from hvdtape._placement import HOST, on_host
from hvdtape._runtime import pieces
from hvdtape._runtime.calls import JOIN, Call, find_mismatch
from hvdtape._runtime.host import HostVariable
from hvdtape._runtime.messages import EarlyMessage
from hvdtape._runtime.stopwatch import Stopwatch

_OWN_KEYS, _WAITED_IN_PYTHON, _WAITED_IN_GRAPHS, _SERIAL, _LENGTH, _NOTE = range(4, 10)
_WORDS = 22
# What a word counts if it differs from rank 0's. Two points are a mismatch; see `Arrangement`.
_POINTS = np.array([4, -2, 1, 1] + [0] * (_WORDS - 4), np.int64)
_NOTE_BYTES = 8 * (_WORDS - _NOTE)


class Headers:
    def __init__(self, engine: ProcessEngine, stopwatch: Stopwatch) -> None:
        self._engine = engine
        self._stopwatch = stopwatch
        self._attached = _words(b"")
        self._attached_in_graph = HostVariable(self._attached)
        self._last = np.zeros((engine.size, _WORDS), np.int64)
        self._last_in_graph = HostVariable(self._last)

    def attach(self, note: bytes) -> None:
        """Has the next calls carry a short note, which saves it a round of its own."""
        assert len(note) <= _NOTE_BYTES
        self._attached = _words(note, serial=self._attached[_SERIAL] + 1)
        self._attached_in_graph.write(self._attached)

    def attached_notes(self) -> list[bytes] | None:
        """Every rank's note, if a call has carried this rank's since `attach`."""
        for read in (lambda: self._last, self._last_in_graph.read):
            if (headers := read())[self._engine.rank, _SERIAL] == self._attached[_SERIAL]:
                return _notes(headers)
        return None

    def seconds_waited(self) -> np.ndarray:
        """By each rank, up to the last call."""
        latest = np.maximum(self._last, self._last_in_graph.read())
        return np.asarray(latest[:, _WAITED_IN_PYTHON] + latest[:, _WAITED_IN_GRAPHS]) / 1e6

    def agree(self, call: Call, own_keys: bool, eager: bool) -> bool:
        """Raises unless all ranks make `call`. Returns whether any uses the call's own keys."""
        self._last, _ = self._gather(call, self._attached, own_keys, eager)
        return bool(self._last[:, _OWN_KEYS].any())

    def exchange(self, call: Call, note: bytes) -> list[bytes]:
        """Raises unless all ranks make `call`. Returns their notes, of any length."""
        return self._all_notes(self._gather(call, _words(note), False, eager=True)[0], note)

    def follow(self) -> tuple[Call, bool]:
        """For a rank that has joined: the others' next call, and whether it has its own keys."""
        headers, call = self._gather(JOIN, _words(b""), own_keys=False, eager=True)
        self._all_notes(headers, b"")
        return call, bool(headers[:, _OWN_KEYS].any())

    def differ_in_graph(self, call: Call, gate: tf.Tensor) -> tf.Tensor:
        """Adds the ops that gather the headers. Returns whether the ranks disagree."""
        with on_host():
            with tf.control_dependencies([gate]):
                header = self._attached_in_graph.in_graph + _start(call, own_keys=True)[None]
                place = np.eye(_WORDS)[_WAITED_IN_GRAPHS] * 1e6
                header += tf.cast(self._stopwatch.waited_in_graphs.in_graph * place, tf.int64)
            headers = tf.ensure_shape(self._send(header), self._last.shape)
            self._last_in_graph.in_graph.assign(headers, read_value=False)
            points = tf.where(headers == headers[:1], np.int64(0), _POINTS)
            return tf.reduce_max(tf.reduce_sum(points, axis=1)) >= 2

    def resolve(self, call: Call, early: Sequence[EarlyMessage], eager: bool) -> Call:
        """Every rank runs this if the headers differ. Returns the call that goes on although
        some ranks have joined, or raises and leaves no message under way."""
        own = json.dumps([call.to_json(), early, eager]).encode()
        notes, lists, eagers = zip(*map(json.loads, gather_bytes(self._engine, own)), strict=True)
        calls = dict(zip(self._engine.members, map(Call.from_json, notes), strict=True))
        if (error := find_mismatch(calls, all(eagers))) is None:
            return next(found for found in calls.values() if found != JOIN)
        sent = {entry.message.key for entry in early}
        for entry in (EarlyMessage.from_json(fields) for found in lists for fields in found):
            if entry.message.key not in sent:
                sent.add(entry.message.key)
                entry.answer(self._engine)
        if any(lists):  # An error cancels its step, so none raises until all have answered.
            gather_bytes(self._engine, b"")
        raise error

    def _gather(
        self, call: Call, words: np.ndarray, own_keys: bool, eager: bool
    ) -> tuple[np.ndarray, Call]:
        header = words + _start(call, own_keys)
        header[_WAITED_IN_PYTHON] = self._stopwatch.waited_in_python * 1e6
        with tf.device(HOST):
            headers = np.asarray(self._send(tf.constant(header[None])).numpy())
        differ = ((headers != headers[0]) @ _POINTS).max() >= 2
        return headers, self.resolve(call, (), eager) if differ else call

    def _all_notes(self, headers: np.ndarray, own: bytes) -> list[bytes]:
        if (lengths := headers[:, _LENGTH]).max() <= _NOTE_BYTES:
            return _notes(headers)
        with tf.device(HOST):
            data, counts = tf.constant(np.frombuffer(own, np.uint8)), tf.constant(lengths)
            joined = pieces.allgather(self._engine, data, "hvdtape_notes", counts).numpy()
        return [note.tobytes() for note in np.split(joined, np.cumsum(lengths)[:-1])]

    def _send(self, header: tf.Tensor) -> tf.Tensor:
        return self._engine.allgather(header, "hvdtape_header")


def gather_bytes(engine: Engine, own: bytes) -> list[bytes]:
    """Eagerly gathers a string of any length from each member."""
    words = np.frombuffer(len(own).to_bytes(8, "little") + own + bytes(-len(own) % 8), np.int64)
    with tf.device(HOST):
        rest = engine.allgather(tf.constant(words), "hvdtape_bytes").numpy()
    found = []
    while len(rest):
        length, end = int(rest[0]), 1 + (int(rest[0]) + 7) // 8
        found.append(rest[1:end].tobytes()[:length])
        rest = rest[end:]
    return found


def _start(call: Call, own_keys: bool) -> np.ndarray:
    words = np.zeros(_WORDS, np.int64)
    words[: _OWN_KEYS + 1] = call.digest, *call.arrangement, own_keys
    return words


def _words(note: bytes, serial: int = 0) -> np.ndarray:
    words = np.zeros(_WORDS, np.int64)
    words[_SERIAL:_NOTE] = serial, len(note)
    words[_NOTE:] = np.frombuffer(note[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0"), np.int64)
    return words


def _notes(headers: np.ndarray) -> list[bytes]:
    return [header[_NOTE:].tobytes()[: header[_LENGTH]] for header in headers]
