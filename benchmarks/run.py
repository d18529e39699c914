"""Runs hvdtape beside its peers, and prints medians, spread and ratios.

The slow link needs `unshare`, `ip` and `tc`, and the right to make a network namespace.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
FP16_WIRE_MS = 25_557_032 * 2 * 8 / 1e6  # ResNet-50's parameters, in 16 bits, at 1 Gbit/s.


class Launch(NamedTuple):
    engine: str | None
    case: str
    options: dict[str, Any]
    ranks: int = 2
    slow_link: bool = False


def gradients(shapes: str, compressions: str, rounds: int, **more: str) -> tuple[str, Any]:
    return "gradients", {"shapes": shapes, "compressions": compressions, "rounds": rounds, **more}


LAUNCHES = {
    "resnet mpi": Launch("mpi", *gradients("resnet50", "none fp16", 11)),
    "resnet horovod": Launch("horovod", *gradients("resnet50", "none fp16", 11, peers="none fp16")),
    "resnet gloo": Launch("gloo", *gradients("resnet50", "fp16", 5, peers="none fp16")),
    "link mpi": Launch("mpi", *gradients("resnet50", "none fp16 int8", 3), slow_link=True),
    "link horovod": Launch(
        "horovod", *gradients("resnet50", "fp16 int8", 5, peers="fp16"), 2, True
    ),
    "small mpi": Launch("mpi", *gradients("small_tensors", "none", 7, peers="none")),
    "small horovod": Launch("horovod", *gradients("small_tensors", "none", 7, peers="none")),
    "step mpi": Launch("mpi", "training_step", {"rounds": 11}),
    "step horovod": Launch("horovod", "training_step", {"rounds": 11}),
    "overlap mpi": Launch("mpi", "overlap", {"rounds": 5}, slow_link=True),
    "overlap horovod": Launch("horovod", "overlap", {"rounds": 5}, slow_link=True),
    "memory mpi": Launch("mpi", "memory", {"compression": "none", "steps": 1000}),
    "memory horovod": Launch("horovod", "memory", {"compression": "none", "steps": 40}),
    "memory fp16": Launch("mpi", "memory", {"compression": "fp16", "steps": 40}),
    "scaling base": Launch("mpi", "scaling", {"tensors": 100, "size": 100_000, "rounds": 11}),
    "scaling parameters": Launch(
        "mpi", "scaling", {"tensors": 100, "size": 1_000_000, "rounds": 5}
    ),
    "scaling tensors": Launch("mpi", "scaling", {"tensors": 1000, "size": 100_000, "rounds": 5}),
    "fit": Launch(None, "fit_alone", {"rounds": 25}),
    "mirrored": Launch(None, "mirrored", {"rounds": 41}),
    "bert": Launch("mpi", *gradients("bert_base", "none fp16", 3, peers="none fp16")),
    "sparse": Launch("mpi", "sparse", {"rounds": 7}),
    "four ranks": Launch("mpi", *gradients("resnet50", "none fp16", 5, peers="none fp16"), 4),
    "buckets": Launch("mpi", "buckets", {"rounds": 7}),
}


def measure(launch: Launch) -> dict[str, list[float]]:
    command = []
    if launch.slow_link:
        command += [str(HERE / "slow-link.sh")]
    if launch.engine:
        gloo = launch.engine == "gloo"
        command += (
            ["horovodrun", "--gloo"] if gloo else ["mpirun", "--oversubscribe", "--bind-to", "none"]
        )
        command += ["-np", str(launch.ranks)]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        ports = " ".join(str(server.getsockname()[1]) for server in servers)
    variables = {"HVDTAPE_BACKEND": "mpi" if launch.engine == "mpi" else "horovod"}
    with tempfile.NamedTemporaryFile() as output:
        command += [sys.executable, str(HERE / "cases.py"), output.name, launch.case]
        done = subprocess.run(
            [*command, json.dumps(launch.options)],
            env={**os.environ, **variables, "BENCHMARK_PORTS": ports},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        if done.returncode:
            raise SystemExit(f"{launch} failed:\n{done.stdout[-3000:]}")
        return json.load(output)


def ratios(name: str, medians: dict[str, dict[str, float]]) -> list[tuple[str, float, str]]:
    """What one launch says of the targets: (what, figure, target)."""
    found, kind = medians[name], name.split()[0]

    def best_of_horovod(*endings: str) -> float:
        return min(v for k, v in found.items() if k.startswith("Horovod") and k.endswith(endings))

    if name == "resnet gloo":
        return [
            (
                "fp16 against Horovod's fp16",
                best_of_horovod("fp16") / found["hvdtape, fp16"],
                ">= 1.8",
            )
        ]
    if kind == "resnet":
        target = ">= 1.5" if name == "resnet mpi" else ">= 1"
        return [
            (
                f"float32 against Horovod's {what}",
                best_of_horovod(ending) / found["hvdtape, none"],
                target,
            )
            for what, ending in (("best float32", "none"), ("best of all", ""))
        ]
    if kind == "link":
        return [
            ("fp16 over the wire's limit", found["hvdtape, fp16"] / FP16_WIRE_MS, "<= 1.12"),
            (
                "int8 against Horovod's fp16",
                best_of_horovod("fp16") / found["hvdtape, int8"],
                ">= 1.9",
            ),
        ]
    if kind == "small":
        return [
            (
                "against Horovod per tensor",
                found["Horovod per tensor, none"] / found["hvdtape, none"],
                ">= 10",
            )
        ]
    if kind == "step":
        return [
            ("XLA against Horovod's best", best_of_horovod("") / found["hvdtape, XLA"], ">= 2"),
            *(
                (
                    f"checked over unchecked, {how}",
                    found[f"hvdtape, {how}"] / found[f"unchecked, {how}"],
                    "<= 1.02",
                )
                for how in ("XLA", "no XLA")
            ),
        ]
    if kind == "overlap":
        parts = found["compute"], found["communication"]
        return [
            (
                "share of the shorter part hidden",
                (sum(parts) - found["both"]) / min(parts),
                ">= 0.5",
            )
        ]
    if kind == "memory":
        return [
            (
                "extra memory over the gradients' size",
                found["extra MB"] / found["gradient MB"],
                "<= 1.5",
            )
        ]
    if kind == "scaling" and name != "scaling base" and "scaling base" in medians:
        return [
            (f"growth of {k}", v / medians["scaling base"][k], "<= 12") for k, v in found.items()
        ]
    if kind in ("fit", "mirrored"):
        return [
            (
                "over stock Keras",
                found["hvdtape"] / found["stock"],
                "<= 1.03" if kind == "fit" else "<= 1.05",
            )
        ]
    return []


def plot(medians: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    titles = {"resnet mpi": "One host, shared memory", "link mpi": "A link of 1 Gbit/s each way"}
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        times = dict(sorted(medians[name].items(), key=lambda item: -item[1]))
        colors = ["tab:blue" if key.startswith("hvdtape") else "silver" for key in times]
        labels = [key.replace("none", "float32") for key in times]
        axes.bar_label(axes.barh(labels, list(times.values()), color=colors), fmt=" %.0f")
        axes.set(title=title, xlabel="ms to average ResNet-50's gradients on 2 ranks")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"the start of some of: {', '.join(LAUNCHES)}")
    parser.add_argument("--json", type=Path, help="write the JSON here, not after the table")
    parser.add_argument("--plot", type=Path, help="draw the ResNet-50 results into this image")
    arguments = parser.parse_args()
    chosen = [name for name in LAUNCHES if name.startswith(tuple(arguments.only or [""]))]
    if not chosen or (arguments.plot and not {"resnet mpi", "link mpi"} <= set(chosen)):
        parser.error("Name at least one benchmark. A plot needs 'resnet mpi' and 'link mpi'.")
    report, medians = {}, {}
    for name in chosen:
        samples = measure(LAUNCHES[name])
        medians[name] = {key: statistics.median(values) for key, values in samples.items()}
        print(f"\n{name:<42}{'median':>9}{'min':>9}{'max':>9}")
        for key, values in samples.items():
            print(f"  {key:<40}{medians[name][key]:>9.1f}{min(values):>9.1f}{max(values):>9.1f}")
        figures = ratios(name, medians)
        for what, figure, target in figures:
            met = figure >= float(target[2:]) if target[0] == ">" else figure <= float(target[2:])
            print(f"  => {what}: {figure:.2f} (target {target}: {'met' if met else 'MISSED'})")
        sys.stdout.flush()
        report[name] = {"medians": medians[name], "samples": samples, "ratios": figures}
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1))
    else:
        print(json.dumps(report))
    if arguments.plot:
        plot(medians, arguments.plot)


if __name__ == "__main__":
    main()
