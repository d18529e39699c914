"""What scripts/soak.sh runs."""

import argparse
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support import jobs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--way", choices=["fit", "loop"], required=True)
arguments = parser.parse_args()
choices = random.Random(arguments.seed)
program = [
    "-m",
    "tests.programs.resumable",
    "--way",
    arguments.way,
    "--epochs",
    20 * arguments.kills,
]

with tempfile.TemporaryDirectory() as broken, tempfile.TemporaryDirectory() as unbroken:
    mid_write = 0
    for number in range(arguments.kills):
        engine = jobs.ENGINES[number % 3]
        job = jobs.start(engine, 2, *program, broken)
        job.wait_for("rank 0 begins epoch")
        first = int(re.search(r"rank 0 begins epoch (\d+)", job.output)[1])
        job.wait_for(f"rank 0 begins epoch {first + 1}")
        time.sleep(choices.uniform(0, 0.15))
        ranks = [
            p for p in job.processes() if p.cmdline()[1:2] == ["-m"] and "tests" in p.cmdline()[2]
        ]
        fault = choices.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        choices.choice(ranks).send_signal(fault)
        result = job.finish(30)
        assert result.status != 0, result.output
        mid_write += any(Path(broken, "backup0").glob("*.unfinished"))
        print(f"{number + 1}: {fault.name} on {engine}, resumed at epoch {first}", flush=True)
    for folder in (broken, unbroken):
        jobs.succeed("mpi4py", 2, *program, folder)
    found, expected = (np.load(Path(folder, "weights.npy")) for folder in (broken, unbroken))
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    print(f"{mid_write} kills cut off a backup. The weights differ by {difference:.1e}.")
    assert difference < 1e-5
