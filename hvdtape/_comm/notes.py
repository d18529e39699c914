"""Notes are small byte strings, one from each member. NumPy reads them all with no Python loop."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from hvdtape._comm import chunks
from hvdtape._comm.engines.native import NativeEngine
from hvdtape._comm.engines.protocol import Engine
from hvdtape._compat.placement import HOST

WORDS = 15
"""The number of int64 words in a first message, which holds the note's length, and a short note."""
SHORT_BYTES = 8 * (WORDS - 1)
_DIGEST_BYTES = 8


class Stack(NamedTuple):
    """The arrays of all members that sent the same shapes, stacked along a new first axis."""

    members: np.ndarray
    arrays: list[np.ndarray]


class Notes:
    def __init__(self, data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> None:
        self._data, self._starts, self._lengths = data, starts, lengths

    @classmethod
    def alone(cls, note: bytes) -> "Notes":
        return cls(np.frombuffer(note, np.uint8), np.zeros(1, int), np.array([len(note)]))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, member: int) -> bytes:
        start = self._starts[member]
        return self._data[start : start + self._lengths[member]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        """Yields each member's note. This takes a Python step for each, so keep it out of hot
        paths."""
        return map(self.__getitem__, range(len(self)))

    def without_empty(self) -> "Notes":
        """Drops the empty notes, which come from ranks that have joined."""
        chosen = self._lengths > 0
        return Notes(self._data, self._starts[chosen], self._lengths[chosen])

    def heads(self, dtype: np.dtype) -> np.ndarray:
        """Returns the first value of each note."""
        return self._columns(0, dtype.itemsize, np.arange(len(self))).view(dtype)[:, 0]

    def distinct(self, start: int = 0) -> dict[int, bytes]:
        """The different notes from byte `start` on, each under the first member that sent it."""
        firsts = [int(members[0]) for members in self._groups(start, None)]
        return {member: self[member][start:] for member in firsts}

    def stacks(self) -> list[Stack]:
        """Decodes notes that were made by `of_arrays`."""
        stacks = []
        for members in self._groups(0, _DIGEST_BYTES):
            first = self[members[0]]
            end = first.index(b"\n", _DIGEST_BYTES)
            fields = [
                ("", dtype, tuple(shape)) for dtype, shape in json.loads(first[_DIGEST_BYTES:end])
            ]
            records = np.ndarray(len(members), fields, self._columns(end + 1, len(first), members))
            arrays = [records[name] for name in records.dtype.names or ()]
            stacks.append(Stack(members, arrays))
        return stacks

    def _groups(self, start: int, stop: int | None) -> list[np.ndarray]:
        """Groups the members whose notes have one length and agree in these bytes, in order of
        rank."""
        groups = []
        for length in np.unique(self._lengths):
            members = np.flatnonzero(self._lengths == length)
            rows = self._columns(start, stop or length, members)
            if (rows == rows[0]).all():
                groups.append(members)
                continue
            kinds = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_inverse=True)[1]
            ends = np.cumsum(np.bincount(kinds))[:-1]
            groups += np.split(members[np.argsort(kinds, kind="stable")], ends)
        return sorted(groups, key=lambda members: members[0])

    def _columns(self, start: int, stop: int, members: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(self._data, stop - start)
        return np.ascontiguousarray(windows[self._starts[members] + start])


def of_arrays(values: Sequence[np.ndarray]) -> bytes:
    # NumPy has no name for bfloat16, and float32 holds each one exactly.
    arrays = [value.astype(np.float32) if value.dtype.kind == "V" else value for value in values]
    if any(array.dtype.hasobject for array in arrays):
        raise TypeError("Only numbers and single strings can be combined. Log something else.")
    layout = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
    digest = hashlib.sha256(layout).digest()[:_DIGEST_BYTES]
    return b"".join([digest, layout, b"\n", *(array.tobytes() for array in arrays)])


def first_words(note: bytes) -> bytes:
    return len(note).to_bytes(8, "little") + note[:SHORT_BYTES].ljust(SHORT_BYTES, b"\0")


def complete(engine: Engine, words: np.ndarray, own: bytes) -> Notes:
    """Builds the notes from every member's `first_words`. If one did not fit, gathers all in
    full."""
    lengths = words[:, 0]
    if lengths.max() <= SHORT_BYTES:
        texts = np.ascontiguousarray(words[:, 1:]).view(np.uint8)
        return Notes(texts.reshape(-1), np.arange(len(words)) * SHORT_BYTES, lengths)
    with tf.device(HOST):
        data = tf.constant(np.frombuffer(own, np.uint8))
        if lengths.sum() <= (engine.max_bytes or np.inf):
            joined = engine.allgather(data, "hvdtape_notes")
        else:
            joined = chunks.allgather(engine, data, "hvdtape_notes", tf.constant(lengths))
    return Notes(np.asarray(memoryview(joined)), np.cumsum(lengths) - lengths, lengths)


def gather(engine: Engine, own: bytes) -> Notes:
    """Gathers a note from each member, eagerly and without a header."""
    words = np.frombuffer(first_words(own), np.int64)
    return complete(engine, gather_words(engine, words, "hvdtape_bytes"), own)


def gather_words(engine: Engine, own: np.ndarray, key: str) -> np.ndarray:
    """Eagerly gathers a row of a few int64 words from each member."""
    if isinstance(engine, NativeEngine):
        return engine.group.allgather_short(own)
    with tf.device(HOST):
        return np.asarray(engine.allgather(tf.constant(own[None]), key).numpy())
