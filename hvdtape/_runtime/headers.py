"""With each call the ranks gather a header, so that none uses data that it has misread.

A header has one key and one shape for every call. So ranks that disagree still meet, and Horovod
answers from its cache. Its int64 words are the call's digest, the three of its arrangement,
whether its messages have keys of their own, a note's serial number and length, and the note if it
fits.
"""

import json
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._engines.protocol import Engine
from hvdtape._placement import HOST, on_host
from hvdtape._runtime.calls import Call, MismatchError
from hvdtape._runtime.host import HostVariable
from hvdtape._runtime.messages import EarlyMessage

_OWN_KEYS, _SERIAL, _LENGTH, _NOTE = range(4, 8)
_WORDS = 20
# What a word counts if it differs from rank 0's. Two points are a mismatch; see `Arrangement`.
_POINTS = np.array([4, -2, 1, 1] + [0] * (_WORDS - 4), np.int64)
_NOTE_BYTES = 8 * (_WORDS - _NOTE)


class Headers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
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

    def agree(self, call: Call, own_keys: bool, eager: bool) -> bool:
        """Raises unless all ranks make `call`. Returns whether any uses the call's own keys."""
        self._last = self._gather(call, self._attached, own_keys, eager)
        return bool(self._last[:, _OWN_KEYS].any())

    def exchange(self, call: Call, note: bytes) -> list[bytes]:
        """Raises unless all ranks make `call`. Returns their notes, of any length."""
        headers = self._gather(call, _words(note), own_keys=False, eager=True)
        fit = headers[:, _LENGTH].max() <= _NOTE_BYTES
        return _notes(headers) if fit else gather_bytes(self._engine, note)

    def differ_in_graph(self, call: Call, gate: tf.Tensor) -> tf.Tensor:
        """Adds the ops that gather the headers. Returns whether the ranks disagree."""
        with on_host():
            with tf.control_dependencies([gate]):
                header = self._attached_in_graph.in_graph + _start(call, own_keys=True)[None]
            headers = tf.ensure_shape(self._send(header), self._last.shape)
            self._last_in_graph.in_graph.assign(headers, read_value=False)
            points = tf.where(headers == headers[:1], np.int64(0), _POINTS)
            return tf.reduce_max(tf.reduce_sum(points, axis=1)) >= 2

    def raise_mismatch(self, call: Call, early: Sequence[EarlyMessage], eager: bool) -> None:
        """Every rank runs this after a disagreement. It leaves no message under way."""
        own = json.dumps([call.to_json(), early, eager]).encode()
        calls, lists, eagers = zip(*map(json.loads, gather_bytes(self._engine, own)), strict=True)
        sent = {entry.message.key for entry in early}
        for entry in (EarlyMessage.from_json(fields) for found in lists for fields in found):
            if entry.message.key not in sent:
                sent.add(entry.message.key)
                entry.answer(self._engine)
        if any(lists):  # An error cancels its step, so none raises until all have answered.
            gather_bytes(self._engine, b"")
        raise MismatchError.between([Call.from_json(found) for found in calls], all(eagers))

    def _gather(self, call: Call, words: np.ndarray, own_keys: bool, eager: bool) -> np.ndarray:
        with tf.device(HOST):
            headers = self._send(tf.constant((words + _start(call, own_keys))[None])).numpy()
        if ((headers != headers[0]) @ _POINTS).max() >= 2:
            self.raise_mismatch(call, (), eager)
        return np.asarray(headers)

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
    words[:_SERIAL] = call.digest, *call.arrangement, own_keys
    return words


def _words(note: bytes, serial: int = 0) -> np.ndarray:
    words = np.zeros(_WORDS, np.int64)
    words[_SERIAL:_NOTE] = serial, len(note)
    words[_NOTE:] = np.frombuffer(note[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0"), np.int64)
    return words


def _notes(headers: np.ndarray) -> list[bytes]:
    return [header[_NOTE:].tobytes()[: header[_LENGTH]] for header in headers]
