"""What each rank runs for one benchmark. run.py launches it, and reads rank 0's JSON."""

import argparse
import contextlib
import functools
import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import psutil
import tensorflow as tf
import workloads

import hvdtape as hvd

Step = Callable[[], Any]
TOLERANCE = {"none": 1e-5, "fp16": 2e-3, "int8": 3e-2}


@contextlib.contextmanager
def horovod_running(contender: str) -> Iterator[None]:
    """Horovod's thread polls even when idle, so beside the MPI engine it runs only in its turn."""
    if hvd.backend() != "mpi" or not contender.startswith("Horovod"):
        yield
        return
    import horovod.tensorflow as horovod

    horovod.init()
    yield
    horovod.shutdown()


def in_turns(steps: dict[str, Step], rounds: int, calls: int = 1) -> dict[str, list[float]]:
    """Milliseconds per call on the slowest rank. Each turn starts with an untimed call."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            with horovod_running(name):
                step()
                hvd.barrier()
                began = time.perf_counter()
                for _ in range(calls):
                    step()
                elapsed = (time.perf_counter() - began) / calls * 1e3
            times[name].append(max(hvd.allgather_object(elapsed)))
    return times


def check(name: str, found: list[Any], expected: list[Any], tolerance: float) -> None:
    for value, wanted in zip(found, expected, strict=True):
        error = np.linalg.norm(tf.convert_to_tensor(value) - wanted) / np.linalg.norm(wanted)
        if not error <= tolerance:
            raise SystemExit(f"{name} gives a wrong result: relative error {error}")


def horovod_peers(compressions: tuple[str, ...]) -> dict[str, Callable[[list[Any]], list[Any]]]:
    import horovod.tensorflow as horovod

    peers = {}
    for name in compressions:
        option = {"compression": getattr(horovod.Compression, name)}
        each = functools.partial(horovod.allreduce, **option)
        peers[f"Horovod per tensor, {name}"] = lambda tensors, each=each: list(map(each, tensors))
        peers[f"Horovod grouped, {name}"] = functools.partial(horovod.grouped_allreduce, **option)
    return peers


def join_workers() -> tf.distribute.Strategy:
    """Must run before TensorFlow starts. run.py has chosen the ports."""
    ports = os.environ["BENCHMARK_PORTS"].split()[: hvd.size()]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


class Gradients:
    """A tape whose backward pass costs nothing, and gives each rank other values."""

    def __init__(self, shapes: list[workloads.Shape]) -> None:
        random = np.random.default_rng(0)
        base = [random.standard_normal(shape, np.float32) for shape in shapes]
        self.expected = [values * (hvd.size() + 1) / 2 for values in base]
        self.local = [tf.constant(values * (hvd.rank() + 1)) for values in base]
        self.variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]

    def through(self, make_tape: Callable[[], tf.GradientTape], local: list[Any]) -> list[Any]:
        with make_tape() as tape:
            outputs = [variable.value() for variable in self.variables]
        return tape.gradient(outputs, self.variables, output_gradients=local)

    def ours(self, **options: Any) -> Callable[[list[Any]], list[Any]]:
        return functools.partial(self.through, lambda: hvd.DistributedGradientTape(**options))

    def theirs(self, reduce: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        return lambda local: reduce(self.through(tf.GradientTape, local))

    def checked(self, name: str, function: Callable[[list[Any]], Any], eager: bool = False) -> Step:
        step = functools.partial(
            function if eager else tf.function(function, autograph=False), self.local
        )
        with horovod_running(name):
            check(name, step(), self.expected, TOLERANCE.get(name.split(", ")[-1], 1e-5))
        return step


def gradients(shapes: str, compressions: str, rounds: int, peers: str = "none fp16 workers") -> Any:
    strategy = join_workers() if "workers" in peers else None
    work, eager = Gradients(getattr(workloads, shapes)()), shapes == "small_tensors"
    functions = {f"hvdtape, {name}": work.ours(compression=name) for name in compressions.split()}
    theirs = horovod_peers(tuple(name for name in peers.split() if name != "workers"))
    functions |= {name: work.theirs(reduce) for name, reduce in theirs.items()}
    if strategy:

        def mean(tensors: list[Any]) -> Any:
            return tf.distribute.get_replica_context().all_reduce("mean", tf.identity_n(tensors))

        functions["MultiWorkerMirroredStrategy"] = work.theirs(lambda t: strategy.run(mean, (t,)))
    return in_turns({name: work.checked(name, f, eager) for name, f in functions.items()}, rounds)


def buckets(rounds: int) -> Any:
    work = Gradients(workloads.resnet50())
    functions = {
        f"{megabytes} MiB, {name}": work.ours(compression=name, bucket_bytes=megabytes << 20)
        for name in ("none", "fp16")
        for megabytes in (1, 4, 16, 64)
    }
    return in_turns({name: work.checked(name, f) for name, f in functions.items()}, rounds)


def sparse(rounds: int) -> Any:
    """32,768 lookups, with Zipf's law, in a table of 1,000,000 rows of 64."""
    ids = [np.random.default_rng(r).zipf(1.1, 32768) % 1_000_000 for r in range(hvd.size())]
    counts = np.bincount(np.concatenate(ids), minlength=1_000_000) / hvd.size()
    table, own = tf.Variable(tf.zeros([1_000_000, 64])), tf.constant(ids[hvd.rank()])

    def gradient(make_tape: Callable[[], tf.GradientTape], rows: tf.Tensor, ones: Any) -> Any:
        with make_tape() as tape:
            looked_up = tf.gather(table, rows)
        return tape.gradient(looked_up, table, output_gradients=ones)

    peer = horovod_peers(("none",))["Horovod per tensor, none"]
    functions = {
        f"hvdtape, {name}": functools.partial(
            gradient, functools.partial(hvd.DistributedGradientTape, compression=name)
        )
        for name in ("none", "fp16")
    }
    functions["Horovod per tensor, none"] = lambda *data: peer([gradient(tf.GradientTape, *data)])[
        0
    ]
    steps = {
        name: functools.partial(tf.function(f, autograph=False), own, tf.ones([32768, 64]))
        for name, f in functions.items()
    }
    for name, step in steps.items():
        with horovod_running(name):
            check(name, [tf.convert_to_tensor(step())[:, 0]], [counts], 2e-3)
    return in_turns(steps, rounds, calls=5)


