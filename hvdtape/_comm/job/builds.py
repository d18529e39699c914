"""Horovod's queries about how it was built and started. Without Horovod, MPI is what there is."""

from hvdtape._comm.engines.horovod import load_horovod
from hvdtape._comm.engines.launcher import horovod_is_installed
from hvdtape._comm.job import current


def _built(query: str) -> int:
    return int(getattr(load_horovod(), query)()) if horovod_is_installed() else 0


def nccl_built() -> int:
    """Returns the version code of the NCCL that Horovod was built with, or 0.

    Examples:
        >>> gpus_talk_directly = hvd.nccl_built() > 0
    """
    return _built("nccl_built")


def cuda_built() -> bool:
    """Returns whether Horovod was built with CUDA.

    Examples:
        >>> device = "GPU" if hvd.cuda_built() else "CPU"
    """
    return bool(_built("cuda_built"))


def rocm_built() -> bool:
    """Returns whether Horovod was built with ROCm.

    Examples:
        >>> hvd.rocm_built()
        False
    """
    return bool(_built("rocm_built"))


def ddl_built() -> bool:
    """Returns whether Horovod was built with DDL.

    Examples:
        >>> hvd.ddl_built()
        False
    """
    return bool(_built("ddl_built"))


def ccl_built() -> bool:
    """Returns whether Horovod was built with oneCCL.

    Examples:
        >>> hvd.ccl_built()
        False
    """
    return bool(_built("ccl_built"))


def gloo_built() -> bool:
    """Returns whether Horovod was built with Gloo.

    Examples:
        >>> can_be_elastic = hvd.gloo_built()
    """
    return bool(_built("gloo_built"))


def mpi_built() -> bool:
    """Returns whether Horovod was built with MPI, or is absent, which leaves the MPI engine.

    Examples:
        >>> hvd.mpi_built()
        True
    """
    return not horovod_is_installed() or bool(_built("mpi_built"))


def gloo_enabled() -> bool:
    """Returns whether this job's ranks talk through Gloo.

    Examples:
        >>> hvd.gloo_enabled()
        False
    """
    return current.job().backend == "horovod" and bool(load_horovod().gloo_enabled())


def mpi_enabled() -> bool:
    """Returns whether this job's ranks talk through MPI.

    Examples:
        >>> hvd.mpi_enabled()
        True
    """
    return current.job().backend != "single" and not gloo_enabled()


def mpi_threads_supported() -> bool:
    """Returns whether several threads of this job may call MPI at once.

    Examples:
        >>> hvd.mpi_threads_supported()
        True
    """
    if not mpi_enabled():
        return False
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE
