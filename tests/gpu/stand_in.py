"""Has this process take its CPU for a GPU, and call the stand-in for NCCL.

The graph, the handlers and the codecs are then those of a GPU. To run a script so, with the
environment of `libraries.stand_in`: python -m tests.gpu.stand_in SCRIPT ARGUMENTS...
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path

from hvdtape._comm import gpus
from hvdtape._native import nccl


def install():
    nccl.DRIVER = os.environ["TEST_NCCL"]
    nccl.library_path = lambda: nccl.DRIVER
    gpus.own_gpu = lambda: gpus.Gpu("/device:CPU:0", 0, str(os.getpid()))


def fail(how):
    """`nccl_stand_in.cc` knows the ways. An empty one ends the fault."""
    ctypes.CDLL(nccl.DRIVER).stand_in_fail(how.encode())


if __name__ == "__main__":
    install()
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
