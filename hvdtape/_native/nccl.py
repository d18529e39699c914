"""Loads NCCL into the native library, and joins ranks with it. This needs no TensorFlow."""

import ctypes
import importlib.util
import os
from pathlib import Path

from hvdtape._native.exports import checked, functions

DRIVER = "libcuda.so.1"
_NCCL = "libnccl.so.2"
_ID_BYTES = 128
_PATIENCE_MILLISECONDS = 50


def library_path() -> str:
    """Returns the path of NCCL in NVIDIA's wheel, or else the name of the system's library."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    paths = (Path(folder, "nccl", "lib", _NCCL) for folder in folders)
    return str(next(filter(Path.exists, paths), _NCCL))


def obstacle_to_loading() -> str:
    """Returns why NCCL cannot be loaded, or an empty string. It initializes no GPU."""
    try:
        ctypes.CDLL(library_path())
    except OSError as error:
        return f"NCCL does not load ({error}), and hvdtape's `cuda` extra would install it"
    return ""


def load(ordinal: int) -> str:
    """Loads NCCL for the GPU with this CUDA ordinal, and returns NCCL's version."""
    paths = map(os.fsencode, (DRIVER, library_path()))
    version = checked(functions().hvdtape_nccl_load, *paths, ordinal)
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def make_id() -> str:
    """Makes the ID of a new communicator. One rank calls this, and then listens for the others."""
    made = ctypes.create_string_buffer(_ID_BYTES)
    checked(functions().hvdtape_nccl_make_id, made)
    return made.raw.hex()


class NcclGroup:
    """An NCCL communicator. Its methods raise an `OSError` once NCCL has failed."""

    def __init__(self, ledger: int, rank: int, size: int, may_abort: bool) -> None:
        self._native = functions()
        self.number = int(self._native.hvdtape_nccl_open(ledger, rank, size, may_abort))

    def connect(self, unique_id: str) -> None:
        checked(self._native.hvdtape_nccl_connect, self.number, bytes.fromhex(unique_id))

    def check(self) -> None:
        checked(self._native.hvdtape_nccl_settle, self.number, 0)

    def settle(self) -> None:
        """Waits for every transfer. It waits in short turns, so that Python can handle signals."""
        while not checked(self._native.hvdtape_nccl_settle, self.number, _PATIENCE_MILLISECONDS):
            pass

    def abort(self) -> None:
        checked(self._native.hvdtape_nccl_abort, self.number)

    def close(self) -> None:
        checked(self._native.hvdtape_nccl_close, self.number)
