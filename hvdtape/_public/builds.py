"""Horovod's queries about how it was built and started. Without Horovod, MPI is what there is."""

from hvdtape._engines.horovod import load_horovod
from hvdtape._engines.launcher import horovod_is_installed
from hvdtape._job import current


def _built(query: str) -> int:
    return int(getattr(load_horovod(), query)()) if horovod_is_installed() else 0


def nccl_built() -> int:
    """The version code of the NCCL that Horovod was built with, or 0."""
    return _built("nccl_built")


def cuda_built() -> bool:
    """Whether Horovod was built with CUDA."""
    return bool(_built("cuda_built"))


def rocm_built() -> bool:
    """Whether Horovod was built with ROCm."""
    return bool(_built("rocm_built"))


def ddl_built() -> bool:
    """Whether Horovod was built with DDL."""
    return bool(_built("ddl_built"))


def ccl_built() -> bool:
    """Whether Horovod was built with oneCCL."""
    return bool(_built("ccl_built"))


def gloo_built() -> bool:
    """Whether Horovod was built with Gloo."""
    return bool(_built("gloo_built"))


def mpi_built() -> bool:
    """Whether Horovod was built with MPI, or is absent, which leaves the MPI engine."""
    return not horovod_is_installed() or bool(_built("mpi_built"))


def gloo_enabled() -> bool:
    """Whether this job's ranks talk through Gloo."""
    return current.job().backend == "horovod" and bool(load_horovod().gloo_enabled())


def mpi_enabled() -> bool:
    """Whether this job's ranks talk through MPI."""
    return current.job().backend != "single" and not gloo_enabled()


def mpi_threads_supported() -> bool:
    """Whether several threads of this job may call MPI at once."""
    if not mpi_enabled():
        return False
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
