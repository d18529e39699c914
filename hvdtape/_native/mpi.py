"""Hands the native library the MPI that mpi4py has loaded, whichever that is."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvdtape._native.group import Group, NativeGroup
from hvdtape._native.library import load

if TYPE_CHECKING:
    from mpi4py import MPI

_FUNCTIONS = ("Isend", "Irecv", "Ibcast", "Iallreduce", "Test", "Error_string")
_CONSTANTS = ("BYTE", "FLOAT", "DOUBLE", "INT32_T", "INT64_T", "SUM", "MIN", "MAX", "PROD")


class MpiGroup(NativeGroup):
    def __init__(self, comm: "MPI.Intracomm", allows_threads: bool) -> None:
        """Nothing else may send on `comm`, which must outlive the group."""
        from mpi4py import MPI

        library = ctypes.CDLL(MPI.__file__)  # A search in it includes the MPI that it links to.
        functions = (ctypes.cast(library[f"MPI_{name}"], ctypes.c_void_p) for name in _FUNCTIONS)
        words = [*(found.value or 0 for found in functions), comm.handle]
        words += [getattr(MPI, name).handle for name in _CONSTANTS]
        number = load().functions.hvdtape_mpi_open(
            _array(words), comm.rank, comm.size, allows_threads
        )
        super().__init__(number, comm.rank, comm.size, "This rank has left its MPI communicator.")

    def set_couriers(
        self, host: Group | None, of_host: Sequence[int], of_own_shard: Sequence[int]
    ) -> None:
        """Has the ranks of each host sum their values first. `src/mpi_group.h` has the details."""
        self._native.hvdtape_mpi_set_couriers(
            self.number,
            host.number if host else 0,
            _array(of_host),
            _array(of_own_shard),
            len(of_own_shard),
        )


def _array(words: Sequence[int]) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * len(words))(*words)