class Training:
    def __init__(self, make_model: Callable[[], keras.Model], batch: int) -> None:
        self._make_model = make_model
        width = make_model().input_shape[1]
        self._data = np.random.default_rng(0).standard_normal(
            (hvd.size(), batch, width), np.float32
        )

    def step(
        self, optimizer: Any, reduce: Any = list, wrap: Any = tf.function, everyone: bool = False
    ) -> Step:
        model = self._make_model()
        optimizer.build(model.trainable_variables)
        x = tf.constant(np.concatenate(self._data) if everyone else self._data[hvd.rank()])

        def train(x: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - x) ** 2)
            found = reduce(tape.gradient(loss, model.trainable_variables))
            optimizer.apply(found, model.trainable_variables)

        return functools.partial(wrap(train), x)


def training_step(rounds: int, with_peers: bool = True) -> Any:
    work, xla = Training(workloads.narrow_model, 32), hvd.function(jit_compile=True)
    optimizers = {}

    def step(name: str, hook: bool = False, **options: Any) -> tuple[str, Step]:
        optimizers[name] = adam = keras.optimizers.Adam()
        made = work.step(hvd.DistributedOptimizer(adam) if hook else adam, **options)
        with horovod_running(name):
            made()
        return name, made

    step("one process", everyone=True)
    steps = dict([step("hvdtape, XLA", True, wrap=xla), step("hvdtape, no XLA", True)])
    if with_peers:
        steps |= dict(step(name, reduce=peer) for name, peer in horovod_peers(("none",)).items())
    with mock.patch("hvdtape._runtime.headers.agree", _no_header):
        steps |= dict([step("unchecked, XLA", True, wrap=xla), step("unchecked, no XLA", True)])
    for name in steps:  # After one step, Adam's first moments are a tenth of the gradients.
        moments = (
            [v.numpy() for v in optimizers[key].variables[2::2]] for key in (name, "one process")
        )
        check(name, *moments, 1e-3)
    steps |= dict([step("no communication, XLA", wrap=xla)])
    return in_turns(steps, rounds, calls=20)


