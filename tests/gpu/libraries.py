"""Builds the stand-ins for NVIDIA's libraries, against the headers that TensorFlow ships."""

import fcntl
import hashlib
import importlib.util
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from hvdtape._native import library

HERE = Path(__file__).parent
TENSORFLOW = Path(importlib.util.find_spec("tensorflow").origin).parent
HEADERS = [
    f"-isystem{TENSORFLOW}/include/{folder}/include"
    for folder in ("third_party/gpus/cuda", "external/cuda_nccl")
]
HEADERS += [f"-D__CUDA_{kind}_H__" for kind in ("FP16", "BF16", "FP8")]  # These need the toolkit.
_NAMES = "cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11 \
    cusparse.so.12 cudnn.so.9 nccl.so.2 nvidia-ml.so.1"
_NVIDIAS = r"\b T ((?:cu[A-Z]|(?:__)?cuda[A-Z]|cublas|cudnn[A-Z]|nvml|nccl[A-Z])\w*)@"
_NOT_SUPPORTED_BY_NVML = 3
needs_own_nccl = pytest.mark.skipif(
    not library.load().has_custom_calls, reason="needs a TensorFlow whose custom calls are known"
)


def stand_in():
    """The environment in which `tests.gpu.stand_in` gives a program NCCL on host memory."""
    return {"TEST_NCCL": str(_built() / "on_host.so")}


def simulator():
    """The environment in which TensorFlow sees two GPUs that compute nothing."""
    (nvcc,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    flags += f" --xla_gpu_enable_command_buffer= --xla_gpu_cuda_data_dir={nvcc}"
    return {"LD_LIBRARY_PATH": str(_built()), "XLA_FLAGS": flags}


def _built():
    sources = sorted([*HERE.glob("*.cc"), *HERE.glob("*.h"), Path(__file__)])
    facts = b"".join(map(Path.read_bytes, sources)) + metadata.version("tensorflow").encode()
    folder = Path(sys.prefix, "stand-ins", hashlib.sha256(facts).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "whole").exists():
            _build(folder)
            (folder / "whole").touch()
    return folder


def _build(folder):
    def run(*command):
        return subprocess.check_output(command, cwd=folder, text=True)

    run("c++", "-std=c++20", "-O1", "-Wall", "-fPIC", "-c", *HEADERS, *HERE.glob("*.cc"))
    link = ("c++", "-shared", "-pthread", "-Wl,-Bsymbolic", "nccl_stand_in.o")
    run(*link, "host_driver.o", "-o", "on_host.so")
    libraries = [TENSORFLOW / f"libtensorflow_{name}.so.2" for name in ("framework", "cc")]
    wanted = set(re.findall(_NVIDIAS, run("nm", "-D", "--defined-only", "--no-sort", *libraries)))
    missing = wanted - set(run("nm", "--defined-only", "simulator.o", "nccl_stand_in.o").split())
    (folder / "rest.c").write_text(
        "".join(
            f"int {name}() {{ return {_NOT_SUPPORTED_BY_NVML * name.startswith('nvml')}; }}\n"
            for name in sorted(missing)
        )
    )
    run("cc", "-w", "-fPIC", "-c", "rest.c")
    run(*link, "simulator.o", "rest.o", "-o", "simulator.so")
    for name in _NAMES.split():
        (folder / f"lib{name}").unlink(missing_ok=True)
        (folder / f"lib{name}").symlink_to("simulator.so")
