"""Gives each rank a GPU of its own, or says why it cannot."""

import collections
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from hvdtape._base.log import logger
from hvdtape._communicator.processes import ProcessCommunicator
from hvdtape._engines.protocol import Topology

_RESERVE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"
_RESERVED_MB = 3072  # By itself TensorFlow leaves at most 1.8 GB, for its own libraries.
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def set_up(topology: Topology, has_nccl: bool) -> None:
    """Before TensorFlow starts its devices, and without starting them."""
    if not tf.config.list_physical_devices("GPU"):
        if topology.local_rank == 0 and (sign := _sign_of_gpus(has_nccl)):
            logger.warning(
                "TensorFlow finds no GPU, although %s, so it trains on CPUs. Run `hvdtape doctor` "
                "to learn why, or set CUDA_VISIBLE_DEVICES=-1 if that is meant.",
                sign,
            )
        return
    if has_nccl:  # It allocates at its first collective. A limit that the user sets comes first.
        os.environ.setdefault(_RESERVE, str(_RESERVED_MB))
    pin_gpu(topology, has_nccl)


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
    if has_nccl and gpus and hides_neighbours and topology.rank == 0:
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


def check_gpus(communicator: ProcessCommunicator) -> None:
    """Runs before the first collective, because a script may choose its GPU after `init`."""
    gpus = tf.config.get_visible_devices("GPU")
    if communicator.engine.has_nccl:
        # NCCL takes ranks with different NCCL_HOSTIDs for different hosts, and lets them be.
        own = _uuid(gpus[0]) + os.environ.get("NCCL_HOSTID", "") if gpus else None
        require_own_gpus(communicator.exchange_json("the choice of GPUs", own))
    elif gpus and communicator.rank == 0:
        logger.warning(
            "This job has GPUs but no NCCL, so gradients go through the host, which is slow. Run "
            "`hvdtape install-horovod --nccl`, and use backend='horovod'."
        )


def require_own_gpus(gpus: Sequence[str | None]) -> None:
    """`gpus` names each rank's GPU."""
    ranks = collections.defaultdict(list)
    for rank, gpu in enumerate(gpus):
        ranks[gpu].append(rank)
    if None in ranks and len(ranks) > 1:
        raise RuntimeError(
            f"Ranks {ranks[None]} see no GPU, but the others do, and NCCL needs one on every rank. "
            "Start no more ranks on a host than it has GPUs, and run `hvdtape doctor` there."
        )
    for gpu, found in ranks.items():
        if gpu and len(found) > 1:
            raise RuntimeError(
                f"Ranks {found} use the same GPU, which NCCL refuses. Start no more ranks on a "
                "host than it has GPUs, and let hvd.init() choose them. To train on CPUs, set "
                "CUDA_VISIBLE_DEVICES=-1."
            )


def _uuid(gpu: tf.config.PhysicalDevice) -> str:
    """A GPU's number says nothing: a scheduler may show each rank another one as number 0."""
    driver, device, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), (ctypes.c_char * 16)()
    number = int(gpu.name.rpartition(":")[2])
    status = driver.cuDeviceGet(ctypes.byref(device), number)
    if status := status or driver.cuDeviceGetUuid_v2(uuid, device):
        raise RuntimeError(f"CUDA cannot identify {gpu.name}: error {status}. Run hvdtape doctor.")
    return bytes(uuid).hex()
