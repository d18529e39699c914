"""Runs hvdtape beside its peers, and prints medians, spread and ratios.

A slow link needs `unshare`, `ip` and `tc`, and the right to make a network namespace. JAX and
torch need an environment of their own:

    python -m venv peers && peers/bin/pip install keras jax torch
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from turns import Samples, launched

HERE = Path(__file__).parent
APART = {"HVDTAPE_SHARED_MEMORY": "0"}
SHARE_OF_CORES = {"TF_NUM_INTRAOP_THREADS": str(max((os.cpu_count() or 1) // 2, 1))}
"""hvdtape sets this by itself. It makes the others faster too, so it must not count for us."""
LIBRARIES = {
    "stock": SHARE_OF_CORES,
    "stock, one process": {},
    "hvdtape": {"HVDTAPE_BACKEND": "mpi"},
    "hvdtape, one process": {},
    "hvdtape by hosts": {"HVDTAPE_BACKEND": "mpi", "HVDTAPE_SHARED_MEMORY": "1"},
    "hvdtape over MPI": {"HVDTAPE_BACKEND": "mpi", **APART},
    "hvdtape beside Horovod": {"HVDTAPE_BACKEND": "horovod", **APART},
    "hvdtape over Gloo": {"HVDTAPE_BACKEND": "horovod", **APART},
    "Horovod": {},
    "Horovod, tuned": {
        "HOROVOD_FUSION_THRESHOLD": "0",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        **SHARE_OF_CORES,
    },
    "MultiWorkerMirroredStrategy": {},
    "Keras on JAX": {},
    "Keras on torch": {},
    "torch": {},
}
"""Each with the variables that its launch gets. Stock Keras does not communicate."""
HOROVODS, PEERS = ("Horovod", "Horovod, tuned"), ("Keras on JAX", "Keras on torch", "torch")
ON_ONE_HOST, ON_A_LINK = (("stock", ours, *HOROVODS) for ours in ("hvdtape", "hvdtape over MPI"))


class Benchmark(NamedTuple):
    case: str
    options: dict[str, Any]
    libraries: tuple[str, ...] = ("stock", "hvdtape")
    rounds: int = 0
    ranks: int = 2
    link_mbit: int = 0


def gradients(model: str, compressions: str = "none fp16", calls: int = 3) -> tuple[str, Any]:
    return "gradients", {"model": model, "compressions": compressions, "calls": calls}


def training(model: str, steps: int, together: int = 1) -> Benchmark:
    peers = PEERS if together == 1 else PEERS[:1]  # A loop of torch's has no such option.
    options = {"model": model, "steps": steps, "together": together}
    return Benchmark("training", options, ("stock", "hvdtape", "hvdtape over MPI", *peers), 5)


HEADLINE = {
    "short step": Benchmark(
        "short_step", {}, ("stock", "hvdtape", "hvdtape over MPI", "hvdtape beside Horovod"), 11
    ),
    "peers tiny": training("tiny", 320),
    "peers tiny 32": training("tiny", 320, 32),
    "peers transformer": training("transformer", 4),
    "peers wide": training("wide", 4),
    "host ResNet50": Benchmark(*gradients("ResNet50"), ON_ONE_HOST, 5),
    "link ResNet50": Benchmark(
        *gradients("ResNet50", "none fp16 int8 powersgd", 1), ON_A_LINK, 3, link_mbit=1000
    ),
    "step narrow XLA": Benchmark(
        "whole_step", {"model": "narrow", "xla": True, "calls": 20}, ON_ONE_HOST, 9
    ),
}
TABLES = {
    "growth plain": Benchmark("table_growth", {"xla": False}, rounds=7),
    "growth XLA": Benchmark("table_growth", {"xla": True}, rounds=7),
    "DLRM": Benchmark("dlrm_step", {"count": 128}, ON_ONE_HOST, 7),
    "bytes": Benchmark("table_bytes", {}, ("hvdtape",)),
    "memory plain": Benchmark("table_memory", {"xla": False}, ("hvdtape",)),
    "memory XLA": Benchmark("table_memory", {"xla": True}, ("hvdtape",)),
}
BENCHMARKS = HEADLINE | {
    **{
        f"host {model}": Benchmark(*gradients(model), ON_ONE_HOST, rounds)
        for model, rounds in (("MobileNetV2", 9), ("DenseNet121", 9), ("BERT-base", 3))
    },
    **{
        f"link {model}": Benchmark(*gradients(model, "fp16", 2), ON_A_LINK, 5, link_mbit=1000)
        for model in ("MobileNetV2", "small tensors")
    },
    "fast link": Benchmark(
        *gradients("ResNet50", "none fp16 int8"), ON_A_LINK, 5, link_mbit=10_000
    ),
    "gloo link": Benchmark(
        *gradients("ResNet50", "fp16", 1), ("stock", "hvdtape over Gloo"), 3, link_mbit=1000
    ),
    "step narrow plain": Benchmark(
        "whole_step", {"model": "narrow", "xla": False, "calls": 20}, ON_ONE_HOST, 9
    ),
    "step transformer": Benchmark(
        "whole_step", {"model": "transformer", "xla": True, "calls": 3}, ON_ONE_HOST, 5
    ),
    **{
        f"overlap {rows}": Benchmark(
            "overlap", {"rows": rows}, ("stock", "hvdtape over MPI"), 9, link_mbit=1000
        )
        for rows in (512, 2048)
    },
    "batch norm": Benchmark("batch_norm", {"xla": False}, ("hvdtape", "hvdtape over MPI"), 7),
    **{f"growth {n}": Benchmark("growth", {"count": n}, rounds=5) for n in (200, 2000, 20_000)},
    "memory plain": Benchmark("fit_memory", {"layers": 72, "xla": False}),
    "memory XLA": Benchmark("fit_memory", {"layers": 72, "xla": True}),
    **{
        f"memory sharded {ranks}": Benchmark(
            "fit_memory",
            {"layers": 238, "xla": False, "shards": True},
            ("stock, one process", "hvdtape"),
            ranks=ranks,
        )
        for ranks in (2, 4)
    },
    **{f"state {n}": Benchmark("sharded_state", {}, ("hvdtape",), ranks=n) for n in (2, 4, 8)},
    **{f"start {count}": Benchmark("short_fit", {"variables": count}) for count in (140, 600)},
    "backup": Benchmark(
        "backup_pause", {"layers": 80, "rounds": 3}, ("stock, one process", "hvdtape")
    ),
    **{
        f"bytes {ranks}": Benchmark(
            "bytes_between_hosts", {"compression": "fp16"}, ("hvdtape by hosts",), 0, ranks, 10_000
        )
        for ranks in (2, 4)
    },
    **{
        f"table {name} {n}": benchmark._replace(ranks=n)
        for name, benchmark in TABLES.items()
        for n in (2, 4)
    },
}
OTHERS = {
    "sparse": Benchmark("sparse", {}, ("hvdtape", *HOROVODS), 7),
    "workers": Benchmark(
        *gradients("ResNet50", "none"), ("stock", "hvdtape", "MultiWorkerMirroredStrategy"), 3
    ),
    "mirrored": Benchmark("mirrored", {}, ("stock, one process", "hvdtape, one process"), 15),
    "models plain": Benchmark("many_models", {"xla": False}),
    "models XLA": Benchmark("many_models", {"xla": True}),
}
"""The manual quotes none of these, so they run only when they are named."""


def command_for(library: str, benchmark: Benchmark, peers: Path | None) -> tuple[list[Any], int]:
    """Returns the command, and the number of ranks that it starts."""
    ranks = 1 if library.endswith("one process") else benchmark.ranks
    cases = "tables.py" if benchmark.case in {b.case for b in TABLES.values()} else "cases.py"
    program = [peers, HERE / "peers.py"] if library in PEERS else [sys.executable, HERE / cases]
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    if "Gloo" in library:
        launcher = ["horovodrun", "--gloo", "-np", str(ranks)]
    elif "torch" in library:
        launcher = [
            peers,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--no-python",
        ]
    link = [HERE / "slow-link.sh"] * bool(benchmark.link_mbit)
    return [*link, *(launcher if ranks > 1 else []), *program], ranks


def free_ports() -> str:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        return " ".join(str(server.getsockname()[1]) for server in servers)


def measure(benchmark: Benchmark, peers: Path | None) -> dict[str, Samples]:
    with contextlib.ExitStack() as stack:
        launches = {}
        for library in (name for name in benchmark.libraries if peers or name not in PEERS):
            variables = {"BENCHMARK_LIBRARY": library, "BENCHMARK_PORTS": free_ports()}
            variables |= LIBRARIES[library] | {"LINK_MBIT": str(benchmark.link_mbit)}
            command, ranks = command_for(library, benchmark, peers)
            launch = launched(command, variables, ranks, benchmark.case, benchmark.options)
            launches[library] = stack.enter_context(launch)
            if not benchmark.rounds:  # It is done, and the next needs its memory.
                stack.close()
        for _ in range(benchmark.rounds):
            for running in launches.values():
                running.take_turns()
        return {library: launch.samples for library, launch in launches.items()}


def ratios(
    benchmark: Benchmark, medians: dict[str, dict[str, float]]
) -> Iterator[tuple[str, float]]:
    stock = medians.get("stock") or medians.get("stock, one process") or {}
    ours = {library: found for library, found in medians.items() if library.startswith("hvdtape")}
    theirs = [item for library in HOROVODS for item in medians.get(library, {}).items()]
    for library, found in ours.items():
        for name, figure in found.items():
            what = f"{library}, {name}"
            if benchmark.case == "overlap" and name in stock:
                parts = stock[name], found["communication"]
                yield f"{what}: hidden of the shorter", (sum(parts) - figure) / min(parts)
            elif benchmark.case == "gradients":
                if same := [time for key, time in theirs if key.startswith(name)]:
                    added = (min(same) - stock["none"]) / (figure - stock["none"])
                    yield f"{what}: the time that Horovod adds, over ours", added
            elif name in stock:
                yield f"{what}: over stock Keras", figure / stock[name]


def main() -> None:
    known = BENCHMARKS | OTHERS
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", help=f"headline, or the start of: {', '.join(known)}")
    parser.add_argument("--peers", type=Path, help="the Python that has JAX and torch")
    parser.add_argument("--json", type=Path, help="write every sample into this file")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # No stopped launch may stay behind.
    chosen = [name for name in known if name.startswith(tuple(arguments.only))]
    chosen = [*HEADLINE] * ("headline" in arguments.only) + chosen if arguments.only else BENCHMARKS
    if not chosen:
        parser.error("No benchmark has such a name.")
    report = {}
    for name in chosen:
        report[name] = samples = measure(known[name], arguments.peers)
        print(f"\n{name:<54}{'median':>9}{'min':>9}{'max':>9}")
        medians: dict[str, dict[str, float]] = {library: {} for library in samples}
        for library, found in samples.items():
            for key, values in found.items():
                medians[library][key] = statistics.median(values)
                figures = (medians[library][key], min(values), max(values))
                print(f"  {f'{library}: {key}':<52}", *(f"{figure:>8.2f}" for figure in figures))
        for what, figure in ratios(known[name], medians):
            print(f"  => {what}: {figure:.2f}")
        sys.stdout.flush()
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
