"""Compares PowerSGD's accuracy with one process's, and its time to it with Horovod's fp16."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
LINK = ["env", "LINK_MBIT=100", HERE / "slow-link.sh"]
TWO_RANKS = [*LINK, "mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2"]
Curve = list[tuple[float, float]]


def train(launcher: list[str | Path], folder: str, compression: str, seeds: int) -> list[Curve]:
    with tempfile.NamedTemporaryFile() as output:
        program = [sys.executable, HERE / "convnet.py", folder, output.name, compression]
        subprocess.run([*launcher, *program, str(seeds)], check=True, timeout=3600)
        return json.load(output)


def mean_accuracy(name: str, curves: list[Curve]) -> float:
    scores = [round(curve[-1][1], 2) for curve in curves]
    print(f"{name}: mean {statistics.mean(scores):.2f}% of {scores}", flush=True)
    return statistics.mean(scores)


def plot(curves: dict[str, Curve], goal: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), color in zip(curves.items(), ("tab:blue", "gray"), strict=True):
        axes.plot(*zip(*curve, strict=True), color=color, label=name)
    axes.axhline(goal, color="black", linestyle=":", label="One process, less half a point")
    axes.set(xlabel="seconds of training on 2 ranks at 100 Mbit/s", ylabel="test accuracy, %")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder with Fashion-MNIST's .gz files")
    parser.add_argument("--plot", type=Path, help="draw accuracy against time into this image")
    arguments = parser.parse_args()
    goal = mean_accuracy("One process", train([], arguments.folder, "none", 3)) - 0.5
    ours = train(TWO_RANKS, arguments.folder, "powersgd", 3)
    is_close = mean_accuracy("PowerSGD", ours) >= goal
    print(f"  => within 0.5 points: {'met' if is_close else 'MISSED'}")
    (theirs,) = train(TWO_RANKS, arguments.folder, "Horovod fp16", 1)
    mean = [tuple(point) for point in np.mean(ours, axis=0)]
    curves, times = {"hvdtape, PowerSGD, 3 seeds": mean, "Horovod, fp16, 1 seed": theirs}, []
    for name, curve in curves.items():
        times.append(next((seconds for seconds, score in curve if score >= goal), math.inf))
        print(f"{name}: {goal:.2f}% after {times[-1]:.1f} s, of {curve[-1][0]:.1f} s in all")
    ratio = times[1] / times[0]
    print(f"  => sooner by {ratio:.2f} (target >= 2: {'met' if ratio >= 2 else 'MISSED'})")
    if arguments.plot:
        plot(curves, goal, arguments.plot)


if __name__ == "__main__":
    main()
