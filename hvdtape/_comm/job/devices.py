"""Gives each rank a GPU of its own, or else its share of the cores."""

import contextlib
import os
from pathlib import Path

import tensorflow as tf

from hvdtape._comm.engines.launcher import is_elastic
from hvdtape._comm.engines.protocol import Topology
from hvdtape._comm.gpus import obstacle_to_own_nccl
from hvdtape._compat.log import logger

_RESERVE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"
_RESERVED_MB = 3072  # By itself TensorFlow leaves at most 1.8 GB, for its own libraries.
_THREADS = "TF_NUM_INTRAOP_THREADS"
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def set_up(topology: Topology, has_nccl: bool) -> None:
    """Chooses this rank's GPU and leaves memory for NCCL, without initializing any device."""
    if not tf.config.list_physical_devices("GPU"):
        if topology.local_rank == 0 and (sign := _sign_of_gpus(has_nccl)):
            logger.warning(
                "TensorFlow finds no GPU, although %s, so it trains on CPUs. Run `hvdtape doctor` "
                "to learn why, or set CUDA_VISIBLE_DEVICES=-1 if that is meant.",
                sign,
            )
        _share_cores(topology.local_size)
        return
    # NCCL allocates memory at its first collective. A limit that the user has set wins.
    if _may_use_nccl(topology, has_nccl):
        os.environ.setdefault(_RESERVE, str(_RESERVED_MB))
    pin_gpu(topology, has_nccl)


def _share_cores(ranks: int) -> None:
    """By default each rank would spread every op over all cores, and hold up the others."""
    cores, threading = len(os.sched_getaffinity(0)), tf.config.threading
    is_chosen = _THREADS in os.environ or threading.get_intra_op_parallelism_threads()
    # With fewer cores than the host has, a launcher has divided them already.
    if ranks > 1 and cores == os.cpu_count() and not is_chosen:
        with contextlib.suppress(RuntimeError):  # TensorFlow has started its threads.
            threading.set_intra_op_parallelism_threads(max(cores // ranks, 1))


def _may_use_nccl(topology: Topology, has_nccl: bool) -> bool:
    return has_nccl or ((topology.size > 1 or is_elastic()) and not obstacle_to_own_nccl(False))


def _sign_of_gpus(has_nccl: bool) -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return None
    signs = {
        f"CUDA_VISIBLE_DEVICES is {visible}": visible,
        "Slurm has given the job some": os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0",
        "Horovod was built with NCCL": has_nccl,
        "this host has NVIDIA's driver": _NVIDIA_DEVICE.exists(),
    }
    return next((sign for sign, holds in signs.items() if holds), None)


def pin_gpu(topology: Topology, has_nccl: bool) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    hides_neighbours = len(gpus) < topology.local_size and "SLURM_GPUS_PER_TASK" in os.environ
    if gpus and hides_neighbours and topology.rank == 0 and _may_use_nccl(topology, has_nccl):
        logger.warning(
            "Slurm's --gpus-per-task hides the other ranks' GPUs, which can keep NCCL from "
            "peer-to-peer transfers. Use --gpus-per-node, and let hvd.init() choose."
        )
    if topology.local_size == 1 or len(gpus) < 2 or tf.config.get_visible_devices("GPU") != gpus:
        return
    try:
        tf.config.set_visible_devices(gpus[topology.local_rank % len(gpus)], "GPU")
    except RuntimeError:
        problem = (
            "TensorFlow had started its GPUs before hvd.init(), so every rank on this host would "
            "use the first. Call hvd.init() before you make any tensor, layer or dataset."
        )
        if has_nccl:
            raise RuntimeError(problem) from None
        logger.warning(problem)
