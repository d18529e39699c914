"""Loads the library into TensorFlow."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

import tensorflow as tf

from hvdtape._native.exports import PATH, Review, functions

INSTRUCTIONS = ("portable", "AVX2", "AVX-512")
_ERRORS = {
    tf.errors.CANCELLED: tf.errors.CancelledError,
    tf.errors.INVALID_ARGUMENT: tf.errors.InvalidArgumentError,
    tf.errors.FAILED_PRECONDITION: tf.errors.FailedPreconditionError,
    tf.errors.ABORTED: tf.errors.AbortedError,
}


class Reviewer(Protocol):
    def review(self, number: int, ranks_disagree: bool) -> None:
        """Runs in the middle of a step, and raises to end it."""


reviewers: weakref.WeakValueDictionary[int, Reviewer] = weakref.WeakValueDictionary()
"""Each ledger's reviewer, by the ledger's number."""


class Library(NamedTuple):
    functions: ctypes.CDLL
    ops: ModuleType
    has_custom_calls: bool


@functools.cache
def load() -> Library:
    if not PATH.exists():
        raise RuntimeError(
            f"hvdtape's native library is missing from {PATH.parent}. Install hvdtape with pip, "
            "which builds it: in a checkout, run `pip install --editable .`."
        )
    ops = tf.load_op_library(str(PATH))
    if not hasattr(ops, "HvdtapeEnd"):
        raise RuntimeError(
            f"TensorFlow {tf.__version__} lacks a C function that hvdtape's native library needs. "
            "Install one of the versions that hvdtape's manual lists as tested."
        )
    return Library(functions(), ops, functions().hvdtape_start(_review))


class Raising:
    """Calls a native function that returns the code of its error, and raises what an op would."""

    def __init__(self, function: Callable[..., int]) -> None:
        self._function, self._message = function, ctypes.create_string_buffer(1 << 16)

    def __call__(self, *arguments: object) -> None:
        if code := self._function(*arguments, self._message, len(self._message)):
            message = self._message.value.decode(errors="replace")
            raise _ERRORS.get(code, tf.errors.UnknownError)(None, None, message)


def best_instructions() -> str:
    return str(INSTRUCTIONS[load().functions.hvdtape_best_instructions()])


@Review
def _review(ledger: int, call: int, disagree: bool, error: int, capacity: int) -> int:
    try:
        reviewers[ledger].review(call, disagree)
    except BaseException as raised:  # ctypes would print it, and let the step go on.
        message = f"{type(raised).__name__}: {raised}".encode()[:capacity]
        ctypes.memmove(error, message, len(message))
        return len(message)
    return 0
