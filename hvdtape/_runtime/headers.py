"""Before each call the ranks exchange a header, so that none sends data the others misread.

A header is the int64 words [digest of the call, n, n more words]. It has the same key for every
call, so ranks that disagree still meet, and then tell each other what they meant.
"""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._engines.protocol import Engine
from hvdtape._log import logger
from hvdtape._runtime.calls import Call, MismatchError
from hvdtape._runtime.ledger import ledger
from hvdtape._runtime.uncompiled import outside_xla

_HEADER, _REPORT = "hvdtape_header", "hvdtape_report"


def exchange(engine: Engine, call: Call, message: bytes) -> list[bytes]:
    """Eagerly gathers a message from each rank, in the header itself."""
    padded = message + bytes(-len(message) % 8)
    header = np.concatenate([[call.digest, len(message)], np.frombuffer(padded, np.int64)])
    with ledger.waiting(call):
        gathered = _gather(engine, tf.constant(header, tf.int64), _HEADER).numpy()
        digests, messages = _parse(gathered)
        if set(digests) != {call.digest}:
            raise _mismatch(gathered, _gather_descriptions(engine, call).numpy())
    logger.debug("%s", call.name)
    return messages


def agree(engine: Engine, call: Call, shapes: Sequence[tf.Tensor]) -> tf.Tensor:
    """Raises unless all ranks make `call` with these run-time shapes. Returns an int64 zero."""
    with outside_xla(), tf.device("/CPU:0"):
        zero = tf.constant(0, tf.int64) if tf.executing_eagerly() else ledger.read_in_graph("zero")
        header = tf.constant([call.digest, 0], tf.int64) + zero
        if shapes:
            words = tf.concat([tf.concat([shape, [-1]], 0) for shape in shapes], 0)
            header = tf.concat([header + [0, 8] * tf.size(words, tf.int64), words], 0)
        gathered = _gather(engine, header, _HEADER)
        repeated = tf.gather(header, tf.range(tf.size(gathered)) % tf.size(header))

        def proceed() -> tf.Tensor:
            if logger.isEnabledFor(logging.DEBUG):
                with tf.control_dependencies([tf.py_function(lambda: _log(call), [], tf.int64)]):
                    return tf.identity(zero)
            return zero

        def fail() -> tf.Tensor:
            descriptions = _gather_descriptions(engine, call, zero)
            with tf.control_dependencies([descriptions]):
                ledger.finish(call)
            if tf.executing_eagerly():
                _raise(gathered.numpy(), descriptions.numpy())
            with tf.control_dependencies([ledger.read_in_graph("zero")]):
                never = tf.numpy_function(_raise, [gathered, descriptions], tf.int64)
            return tf.reshape(never, [])

        return tf.cond(tf.reduce_all(gathered == repeated), proceed, fail)


def _log(call: Call) -> int:
    logger.debug("%s of %d tensors %s", call.name, len(call.tensors), dict(call.settings))
    return 0


def _gather(engine: Engine, words: tf.Tensor, key: str) -> tf.Tensor:
    with tf.device("/CPU:0"):
        gathered = engine.allgather(tf.bitcast(words, tf.float64), key)
        return tf.bitcast(tf.reshape(gathered, [-1]), tf.int64)


def _gather_descriptions(engine: Engine, call: Call, zero: tf.Tensor | int = 0) -> tf.Tensor:
    text = call.to_json() + b"\n"
    words = np.frombuffer(b" " * (-len(text) % 8) + text, np.int64)
    return _gather(engine, tf.constant(words) + zero, _REPORT)


def _parse(words: np.ndarray) -> tuple[list[int], list[bytes]]:
    digests, messages = [], []
    while len(words):
        length = int(words[1])
        end = 2 + (length + 7) // 8
        digests.append(int(words[0]))
        messages.append(words[2:end].tobytes()[:length])
        words = words[end:]
    return digests, messages


def _mismatch(headers: np.ndarray, descriptions: np.ndarray) -> MismatchError:
    calls = [Call.from_json(line) for line in descriptions.tobytes().splitlines()]
    digests, messages = _parse(headers)
    if len(set(digests)) == 1:  # Only the run-time shapes differ.
        calls = [
            dataclasses.replace(call, tensors=_with_shapes(call.tensors, message))
            for call, message in zip(calls, messages, strict=True)
        ]
    return MismatchError.between(calls)


def _with_shapes(dtypes: tuple[str, ...], message: bytes) -> tuple[str, ...]:
    words = np.frombuffer(message, np.int64)
    shapes = np.split(words, np.flatnonzero(words == -1)[:-1] + 1)
    return tuple(f"{d}{s[:-1].tolist()}" for d, s in zip(dtypes, shapes, strict=True))


def _raise(headers: np.ndarray, descriptions: np.ndarray) -> None:
    raise _mismatch(headers, descriptions)
