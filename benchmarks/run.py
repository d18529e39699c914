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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
MODELS = ("ResNet50", "MobileNetV2", "DenseNet121", "EfficientNetB0", "VGG16", "BERT-base")
FP16_MEGABITS = 25_583_592 * 16 / 1e6  # ResNet-50's parameters.
ALONE = "no communication"
WITH_AND_WITHOUT_XLA = ("XLA", "no XLA")
PLOTTED = {
    "model ResNet50 horovod": "One host, shared memory",
    "link horovod": "A link of 1 Gbit/s each way",
}


class Launch(NamedTuple):
    engine: str | None
    case: str
    options: dict[str, Any]
    ranks: int = 2
    link_mbit: int = 0


def gradients(model: str, compressions: str, rounds: int, **more: str) -> tuple[str, Any]:
    return "gradients", {"model": model, "compressions": compressions, "rounds": rounds, **more}


def on_both(name: str, case: str, options: dict[str, Any], **more: Any) -> dict[str, Launch]:
    return {f"{name} {e}": Launch(e, case, options, **more) for e in ("mpi", "horovod")}


LAUNCHES = {
    **{
        name: launch
        for model, rounds in zip(MODELS, (7, 9, 9, 9, 3, 3), strict=True)
        for name, launch in on_both(
            f"model {model}", *gradients(model, "none fp16", rounds)
        ).items()
    },
    **on_both("real convnet", "real_step", {"model": "convnet", "rounds": 15}),
    **on_both("real transformer", "real_step", {"model": "transformer", "rounds": 15}),
    "gloo": Launch("gloo", *gradients("ResNet50", "none fp16", 5)),
    "workers": Launch("mpi", *gradients("ResNet50", "none", 3, peers="workers")),
    **on_both("link", *gradients("ResNet50", "none fp16 int8", 3, peers="fp16"), link_mbit=1000),
    **on_both("fast link", *gradients("ResNet50", "none fp16 int8", 7), link_mbit=10_000),
    **{
        f"bytes {compression} {engine} {ranks}": Launch(
            engine, "bytes_between_hosts", {"compression": compression}, ranks, 10_000
        )
        for compression in ("none", "fp16")
        for engine in ("mpi", "horovod")
        for ranks in (2, 4)
    },
    **{
        f"peak {layers * 4.2:.0f} MB{' XLA' * xla} {name}": Launch(
            engine,
            "fit_memory",
            {"distributed": bool(engine), "layers": layers, "jit_compile": xla},
        )
        for layers, xla in ((72, False), (72, True), (238, False))
        for name, engine in (("stock", None), ("mpi", "mpi"), ("horovod", "horovod"))
    },
    **{
        f"peak 1000 MB sharded{ranks}": Launch(
            "horovod",
            "fit_memory",
            {"distributed": True, "layers": 238, "jit_compile": False, "shards": True},
            ranks,
        )
        for ranks in (2, 4)
    },
    **{f"state {ranks}": Launch("mpi", "sharded_state", {}, ranks) for ranks in (2, 4, 8)},
    **on_both("sharded narrow", "sharded_step", {"model": "narrow", "rounds": 15, "calls": 8}),
    **on_both(
        "sharded transformer", "sharded_step", {"model": "transformer", "rounds": 7, "calls": 2}
    ),
    **{
        f"short {count}": Launch("horovod", "short_fit", {"variables": count, "rounds": rounds})
        for count, rounds in ((140, 3), (600, 1), (2000, 1))
    },
    "backup": Launch("horovod", "backup_pause", {"layers": 80, "rounds": 5}),
    **on_both("powersgd", "powersgd", {"rounds": 5}, link_mbit=1000),
    **on_both("small", "small_tensors", {"rounds": 5}),
    **on_both("step", "training_step", {"rounds": 25}),
    **on_both("fit", "fit_and_loop", {"rounds": 9}),
    **on_both("overlap 512", "overlap", {"rounds": 3, "batch": 512}, link_mbit=1000),
    **on_both("overlap 1024", "overlap", {"rounds": 3, "batch": 1024}, link_mbit=1000),
    "memory mpi": Launch("mpi", "memory", {"compression": "none", "steps": 400}),
    "memory horovod": Launch("horovod", "memory", {"compression": "none", "steps": 40}),
    "memory fp16": Launch("mpi", "memory", {"compression": "fp16", "steps": 40}),
    "memory powersgd": Launch("mpi", "memory", {"compression": "powersgd", "steps": 40}),
    **{
        f"models {kind}{' XLA' * xla}": Launch(
            "horovod", "many_models", {"distributed": kind == "hvdtape", "jit_compile": xla}
        )
        for xla in (False, True)
        for kind in ("stock", "hvdtape")
    },
    **{
        f"scaling {name}": Launch("mpi", "scaling", {"tensors": n, "size": size, "rounds": 7})
        for name, n, size in (
            ("base", 100, 100_000),
            ("parameters", 100, 1_000_000),
            ("tensors", 1000, 100_000),
        )
    },
    "alone": Launch(None, "fit_alone", {"rounds": 25}),
    "mirrored": Launch(None, "mirrored", {"rounds": 41}),
    "sparse": Launch("mpi", "sparse", {"rounds": 7}),
    "four ranks": Launch("mpi", *gradients("ResNet50", "none fp16", 3), 4),
    "buckets": Launch("mpi", "buckets", {"rounds": 5}),
}


