"""Recognises the launcher that started this process, and the engines that are installed."""

import importlib.util
import os
from typing import NamedTuple

GLOO = "horovodrun --gloo"

# The innermost launcher first: horovodrun and mpirun may themselves run in a Slurm step.
_VARIABLES = (
    (GLOO, "HOROVOD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "MV2_COMM_WORLD_SIZE"),
    ("mpiexec", "PMI_SIZE"),
    ("srun", "SLURM_STEP_NUM_TASKS"),
)


class Launcher(NamedTuple):
    name: str
    size: int | None
    """How many processes it started, if it says."""


_LONE_TASKS = (Launcher("srun", 1), Launcher("mpiexec", 1))  # `srun --mpi=pmi2` looks like mpiexec.


def find_launcher() -> Launcher | None:
    for name, variable in _VARIABLES:
        if variable in os.environ:
            found = Launcher(name, int(os.environ[variable]))
            # `srun --pty bash` is how one gets a shell on a node, and needs no engine.
            is_lone_task = found in _LONE_TASKS and "SLURM_STEP_NUM_TASKS" in os.environ
            return None if is_lone_task else found
    return Launcher("a PMIx launcher", None) if "PMIX_RANK" in os.environ else None


def is_on_one_host() -> bool:
    """Whether the launcher has put several ranks on one host, and none elsewhere."""
    pairs = (
        ("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    )
    for size, local_size in pairs:
        if size in os.environ:
            return os.environ[size] == os.environ.get(local_size) != "1"
    return False


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def horovod_is_installed() -> bool:
    return importlib.util.find_spec("horovod") is not None
