"""Before each call the ranks gather a header, which shows whether they all make the same call.

A header has the same key and shape for every call. So ranks that disagree still meet, and Horovod
answers from its cache. The ledger writes it, as int64 words: the call's digest, the three digests
of its `TensorOrder`, whether its messages have their own keys, the microseconds that the rank has
waited so far, the collectives that it has launched, whether a check has failed on its GPU, a note's
serial number and length, and the note if it fits.
"""

import json
import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm import notes
from hvdtape._comm.calls import JOIN, Call, MismatchError, RefusalError, digest_of, find_mismatch
from hvdtape._comm.engines.native import NativeEngine
from hvdtape._comm.engines.protocol import Engine
from hvdtape._comm.messages import EarlyMessage
from hvdtape._comm.notes import Notes
from hvdtape._compat.errors import is_horovod_style
from hvdtape._compat.log import logger
from hvdtape._compat.placement import on_host
from hvdtape._native import library
from hvdtape._native.ledger import Ledger, ranks_disagree

_KEY = "hvdtape_header"
_OWN_KEYS, _WAITED, _SERIAL, _NOTE = 4, 5, 8, 9
_OUT_OF_STEP = (
    "Ranks {} have launched different numbers of collectives. An error must have ended a step on "
    "some of them only, and the job cannot go on after that."
)


