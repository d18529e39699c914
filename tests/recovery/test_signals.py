"""Sends real signals to a job that writes backups."""

import re
import signal
import sys
import time

import numpy as np
import pytest

from tests.recovery.damage import newest
from tests.support import jobs
from tests.support.models import assert_close

pytestmark = pytest.mark.slow
RESUMABLE = ("-m", "tests.programs.resumable")


def test_a_sigterm_and_a_kill_while_writing_lose_no_training(tmp_path, tmp_path_factory):
    engine, unbroken = "horovod-mpi", tmp_path_factory.mktemp("unbroken")
    jobs.succeed("mpi4py", 2, *RESUMABLE, unbroken)
    result = jobs.run(engine, 2, *RESUMABLE, tmp_path, "--fault", "sigterm")
    assert result.status != 0
    assert "Rank 1 got SIGTERM. All ranks have stopped" in result.output
    result = jobs.run(engine, 2, *RESUMABLE, tmp_path, "--fault", "kill while writing")
    assert result.status != 0
    assert "rank 1 begins epoch 0" not in result.output
    assert newest(tmp_path / "backup0", "unfinished")
    output = jobs.succeed(engine, 2, *RESUMABLE, tmp_path)
    assert re.findall(r"rank 1 begins epoch (\d)", output) == ["2", "3"]
    assert_close(np.load(tmp_path / "weights.npy"), np.load(unbroken / "weights.npy"))


@pytest.mark.parametrize("way", ["fit", "loader", "loop", "script"])
def test_a_sigterm_to_horovodrun_has_the_ranks_back_up_and_exit(tmp_path, way):
    program = [sys.executable, *RESUMABLE, tmp_path, "--epochs", 10**6, "--way", way]
    if way == "script":  # The shell is the rank that Open MPI knows, and dies of the signal.
        program = ["sh", "-c", '"$@"; true', "sh", *program[:-1], "fit"]
    job = jobs.Job([*jobs.launcher("horovodrun", 2), *program])
    job.wait_for("begins epoch 1")
    time.sleep(0.5)  # A loader starts new workers for each epoch.
    job.process.terminate()
    result = job.finish(60)
    assert result.status == 128 + (signal.SIGUSR2 if way == "script" else signal.SIGTERM)
    assert "got SIGTERM. All ranks have stopped" in result.output
    assert newest(tmp_path / "backup0")
