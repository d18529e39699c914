"""Compares the accuracy of two compressing ranks with that of one process on the same batches."""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "custom_loop.py"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="a folder with Fashion-MNIST's .gz files")
folder = parser.parse_args().folder

for ranks, compression in ((1, "none"), (2, "fp16"), (2, "int8")):
    launcher = ["horovodrun", "-np", str(ranks)] if ranks > 1 else []
    options = [
        "--data-dir",
        folder,
        "--epochs",
        "5",
        "--batch",
        "256",
        "--compression",
        compression,
    ]
    scores = []
    for seed in range(3):
        command = [*launcher, sys.executable, str(EXAMPLE), *options, "--seed", str(seed)]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        scores += map(float, re.findall(r"test accuracy: ([\d.]+)", output))
    print(
        f"{ranks} ranks, {compression}: mean {statistics.mean(scores):.2f}% of {scores}", flush=True
    )