class Headers:
    def __init__(self, engine: Engine, members: Sequence[int], ledger: Ledger) -> None:
        self.engine = engine
        """The engine that carries the headers."""
        self.members = members
        self._ledger = ledger
        self._serial = 0
        self._short_notes: tuple[bytes, Notes] | None = None
        self._traced: dict[int, Call] = {}
        library.reviewers[ledger.number] = self

    def attach(self, note: bytes) -> None:
        """Sends a short note along with the next calls' headers, which saves a round trip."""
        assert len(note) <= notes.SHORT_BYTES
        self._serial += 1
        self._ledger.attach(_words(note, self._serial))

    def attached_notes(self) -> Notes | None:
        """Every rank's note, if a call has carried this rank's since `attach`."""
        headers = self._ledger.last_headers(self.engine.size)
        has_it = headers[self.engine.rank, _SERIAL] == self._serial
        return self._notes(headers, b"") if has_it else None

    def seconds_waited(self) -> np.ndarray:
        """Returns how long each rank has waited in collectives, up to the last call."""
        return np.asarray(self._ledger.last_headers(self.engine.size)[:, _WAITED] / 1e6)

    def agree(self, call: Call, own_keys: bool, eager: bool) -> bool:
        """Raises unless all ranks make `call`. Returns whether any uses the call's own keys."""
        headers, _ = self._gather(call, None, own_keys, eager)
        self._ledger.keep_headers(headers)
        return bool(headers[:, _OWN_KEYS].any())

    def exchange(self, call: Call, note: bytes) -> Notes:
        """Raises unless all ranks make `call`. Returns their notes, of any length."""
        return self._notes(self._gather(call, note, False, eager=True)[0], note)

    def follow(self, join: Call) -> tuple[Call, bool]:
        """On a rank that has joined, returns the others' next call, and whether that has its own
        keys."""
        headers, call = self._gather(join, b"", own_keys=False, eager=True)
        self._notes(headers, b"")
        return call, bool(headers[:, _OWN_KEYS].any())

    def differ_in_graph(self, call: Call, token: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Adds the ops that gather the headers. Returns whether ranks disagree, and a ticket."""
        with on_host():
            token, ticket, header = self._ledger.begin(token, call.name, identity_of(call, True))
            headers = self.engine.allgather(tf.reshape(header, [1, -1]), _KEY)
            return self._ledger.compare(token, headers), ticket

    def agreement_settings(self, call: Call) -> list[int]:
        """Returns the settings of a native op that gathers and compares the call's headers."""
        assert isinstance(self.engine, NativeEngine)
        code = tf.errors.FAILED_PRECONDITION if is_horovod_style() else tf.errors.UNKNOWN
        number = digest_of(call.to_json())
        self._traced[number] = call
        wait = self._ledger.wait_settings(call.name, identity_of(call, True))
        return [*wait, self.engine.group.number, number, logger.isEnabledFor(logging.DEBUG), code]

    def review(self, number: int, ranks_disagree: bool) -> None:
        """Called back by a native op that has gathered the headers, to explain a mismatch or to
        log."""
        own = self._traced[number]
        if ranks_disagree:
            self.resolve(own, (), eager=False)
        log_call(own)

    def resolve(self, call: Call, early: Sequence[EarlyMessage], eager: bool) -> Call:
        """Handles headers that differ, on every rank. If the cause is that some ranks have joined,
        returns the others' call. Otherwise it completes all early messages, and raises."""
        totals = self._ledger.read()
        own = [call.to_json(), early, eager, totals.refusal, totals.collectives_launched]
        everyones = notes.gather(self.engine, json.dumps(own).encode())
        distinct = everyones.distinct()
        described, lists, eagers, refusals, launched = zip(
            *map(json.loads, distinct.values()), strict=True
        )
        ranks = [self.members[member] for member in distinct]
        calls = dict(zip(ranks, map(Call.from_json, described), strict=True))
        error: MismatchError | None
        if len(set(launched)) > 1:
            error = MismatchError(None, None, _OUT_OF_STEP.format(ranks))
        elif any(refusals):
            self._ledger.dismiss_refusals()
            error = RefusalError(None, None, next(filter(None, refusals)))
        elif (error := find_mismatch(calls, all(eagers))) is None:
            pairs = zip(distinct.values(), calls.values(), strict=True)
            gone = {text for text, found in pairs if found == JOIN and not found.given_name}
            absent = sum(map(gone.__contains__, everyones))
            self._ledger.set_join_factor(self.engine.size / (self.engine.size - absent))
            return next(found for found in calls.values() if found != JOIN)
        self._ledger.set_join_factor(1.0)  # The error also ends every rank's `join`.
        sent = {entry.message.key for entry in early}
        for entry in (EarlyMessage.from_json(fields) for found in lists for fields in found):
            if entry.message.key not in sent:
                sent.add(entry.message.key)
                entry.answer(self.engine)
        if any(lists):  # Raising cancels the step, so no rank raises until all have answered.
            notes.gather(self.engine, b"")
        raise error

    def _gather(
        self, call: Call, note: bytes | None, own_keys: bool, eager: bool
    ) -> tuple[np.ndarray, Call]:
        """Gathers the headers eagerly. If there is a `note`, it replaces the attached one."""
        header = self._ledger.header(identity_of(call, own_keys))
        if note is not None:
            header[_SERIAL:] = np.frombuffer(_words(note), np.int64)
        headers = notes.gather_words(self.engine, header, _KEY)
        return headers, self.resolve(call, (), eager) if ranks_disagree(headers) else call

    def _notes(self, headers: np.ndarray, own: bytes) -> Notes:
        """Returns the same object while the ranks send the same short notes, as they mostly do."""
        words = headers[:, _NOTE:]
        if self._short_notes and self._short_notes[0] == words.tobytes():
            return self._short_notes[1]
        found = notes.complete(self.engine, words, own)
        if words[:, 0].max() <= notes.SHORT_BYTES:
            self._short_notes = words.tobytes(), found
        return found


def log_call(call: Call) -> None:
    logger.debug("%s of %d tensors %s", call.name, len(call.tensors), call.settings)


def identity_of(call: Call, own_keys: bool) -> list[int]:
    return [call.digest, *call.order, own_keys]


def _words(note: bytes, serial: int = 0) -> bytes:
    """Encodes a note as the last words of a header."""
    return serial.to_bytes(8, "little") + notes.first_words(note)
