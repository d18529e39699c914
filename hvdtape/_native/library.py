"""Loads the library, and knows the signatures of `src/exports.cc`."""

import ctypes
import functools
import weakref
from ctypes import c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

import tensorflow as tf

_PATH = Path(__file__).with_name("libhvdtape.so")
_Review = ctypes.CFUNCTYPE(c_size_t, c_int64, c_void_p, c_size_t, c_bool, c_void_p, c_size_t)
# The result, and then the arguments.
_SIGNATURES = {
    "start": (c_bool, _Review),
    "best_instructions": (c_int64,),
    "row_bytes": (c_size_t, c_int64),
    "ledger_open": (c_int64,),
    "begin_wait": (c_int64, c_int64, c_int64, c_bool),
    "end_wait": (None, c_int64, c_int64),
    "count_call": (None, c_int64, c_bool, c_int64),
    "read_totals": (None, c_int64, c_void_p),
    "set_recording": (None, c_int64, c_bool),
    "take_spans": (c_size_t, c_int64, c_void_p, c_size_t),
    "attach": (None, c_int64, c_void_p),
    "header": (None, c_int64, c_void_p, c_void_p),
    "keep_headers": (None, c_int64, c_void_p, c_size_t),
    "last_headers": (None, c_int64, c_void_p, c_size_t),
    "ranks_disagree": (c_bool, c_void_p, c_size_t),
    "create_segment": (c_int,),
    "group_open": (c_int64, c_int, c_size_t, c_void_p, c_size_t, c_double, c_char_p, c_size_t),
    "group_set_interruptible": (None, c_int64, c_bool),
    "group_leave": (None, c_int64, c_char_p),
    "group_close": (None, c_int64),
    "reduce_block": (
        *(None, c_int64, c_int64, c_int64, c_void_p, c_size_t),
        *(c_float, c_int64, c_uint32, c_void_p, c_void_p),
    ),
}
INSTRUCTIONS = ("portable", "AVX2", "AVX-512")


class Reviewer(Protocol):
    def review(self, call: bytes, ranks_disagree: bool) -> None:
        """Runs in the middle of a step, and raises to end it."""


reviewers: weakref.WeakValueDictionary[int, Reviewer] = weakref.WeakValueDictionary()
"""By the number of their ledger."""


class Library(NamedTuple):
    functions: ctypes.CDLL
    ops: ModuleType
    has_custom_calls: bool


@functools.cache
def load() -> Library:
    if not _PATH.exists():
        raise RuntimeError(
            f"hvdtape's native library is missing from {_PATH.parent}. Install hvdtape with pip, "
            "which builds it: in a checkout, run `pip install --editable .`."
        )
    ops = tf.load_op_library(str(_PATH))
    if not hasattr(ops, "HvdtapeEnd"):
        raise RuntimeError(
            f"TensorFlow {tf.__version__} lacks a C function that hvdtape's native library needs. "
            "Install one of the versions that hvdtape's manual lists as tested."
        )
    functions = ctypes.CDLL(str(_PATH), use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(functions, f"hvdtape_{name}")
        function.restype, function.argtypes = result, arguments
    return Library(functions, ops, functions.hvdtape_start(_review))


def best_instructions() -> str:
    return str(INSTRUCTIONS[load().functions.hvdtape_best_instructions()])


@_Review
def _review(ledger: int, call: int, length: int, disagree: bool, error: int, capacity: int) -> int:
    try:
        reviewers[ledger].review(ctypes.string_at(call, length), disagree)
    except BaseException as raised:  # ctypes would print it, and let the step go on.
        message = f"{type(raised).__name__}: {raised}".encode()[:capacity]
        ctypes.memmove(error, message, len(message))
        return len(message)
    return 0
