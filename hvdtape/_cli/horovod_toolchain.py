"""Finds what Horovod's build needs on this machine, and says what is missing."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path


class BuildError(Exception):
    """The build cannot go on. The message names the cause and the remedy."""


def search_path() -> str:
    """PATH with this environment's programs first, whether or not it is activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())


def require_compiler() -> None:
    compiler = os.environ.get("CXX", "c++")
    for program in (compiler, "make"):
        if not find_program(program):
            raise BuildError(
                f"Horovod is compiled from source, and `{program}` was not found. Install a C++ "
                "compiler and make (Debian, Ubuntu: apt-get install g++ make), or use the MPI "
                "backend, which compiles nothing."
            )


def mpi_switches() -> dict[str, str]:
    compiler = find_program("mpicxx")
    if compiler is None:
        return {"HOROVOD_WITHOUT_MPI": "1"}
    return {"HOROVOD_WITH_MPI": "1", "MPI_HOME": str(Path(compiler).parent.parent)}


def mpi_version() -> str:
    launcher = find_program("mpirun")
    if launcher is None:
        return ""
    return subprocess.run([launcher, "--version"], capture_output=True, text=True).stdout


def nccl_switches(links: Path) -> dict[str, str]:
    """Returns the environment for an NCCL build. It may create the folder `links`."""
    switches = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_LINK": "SHARED"}
    if "HOROVOD_CUDA_HOME" not in os.environ:
        nvcc = find_program("nvcc")
        if nvcc is None:
            raise BuildError(
                "--nccl needs the CUDA 12 toolkit, and `nvcc` was not found. Put it on PATH, or "
                "set HOROVOD_CUDA_HOME to the folder that holds bin/nvcc."
            )
        switches["HOROVOD_CUDA_HOME"] = str(Path(nvcc).parent.parent)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if wheel and wheel.submodule_search_locations and "HOROVOD_NCCL_HOME" not in os.environ:
        # TensorFlow loads this NCCL, so Horovod must too. The wheel has no name to link against.
        home = Path(next(iter(wheel.submodule_search_locations)))
        links.mkdir(parents=True, exist_ok=True)
        (links / "libnccl.so").unlink(missing_ok=True)
        (links / "libnccl.so").symlink_to(home / "lib" / "libnccl.so.2")
        switches |= {
            "HOROVOD_NCCL_INCLUDE": str(home / "include"),
            "HOROVOD_NCCL_LIB": str(links),
            "LDFLAGS": f"{os.environ.get('LDFLAGS', '')} -Wl,-rpath,{home / 'lib'}",
        }
    return switches