def measure(launch: Launch) -> dict[str, list[float]]:
    command = []
    if launch.link_mbit:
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
    if launch.link_mbit:
        variables["LINK_MBIT"] = str(launch.link_mbit)
    if launch.case in ("bytes_between_hosts", "buckets"):
        variables["HVDTAPE_SHARED_MEMORY"] = str(int(launch.case != "buckets"))
    with tempfile.NamedTemporaryFile() as output:
        command += [sys.executable, str(HERE / "cases.py"), output.name, launch.case]
        done = subprocess.run(
            [*command, json.dumps(launch.options)],
            env={**os.environ, **variables, "BENCHMARK_PORTS": ports},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3600,
        )
        if done.returncode:
            raise SystemExit(f"{launch} failed:\n{done.stdout[-3000:]}")
        return json.load(output)


def ratios(name: str, medians: dict[str, dict[str, float]]) -> Iterator[tuple[str, float, str]]:
    """What one launch says of the targets: (what, figure, target)."""
    found = medians[name]

    def speed_up(ours: str, theirs: str, alone: float = 0) -> float:
        peers = [v for k, v in found.items() if k.startswith("Horovod") and k.endswith(theirs)]
        return (min(peers) - alone) / (found[f"hvdtape, {ours}"] - alone)

    match name.split()[0]:
        case "model" | "real" | "gloo":
            for codec, target in (("none", ">= 2.5"), ("fp16", ">= 3")):
                added = speed_up(codec, codec, found[ALONE])
                yield f"time that Horovod adds over ours, {codec}", added, target
        case "link" | "fast":
            yield "fp16 against Horovod's fp16", speed_up("fp16", "fp16"), ">= 1"
            if name.startswith("link"):
                wire = FP16_MEGABITS / LAUNCHES[name].link_mbit * 1e3
                yield "fp16 over the wire's limit", found["hvdtape, fp16"] / wire, "<= 1.12"
                yield "int8 against Horovod's fp16", speed_up("int8", "fp16"), ">= 1.9"
        case "bytes" if name.endswith("4") and (single := medians.get(f"{name[:-1]}2")):
            yield "over two hosts of one rank", found["MB"] / single["MB"], "<= 1.05"
        case "peak" if stock := medians.get(f"{name.rpartition(' ')[0]} stock"):
            if stock is not found:
                target = {"2": "<= 0.85", "4": "<= 0.75"}.get(name[-1], "<= 1.1")
                yield "over stock Keras", found["peak MB"] / stock["peak MB"], target
        case "state":
            yield "the fullest rank over its share", max(found.values()) / 100, "<= 1.1"
        case "sharded":
            target = ">= 3" if "narrow" in name else ">= 1.5"
            yield "with XLA, against Horovod's best", speed_up("sharded, XLA", ""), target
        case "short":
            yield "over stock Keras", found["hvdtape"] / found["stock"], "<= 1.25"
        case "backup":
            yield "over stock Keras's pause", found["hvdtape"] / found["stock"], "<= 0.25"
        case "powersgd":
            fewer = found["MB sent by none"] / found["MB sent by powersgd"]
            yield "times fewer bytes than float32", fewer, ">= 50"
            yield "against Horovod's fp16", speed_up("powersgd", "fp16"), ">= 3.5"
        case "small":
            yield "against Horovod per tensor", speed_up("none", "per tensor, none"), ">= 30"
        case "step":
            yield "with XLA, against Horovod, which cannot use it", speed_up("XLA", ""), ">= 2"
            yield "against Horovod, both without XLA", speed_up("no XLA", ""), ">= 1"
        case "fit":
            for how in WITH_AND_WITHOUT_XLA:
                cost = found[f"fit, {how}"] / found[f"loop, {how}"]
                yield f"over the custom loop, {how}", cost, "<= 1.15"
        case "overlap":
            for how, target in zip(WITH_AND_WITHOUT_XLA, (">= 0.6", ">= 0.7"), strict=True):
                parts = found[f"compute, {how}"], found["communication"]
                hidden = (sum(parts) - found[f"both, {how}"]) / min(parts)
                yield f"part of the shorter that is hidden, {how}", hidden, target
        case "memory":
            target = "<= 2.2" if name.endswith("powersgd") else "<= 1.5"
            yield "over the gradients' size", found["extra MB"] / found["gradient MB"], target
        case "scaling" if name != "scaling base" and "scaling base" in medians:
            for what, value in found.items():
                yield f"growth of {what}", value / medians["scaling base"][what], "<= 11"
        case "alone" | "mirrored":
            target = "<= 1.03" if name == "alone" else "<= 1.05"
            yield "over stock Keras", found["hvdtape"] / found["stock"], target


def plot(medians: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), PLOTTED.items(), strict=True):
        contenders = (item for item in medians[name].items() if ", " in item[0])
        times = dict(sorted(contenders, key=lambda item: -item[1]))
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
    if not chosen or (arguments.plot and not set(PLOTTED) <= set(chosen)):
        parser.error(f"Name at least one benchmark. A plot needs {list(PLOTTED)}.")
    report, medians = {}, {}
    for name in chosen:
        samples = measure(LAUNCHES[name])
        medians[name] = {key: statistics.median(values) for key, values in samples.items()}
        print(f"\n{name:<42}{'median':>9}{'min':>9}{'max':>9}")
        for key, values in samples.items():
            print(f"  {key:<40}{medians[name][key]:>9.1f}{min(values):>9.1f}{max(values):>9.1f}")
        figures = list(ratios(name, medians))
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
