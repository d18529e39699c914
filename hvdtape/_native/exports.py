"""The functions of `src/exports.cc`. They need no TensorFlow."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

PATH = Path(__file__).with_name("libhvdtape.so")
HEADER_WORDS = 24
Review = ctypes.CFUNCTYPE(c_size_t, c_int64, c_int64, c_bool, c_void_p, c_size_t)
_ERROR = (c_char_p, c_size_t)
# The result, and then the arguments.
_SIGNATURES = {
    "start": (c_bool, Review),
    "xla_handler": (c_void_p, c_char_p, c_bool),
    "best_instructions": (c_int64,),
    "row_bytes": (c_size_t, c_int64),
    "shard_bytes": (None, c_int64, c_void_p, c_size_t, c_void_p, c_size_t),
    "ledger_open": (c_int64,),
    "begin_wait": (c_int64, c_int64, c_int64, c_bool),
    "agree": (c_int, c_void_p, c_void_p, *_ERROR),
    "end_wait": (None, c_int64, c_int64),
    "count": (None, c_int64, c_int64, c_int64, c_int64),
    "updates": (c_void_p, c_int64, c_int64),
    "dismiss_refusals": (None, c_int64),
    "set_join_factor": (None, c_int64, c_float),
    "read_totals": (None, c_int64, c_void_p),
    "set_recording": (None, c_int64, c_bool),
    "take_spans": (c_size_t, c_int64, c_void_p, c_size_t),
    "attach": (None, c_int64, c_void_p),
    "header": (None, c_int64, c_void_p, c_void_p),
    "keep_headers": (None, c_int64, c_void_p, c_size_t),
    "last_headers": (None, c_int64, c_void_p, c_size_t),
    "ranks_disagree": (c_bool, c_void_p, c_size_t),
    "create_segment": (c_int,),
    "group_open": (c_int64, c_int, c_size_t, c_void_p, c_size_t, c_double, *_ERROR),
    "mpi_open": (c_int64, c_void_p, c_size_t, c_size_t, c_bool),
    "mpi_set_couriers": (None, c_int64, c_int64, c_void_p, c_void_p, c_size_t),
    "group_allgather": (c_int, c_int64, c_char_p, c_size_t, c_void_p, *_ERROR),
    "group_set_interruptible": (None, c_int64, c_bool),
    "group_leave": (None, c_int64, c_char_p),
    "group_close": (None, c_int64),
    "nccl_load": (c_int, c_char_p, c_char_p, c_int, *_ERROR),
    "nccl_make_id": (None, c_void_p, *_ERROR),
    "nccl_open": (c_int64, c_int64, c_int, c_int, c_bool),
    "nccl_connect": (None, c_int64, c_char_p, *_ERROR),
    "nccl_settle": (c_bool, c_int64, c_int64, *_ERROR),
    "nccl_abort": (None, c_int64, *_ERROR),
    "nccl_close": (None, c_int64, *_ERROR),
    "reduce_block": (
        *(None, c_int64, c_int64, c_int64, c_void_p, c_size_t),
        *(c_float, c_int64, c_uint32, c_void_p, c_void_p),
    ),
}


@functools.cache
def functions() -> ctypes.CDLL:
    """Loads the library. In a process with TensorFlow, call `library.load` first, or TensorFlow
    will not find the ops."""
    library = ctypes.CDLL(str(PATH), use_errno=True)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"hvdtape_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def checked(function: Callable[..., int], *arguments: object) -> int:
    """Calls a native function that can fail, and raises the error that it reports as an
    `OSError`."""
    error = ctypes.create_string_buffer(2048)
    result = function(*arguments, error, len(error))
    if error.value:
        raise OSError(error.value.decode(errors="replace"))
    return result
