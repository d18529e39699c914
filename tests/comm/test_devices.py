"""Choosing GPUs. This machine may have none, so TensorFlow's list of them is made up."""

import logging
import os
import re

import pytest
import tensorflow as tf

from hvdtape._comm.engines.protocol import Topology
from hvdtape._comm.gpus import obstacle_among
from hvdtape._comm.job import devices
from hvdtape._native import library

SECOND_OF_TWO = Topology(rank=1, size=2, local_rank=1, local_size=2)


@pytest.fixture
def gpus(monkeypatch):
    found = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(2)]
    visible = list(found)

    def choose(gpu, kind):
        visible[:] = [gpu]

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: found)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: visible)
    monkeypatch.setattr(tf.config, "set_visible_devices", choose)
    return visible


@pytest.mark.parametrize("users_choice", [None, 0])
def test_a_rank_gets_the_gpu_of_its_local_rank_unless_it_has_chosen(gpus, users_choice):
    expected = gpus[1 if users_choice is None else users_choice]
    if users_choice is not None:
        gpus[:] = [expected]
    devices.pin_gpu(SECOND_OF_TWO, has_nccl=True)
    assert gpus == [expected]


def test_gpus_that_have_started_are_reported(gpus, monkeypatch, caplog):
    def refuse(gpu, kind):
        raise RuntimeError("Visible devices cannot be modified after being initialized")

    monkeypatch.setattr(tf.config, "set_visible_devices", refuse)
    monkeypatch.setattr(logging.getLogger("hvdtape"), "propagate", True)
    with pytest.raises(RuntimeError, match=r"Call hvd\.init\(\) before"):
        devices.pin_gpu(SECOND_OF_TWO, has_nccl=True)
    devices.pin_gpu(SECOND_OF_TWO, has_nccl=False)  # Without NCCL, ranks can be on one GPU.
    assert "Call hvd.init() before" in caplog.text


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (["a", "b", "a"], r"Ranks \[0, 2\] use the same GPU.*no more ranks"),
        (["a", None], r"Ranks \[1\] see no GPU"),
    ],
)
def test_nccl_needs_a_gpu_for_each_rank(found, message):
    assert obstacle_among(["a", "b"]) == obstacle_among([None, None]) == ""
    assert re.search(message, obstacle_among(found))


@pytest.mark.parametrize("local_size", [2, 4])
def test_slurm_hiding_the_neighbours_gpus_gets_a_warning(gpus, monkeypatch, caplog, local_size):
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "2")
    monkeypatch.setattr(logging.getLogger("hvdtape"), "propagate", True)
    devices.pin_gpu(Topology(size=local_size, local_size=local_size), has_nccl=True)
    assert ("--gpus-per-node" in caplog.text) == (local_size == 4)


RESERVE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"


@pytest.mark.parametrize(
    ("has_nccl", "variables", "expected"),
    [
        (True, {"HVDTAPE_NCCL": "0"}, "3072"),
        (True, {RESERVE: "0"}, "0"),
        (False, {}, "3072" if library.load().has_custom_calls else None),
        (False, {"HVDTAPE_NCCL": "0"}, None),
    ],
)
def test_nccl_gets_room_unless_the_user_has_chosen(
    gpus, monkeypatch, has_nccl, variables, expected
):
    monkeypatch.setattr(os, "environ", dict(variables))
    devices.set_up(SECOND_OF_TWO, has_nccl)
    assert os.environ.get(RESERVE) == expected


@pytest.mark.parametrize(
    ("has_nccl", "variables", "sign"),
    [
        (True, {}, "Horovod was built with NCCL"),
        (False, {"SLURM_GPUS_ON_NODE": "4"}, "Slurm has given"),
        (False, {"CUDA_VISIBLE_DEVICES": "0,1"}, "CUDA_VISIBLE_DEVICES is 0,1"),
        (True, {"CUDA_VISIBLE_DEVICES": "-1"}, None),
        (False, {}, None),
    ],
)
def test_a_job_that_was_meant_for_gpus_and_finds_none_says_so(
    monkeypatch, caplog, tmp_path, has_nccl, variables, sign
):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(devices, "_NVIDIA_DEVICE", tmp_path / "none")
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(logging.getLogger("hvdtape"), "propagate", True)
    devices.set_up(Topology(), has_nccl)
    assert (sign in caplog.text) if sign else not caplog.text


@pytest.mark.parametrize(
    ("ranks", "allowed", "variables", "expected"),
    [
        (4, 16, {}, [4]),
        (32, 16, {}, [1]),
        (1, 16, {}, []),
        (4, 4, {}, []),
        (4, 16, {"TF_NUM_INTRAOP_THREADS": "8"}, []),
    ],
)
def test_ranks_on_cpus_share_the_cores_unless_someone_has_chosen(
    ranks, allowed, variables, expected, monkeypatch
):
    chosen = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(tf.config.threading, "set_intra_op_parallelism_threads", chosen.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "environ", variables)
    devices.set_up(Topology(size=ranks, local_size=ranks), has_nccl=False)
    assert chosen == expected
