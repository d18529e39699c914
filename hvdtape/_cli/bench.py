"""Measure this cluster's allreduce, or a training step, with each compression. Use a launcher."""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping

from hvdtape._comm.engines.launcher import GLOO, find_launcher, horovod_is_installed

_WORTHWHILE = 1.1  # A smaller gain is within the noise, and not worth a lossy format.
_Timings = tuple[int, int, dict[str, dict[str, float]]]
"""This rank, the number of ranks, and the seconds of each case on each backend."""
_STEPS_PER_TIMING = 5  # In a row, because a step may return before its GPU is done.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--megabytes", type=_positive, default=100, help="of float32 gradients")
    parser.add_argument(
        "--step",
        nargs="?",
        const="auto",
        choices=["auto", "bert-base", "small", "tiny"],
        help="time a transformer's training step instead: BERT-base on GPUs, else a small one",
    )
    parser.add_argument(
        "--horovod",
        action="store_true",
        help="with --step, time Horovod's own allreduce instead, with Horovod's own defaults",
    )
    parser.add_argument("--repeats", type=_positive, default=9, help="timings of each case")
    parser.add_argument("--backend", choices=["horovod", "mpi"], help="measure only this backend")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    launcher = find_launcher()
    if launcher is None or (launcher.size == 1 and not arguments.step):
        print("This needs several ranks. Run: horovodrun -np 2 hvdtape bench", file=sys.stderr)
        return 2
    if arguments.horovod and not arguments.step:
        print("--horovod times a training step. Add --step.", file=sys.stderr)
        return 2
    rank, size, seconds = _time_horovod(arguments) if arguments.horovod else _time(arguments)
    model = arguments.step and _model(arguments.step)
    if rank == 0 and arguments.json:
        work = {"step": model} if model else {"megabytes": arguments.megabytes}
        print(json.dumps({"ranks": size, **work, "seconds": seconds}))
    elif rank == 0 and model:
        print(_step_table(seconds, size, model))
    elif rank == 0:
        print(_table(seconds, size, arguments.megabytes))
    return 0


def _model(name: str) -> str:
    import tensorflow as tf

    if name != "auto":
        return name
    return "bert-base" if tf.config.get_visible_devices("GPU") else "small"


def _time(arguments: argparse.Namespace) -> _Timings:
    import hvdtape as hvd
    from hvdtape._cli.bench_step import SHAPES, make_steps
    from hvdtape._comm.job.start import start

    launcher = find_launcher()
    backends = ["horovod"] * horovod_is_installed()
    backends += ["mpi"] * bool(launcher and launcher.name != GLOO)
    if arguments.backend or arguments.step:  # A step is timed on the backend that a job would use.
        backends = [arguments.backend]
    elif len(backends) > 1:
        # If Horovod started MPI it would also end it, and MPI cannot start twice.
        from mpi4py import MPI  # noqa: F401
    seconds = {}
    for backend in backends:
        start(backend, None, communicate_alone=True)
        rank, size, calls = hvd.rank(), hvd.size(), _STEPS_PER_TIMING if arguments.step else 1
        if arguments.step:
            steps = make_steps(SHAPES[_model(arguments.step)])
        else:
            steps = _allreduces(arguments.megabytes)
        seconds[hvd.backend()] = measure(steps, hvd.allgather_object, arguments.repeats, calls)
        hvd.shutdown()
    return rank, size, seconds


def _time_horovod(arguments: argparse.Namespace) -> _Timings:
    """This never calls `hvd.init`, which would change Horovod's settings."""
    import tensorflow as tf

    from hvdtape._cli.bench_step import SHAPES, make_steps_of_horovod
    from hvdtape._comm.engines.horovod import load_horovod

    load_horovod()
    import horovod.tensorflow as horovod

    horovod.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[horovod.local_rank() % len(gpus)], "GPU")
    steps = make_steps_of_horovod(SHAPES[_model(arguments.step)], horovod.grouped_allreduce)
    times = measure(steps, horovod.allgather_object, arguments.repeats, _STEPS_PER_TIMING)
    return horovod.rank(), horovod.size(), {"horovod": times}


def _allreduces(megabytes: int) -> dict[str, Callable[[], object]]:
    import tensorflow as tf

    import hvdtape as hvd
    from hvdtape._cli.bench_step import steady_codecs
    from hvdtape._ops.codecs.codec import Codec

    def allreduce(codec: Codec) -> Callable[[], object]:
        def step(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
            with hvd.DistributedGradientTape(compression=codec) as tape:
                outputs = [variable.value() for variable in variables]
            return list(tape.gradient(outputs, variables, gradients))

        traced = tf.function(step, autograph=False).get_concrete_function(tensors)
        return functools.partial(traced, tensors)

    shapes = [(1000, 1000)] * (megabytes // 4) + [(500, 500)] * (megabytes % 4)
    tensors = [tf.random.normal(shape) for shape in shapes]
    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]
    return {name: allreduce(codec) for name, codec in steady_codecs().items()}


def measure(
    steps: Mapping[str, Callable[[], object]],
    gather: Callable[[float], list[float]],
    repeats: int,
    calls: int,
) -> dict[str, float]:
    """The median seconds of a call on the slowest rank. The steps take turns."""
    import tensorflow as tf

    def timed(step: Callable[[], object]) -> float:
        gather(0)  # The ranks start together.
        began = time.perf_counter()
        for _ in range(calls):
            step()
        tf.test.experimental.sync_devices()
        return max(gather(time.perf_counter() - began)) / calls

    rounds = [{name: timed(step) for name, step in steps.items()} for _ in range(repeats + 2)]
    return {name: statistics.median(times[name] for times in rounds[2:]) for name in steps}


def _step_table(seconds: dict[str, dict[str, float]], ranks: int, model: str) -> str:
    ((backend, times),) = seconds.items()
    alone = next(iter(times.values()))
    return "\n".join([
        f"A training step of the {model} transformer on {ranks} ranks, backend {backend}",
        f"{'communication':<24}{'ms':>9}{'slowdown':>11}{'scaling efficiency':>20}",
        *(
            f"{name:<24}{time * 1e3:>9.1f}{time / alone:>11.3f}{alone / time:>20.1%}"
            for name, time in times.items()
        ),
    ])  # fmt: skip


def _table(seconds: dict[str, dict[str, float]], ranks: int, megabytes: int) -> str:
    lines = [
        f"{megabytes} MB of float32 gradients on {ranks} ranks",
        f"{'backend':<9}{'compression':<13}{'ms':>9}{'gradient MB/s':>15}{'speed-up':>10}",
    ]
    for backend, times in seconds.items():
        lines += [
            f"{backend:<9}{name:<13}{time * 1e3:>9.1f}{megabytes / time:>15.0f}"
            f"{times['none'] / time:>10.2f}"
            for name, time in times.items()
        ]
    for backend, times in seconds.items():
        paying = [name for name in times if times["none"] / times[name] >= _WORTHWHILE]
        if paying:
            verdict = (
                f"{', '.join(paying)} pay here; {min(paying, key=times.__getitem__)} is fastest"
            )
        else:
            verdict = "compression does not pay on this link; use compression='none'"
        lines.append(f"With {backend}: {verdict}.")
        if "powersgd" in paying:
            lines.append("powersgd changes the updates, so check your model's accuracy with it.")
    return "\n".join(lines)