def _no_header(*_: Any) -> tf.Tensor:
    """Leaves out the check that is always on, to measure its cost. Users have no such switch."""
    from hvdtape._runtime.ledger import ledger
    from hvdtape._runtime.uncompiled import outside_xla

    with outside_xla():
        return ledger.read_in_graph("zero")


def overlap(rounds: int) -> Any:
    work = Training(functools.partial(workloads.wide_model, 12), 256)
    alone = Gradients([tuple(v.shape) for v in workloads.wide_model(12).trainable_variables])
    steps = {
        "compute": work.step(keras.optimizers.SGD()),
        "communication": alone.checked("communication", alone.ours()),
        "both": work.step(hvd.DistributedOptimizer(keras.optimizers.SGD())),
    }
    return in_turns(steps, rounds)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def memory(compression: str, steps: int) -> Any:
    """Plain training first, then the same model with the hook."""
    model, x = workloads.wide_model(24), tf.ones([4, 1024])

    def train(optimizer: Any, count: int) -> list[float]:
        @tf.function
        def step() -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )

        return [step() or psutil.Process().memory_info().rss / 1e6 for _ in range(count)]

    # XLA's own code, which the codec loads, is no cost of the gradients.
    tf.function(tf.square, jit_compile=True)(x)
    train(keras.optimizers.SGD(), 20)
    plain = peak_megabytes()
    sizes = train(hvd.DistributedOptimizer(keras.optimizers.SGD(), compression=compression), steps)
    quarter = steps // 4
    return {
        "extra MB": [peak_megabytes() - plain],
        "gradient MB": [model.count_params() * 4 / 1e6],
        "growth MB": [max(sizes[-quarter:]) - max(sizes[quarter : 2 * quarter])],
    }


def scaling(tensors: int, size: int, rounds: int) -> Any:
    before = psutil.Process().memory_info().rss / 1e6
    work = Gradients([(size,)] * tensors)
    began = time.perf_counter()
    step = work.checked("hvdtape", work.ours())
    first_call = (time.perf_counter() - began) * 1e3
    times = in_turns({"time": step}, rounds)
    return times | {"tracing": [first_call], "memory": [peak_megabytes() - before]}


def fit_alone(rounds: int) -> Any:
    """Milliseconds per step of `fit`, over epochs of 50 steps."""
    data = tf.data.Dataset.from_tensors((tf.ones([32, 64]),) * 2).repeat(50)
    steps = {}
    for name, prepare in (("stock", lambda model: model), ("hvdtape", hvd.distribute)):
        model = workloads.narrow_model()
        model.compile("adam", "mse")
        steps[name] = functools.partial(prepare(model).fit, data, verbose=0, shuffle=False)
    return {name: [t / 50 for t in times] for name, times in in_turns(steps, rounds).items()}


def mirrored(rounds: int) -> Any:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
    work = Training(workloads.narrow_model, 32)

    def on_replicas(train: Any) -> Any:
        return tf.function(lambda x: strategy.run(train, (x,)))

    with strategy.scope():
        stock, hooked = keras.optimizers.Adam(), hvd.DistributedOptimizer(keras.optimizers.Adam())
        steps = {
            "stock": work.step(stock, wrap=on_replicas),
            "hvdtape": work.step(hooked, wrap=on_replicas),
        }
    for step in steps.values():
        step()
    check("hvdtape", *([v.numpy() for v in o.variables[2::2]] for o in (hooked, stock)), 1e-3)
    return in_turns(steps, rounds, calls=10)


CASES = (gradients, buckets, sparse, training_step, overlap, memory, scaling, fit_alone, mirrored)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("case", choices=[case.__name__ for case in CASES])
    parser.add_argument("options", type=json.loads)
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    hvd.init()
    result = globals()[arguments.case](**arguments.options)
    if hvd.rank() == 0:
        arguments.output.write_text(json.dumps(result))
