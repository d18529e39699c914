"""Finds out whether a communicator's ranks have GPUs, and whether NCCL can join those."""

import collections
import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.engines.horovod import records_timeline
from hvdtape._compat.placement import GPU
from hvdtape._native import library, nccl

SETTING = "HVDTAPE_NCCL"


class Gpu(NamedTuple):
    device: str
    """TensorFlow's name for it."""
    ordinal: int
    """CUDA's number for it. A scheduler may show each rank another one as number 0."""
    identity: str


def own_gpu() -> Gpu | None:
    """Returns the first GPU that TensorFlow uses now. A script may have chosen it after `init`."""
    if not (gpus := tf.config.get_visible_devices("GPU")):
        return None
    driver, device, uuid = ctypes.CDLL(nccl.DRIVER), ctypes.c_int(), (ctypes.c_char * 16)()
    ordinal = int(gpus[0].name.rpartition(":")[2])
    status = driver.cuDeviceGet(ctypes.byref(device), ordinal)
    if status := status or driver.cuDeviceGetUuid_v2(uuid, device):
        raise RuntimeError(
            f"CUDA cannot identify {gpus[0].name}: error {status}. Run hvdtape doctor."
        )
    # NCCL lets two ranks share a GPU if their NCCL_HOSTIDs differ.
    return Gpu(GPU, ordinal, bytes(uuid).hex() + os.environ.get("NCCL_HOSTID", ""))


def is_turned_off() -> bool:
    """Whether HVDTAPE_NCCL is 0. Raises for an unknown value."""
    setting = os.environ.get(SETTING, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SETTING}={setting!r} is unknown. Use 0 to turn it off, or 1.")
    return setting == "0"


def obstacle_to_own_nccl(engine_has_nccl: bool) -> str:
    """Returns why this process cannot call NCCL itself, or an empty string. It initializes no
    GPU."""
    if is_turned_off():
        return f"{SETTING} is 0"
    if engine_has_nccl and records_timeline() and not os.environ.get(SETTING):
        return "HOROVOD_TIMELINE is set, and shows only what Horovod carries"
    if not library.load().has_custom_calls:
        return f"TensorFlow {tf.__version__} lacks the interface to XLA that it needs"
    return ""


def obstacle_among(gpus: Sequence[str | None]) -> str:
    """Returns why NCCL cannot join ranks with these GPUs, with the remedy, or an empty string."""
    ranks = collections.defaultdict(list)
    for rank, gpu in enumerate(gpus):
        ranks[gpu].append(rank)
    if None in ranks and len(ranks) > 1:
        return (
            f"Ranks {ranks[None]} see no GPU, but the others do, and NCCL needs one on every rank. "
            "Start no more ranks on a host than it has GPUs, and run `hvdtape doctor` there."
        )
    for gpu, found in ranks.items():
        if gpu and len(found) > 1:
            return (
                f"Ranks {found} use the same GPU, which NCCL refuses. Start no more ranks on a "
                "host than it has GPUs, and let hvd.init() choose them. To train on CPUs, set "
                "CUDA_VISIBLE_DEVICES=-1."
            )
    return ""
