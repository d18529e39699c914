"""Runs an example on the simulator, and checks what its gradients asked of the GPU."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import hvdtape as hvd
from hvdtape._comm.monitors.drift import DriftCheck
from hvdtape._recovery.backups.keeper import Keeper
from tests.training.simulated.steps import Recorder

FLOAT16 = 6
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
hvd.init()
hvd.barrier()
recorder = Recorder()
recorder.start()
with (
    mock.patch.object(hvd, "assert_in_sync"),
    mock.patch.object(DriftCheck, "_compare_if_due", return_value=None),
    mock.patch.object(Keeper, "save"),  # A backup copies the state to the host, as it must.
):
    found = runpy.run_path(sys.argv[0], run_name="__main__")
shape, steps = recorder.stop(), found["steps"] * found["arguments"].epochs
wire_bytes = steps * 2 * found["model"].count_params()
assert wire_bytes <= shape.collectives["allreduce", FLOAT16] <= 1.1 * wire_bytes
assert shape.bytes_to_host < wire_bytes / 20
print(f"each step went through NCCL: {shape}")
