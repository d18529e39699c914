"""What each rank runs for one benchmark. run.py launches it, and reads rank 0's JSON."""

import argparse
import collections
import functools
import gc
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf
import workloads
from turns import ALONE, Samples, Step, check, in_turns, turn_of

import hvdtape as hvd
from hvdtape._cli.bench_step import steady_codecs
from hvdtape._comm.engines.launcher import GLOO, find_launcher
from hvdtape._comm.engines.mpi import yield_when_idle
from hvdtape._training.optimizers import own_variables

TOLERANCE = {"none": 1e-5, "fp16": 2e-3, "int8": 3e-2}
WRAPPERS = {"XLA": hvd.function(jit_compile=True), "no XLA": tf.function}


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
    """A tape whose backward pass only fills a new buffer for each gradient, as a real one does."""

    def __init__(self, shapes: list[workloads.Shape], of_rank_one: bool = False) -> None:
        draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        if of_rank_one:
            base = [functools.reduce(np.multiply.outer, map(draw, shape)) for shape in shapes]
        else:
            base = list(map(draw, shapes))
        self.expected = [-values * (hvd.size() + 1) / 2 for values in base]
        self.local = [tf.constant(values * (hvd.rank() + 1)) for values in base]
        self.variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]

    def through(self, make_tape: Callable[[], tf.GradientTape], local: list[Any]) -> list[Any]:
        with make_tape() as tape:
            outputs = [variable.value() for variable in self.variables]
        fresh = [tf.negative(tensor) for tensor in local]
        return tape.gradient(outputs, self.variables, output_gradients=fresh)

    def ours(self, **options: Any) -> Callable[[list[Any]], list[Any]]:
        return functools.partial(self.through, lambda: hvd.DistributedGradientTape(**options))

    def theirs(self, reduce: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        return lambda local: reduce(self.through(tf.GradientTape, local))

    def checked(self, name: str, function: Callable[[list[Any]], Any], eager: bool = False) -> Step:
        step = functools.partial(
            function if eager else tf.function(function, autograph=False), self.local
        )
        with turn_of(name):
            check(name, step(), self.expected, TOLERANCE.get(name.split(", ")[-1], 1e-5))
        return step


def gradients(model: str, compressions: str, rounds: int, peers: str = "none fp16") -> Samples:
    strategy = join_workers() if "workers" in peers else None
    work = Gradients(workloads.gradient_shapes(model))
    functions = {f"hvdtape, {name}": work.ours(compression=name) for name in compressions.split()}
    theirs = horovod_peers(tuple(name for name in peers.split() if name != "workers"))
    functions |= {name: work.theirs(reduce) for name, reduce in theirs.items()}
    if strategy:

        def mean(tensors: list[Any]) -> Any:
            return tf.distribute.get_replica_context().all_reduce("mean", tf.identity_n(tensors))

        functions["MultiWorkerMirroredStrategy"] = work.theirs(lambda t: strategy.run(mean, (t,)))
    steps = {name: work.checked(name, f) for name, f in functions.items()}
    steps[ALONE] = functools.partial(tf.function(work.theirs(list)), work.local)
    calls = 1 if "LINK_MBIT" in os.environ else 3
    return in_turns(steps | memory_copy(work.local), rounds, calls)


def bytes_between_hosts(compression: str) -> Samples:
    """Two hosts, whose engine has a loopback interface to itself. That counts all that it sends."""
    os.environ["HOROVOD_HOSTNAME"] = str(hvd.rank() * 2 // hvd.size())
    work = Gradients(workloads.gradient_shapes("ResNet50"))
    step = work.checked(f"hvdtape, {compression}", work.ours(compression=compression))
    hvd.barrier()
    before = psutil.net_io_counters().bytes_sent
    for _ in range(5):
        step()
    hvd.barrier()
    return {"MB": [(psutil.net_io_counters().bytes_sent - before) / 5e6]}


def powersgd(rounds: int) -> Samples:
    """ResNet-50's shapes. Gradients of rank 1 cost as much as any, and can be checked."""
    work = Gradients(workloads.gradient_shapes("ResNet50"), of_rank_one=True)
    steps, sent = {}, {}
    for name in ("none", "powersgd"):
        before = hvd.stats().bytes_sent
        steps[name] = work.checked(name, work.ours(compression=steady_codecs()[name]))
        sent[f"MB sent by {name}"] = [(hvd.stats().bytes_sent - before) / 1e6]
    steps = {"hvdtape, powersgd": steps["powersgd"]}
    for name, reduce in horovod_peers(("fp16",)).items():
        steps[name] = work.checked(name, work.theirs(reduce))
    return in_turns(steps, rounds) | sent


def small_tensors(rounds: int) -> Samples:
    """400 tensors, eagerly."""
    work, peers = Gradients([(256,)] * 400), horovod_peers(("none",))
    work.expected = [-values for values in work.expected]
    functions = {"hvdtape, none": hvd.grouped_allreduce, **peers}
    steps = {name: work.checked(name, f, eager=True) for name, f in functions.items()}
    return in_turns(steps, rounds)


def buckets(rounds: int) -> Samples:
    work = Gradients(workloads.gradient_shapes("ResNet50"))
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
        with turn_of(name):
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


def training_step(rounds: int) -> Samples:
    work, optimizers = Training(workloads.narrow_model, 32), {}

    def step(name: str, hook: Callable = id, **options: Any) -> Step:
        optimizers[name] = keras.optimizers.Adam()
        hook(optimizers[name])
        made = work.step(optimizers[name], **options)
        with turn_of(name):
            made()
        return made

    step("one process", everyone=True)
    steps = {
        f"hvdtape, {how}": step(f"hvdtape, {how}", hvd.DistributedOptimizer, wrap=wrap)
        for how, wrap in WRAPPERS.items()
    }
    steps |= {name: step(name, reduce=peer) for name, peer in horovod_peers(("none",)).items()}
    for name in steps:  # After one step, Adam's first moments are a tenth of the gradients.
        moments = (
            [v.numpy() for v in optimizers[key].variables[2::2]] for key in (name, "one process")
        )
        check(name, *moments, 1e-3)
    steps |= {f"{ALONE}, {how}": step(ALONE, wrap=wrap) for how, wrap in WRAPPERS.items()}
    return in_turns(steps, rounds, calls=8)


def sharded_step(model: str, rounds: int, calls: int) -> Samples:
    """A whole step with Adam. Horovod's best has XLA on both sides of its allreduce, or none."""
    random = np.random.default_rng(hvd.rank())
    narrow = workloads.narrow_model(), tf.constant(random.standard_normal((32, 64), np.float32))
    network, x = narrow if model == "narrow" else workloads.REAL_MODELS[model](random)
    variables, start, moved = network.trainable_variables, network.get_weights(), {}

    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((network(x) - x) ** 2)
        return tape.gradient(loss, variables)

    def step(
        name: str, wrap: Callable, hook: Callable = id, reduce: Callable | None = None
    ) -> Step:
        hook(optimizer := keras.optimizers.Adam(1e-3, epsilon=1e-2))  # Large, to show a scale.
        optimizer.build(variables)
        update = functools.partial(optimizer.apply, trainable_variables=variables)
        if reduce:
            first, second = wrap(gradients), wrap(lambda totals: update(totals))
            train = tf.function(lambda x: second(reduce(first(x))))
        else:
            train = wrap(lambda x: update(gradients(x)))
        network.set_weights(start)
        with turn_of(name):
            train(x)
        moved[name] = np.concatenate(
            [np.ravel(v - w) for v, w in zip(variables, start, strict=True)]
        )
        return functools.partial(train, x)

    sharding = functools.partial(hvd.DistributedOptimizer, shard_optimizer_state=True)
    steps = {}
    for how, wrap in WRAPPERS.items():
        for name, hook in {"sharded, ": sharding, "": hvd.DistributedOptimizer}.items():
            steps[f"hvdtape, {name}{how}"] = step(f"hvdtape, {name}{how}", wrap, hook)
        for name, peer in horovod_peers(("none",)).items():
            halves = functools.partial(tf.function, jit_compile=how == "XLA")
            steps[f"{name}, {how}"] = step(f"{name}, {how}", halves, reduce=peer)
    for name in steps:
        check(name, [moved[name]], [moved["Horovod grouped, none, no XLA"]], 1e-2)
    steps[f"{ALONE}, XLA"] = step(f"{ALONE}, XLA", WRAPPERS["XLA"])
    return in_turns(steps, rounds, calls)


def sharded_state() -> Samples:
    """Adam's state on the fullest rank, over an equal share. One table is most of a model."""
    models = {name: workloads.gradient_shapes(name) for name in ("ResNet50", "MobileNetV2")}
    models["a table"] = [(400_000, 64), *workloads.gradient_shapes("MobileNetV2")]
    found = {}
    for name, shapes in models.items():
        variables = [keras.Variable("zeros", shape) for shape in shapes]
        optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), shard_optimizer_state=True)
        optimizer.build(variables)
        own, whole = (
            sum(np.prod(v.shape) for v in vs) for vs in (own_variables(optimizer), variables)
        )
        found[f"{name}, %"] = [max(hvd.allgather_object(100 * own * hvd.size() / (2 * whole)))]
    return found


def real_step(model: str, rounds: int) -> Samples:
    """A whole step with SGD and no XLA. All contenders train one model, at a rate of zero."""
    network, x = workloads.REAL_MODELS[model](np.random.default_rng(hvd.rank()))
    variables = network.trainable_variables

    def step(name: str, make_tape: Callable = tf.GradientTape, reduce: Callable = list) -> Step:
        optimizer = keras.optimizers.SGD(0.0)

        @tf.function(autograph=False)
        def train(x: tf.Tensor) -> tf.Tensor:
            with make_tape() as tape:
                loss = tf.reduce_mean(network(x) ** 2)
            found = reduce(tape.gradient(loss, variables))
            optimizer.apply(found, variables)
            return found[-2] + 0

        with turn_of(name):
            results[name] = train(x)
        return functools.partial(train, x)

    results, names = {}, ("none", "fp16")
    steps = {ALONE: step(ALONE)}
    for name in names:
        tape = functools.partial(hvd.DistributedGradientTape, compression=name)
        steps[f"hvdtape, {name}"] = step(f"hvdtape, {name}", tape)
    steps |= {name: step(name, reduce=peer) for name, peer in horovod_peers(names).items()}
    mean = np.mean(hvd.allgather_object(results.pop(ALONE).numpy()), axis=0)
    for name, found in results.items():
        if not name.startswith("Horovod") or name.endswith("none"):  # Its bare cast underflows.
            check(name, [found], [mean], 2e-3)
    return in_turns(steps | memory_copy(variables), rounds, calls=2)


def memory_copy(tensors: list[Any]) -> dict[str, Step]:
    """The limit on one host: each rank reads as many bytes, and writes them elsewhere."""
    source = np.ones(sum(np.prod(tensor.shape, dtype=int) for tensor in tensors), np.float32)
    return {"a memory copy": functools.partial(np.copyto, np.ones_like(source), source)}


def fit_and_loop(rounds: int) -> Samples:
    """Milliseconds per step. After each epoch of `fit`, the loop runs over the same 100 batches."""
    x = np.random.default_rng(hvd.rank()).standard_normal((32, 64), np.float32)
    options = tf.data.Options()
    options.autotune.enabled = False  # Otherwise an iterator's end waits for the tuner's next turn.
    data = tf.data.Dataset.from_tensors((x, x)).repeat(100).with_options(options)
    times = collections.defaultdict(list)

    class Turns(keras.callbacks.Callback):
        def __init__(self, how: str) -> None:
            optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam())
            self.step = (
                Training(workloads.narrow_model, 32).step(optimizer, wrap=WRAPPERS[how]).func
            )
            self.how = how

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            middle = time.perf_counter()
            for batch, _ in data:
                self.step(batch)
            if epoch > 1:
                times[f"fit, {self.how}"].append((middle - self.began) * 10)
                times[f"loop, {self.how}"].append((time.perf_counter() - middle) * 10)

    for how in WRAPPERS:
        model = workloads.narrow_model()
        model.compile("adam", "mse", jit_compile=how == "XLA")
        hvd.distribute(model)
        model.fit(data, epochs=rounds + 2, verbose=0, shuffle=False, callbacks=[Turns(how)])
    return times


def overlap(rounds: int, batch: int) -> Samples:
    work = Training(functools.partial(workloads.wide_model, 12), batch)
    alone = Gradients([tuple(v.shape) for v in workloads.wide_model(12).trainable_variables])
    steps = {"communication": alone.checked("communication", alone.ours())}
    for how, wrap in WRAPPERS.items():
        hooked = hvd.DistributedOptimizer(keras.optimizers.SGD())
        steps[f"compute, {how}"] = work.step(keras.optimizers.SGD(), wrap=wrap)
        steps[f"both, {how}"] = work.step(hooked, wrap=wrap)
    return in_turns(steps, rounds)


def many_models(distributed: bool, jit_compile: bool) -> Samples:
    """Makes, trains and drops 100 models. Compares the last 20 with the 20 after the first 10."""
    x, times, sizes = np.ones((8, 1024), np.float32), [], []
    for _ in range(100):
        began = time.perf_counter()
        model = workloads.wide_model(1)
        model.compile("adam", "mse", jit_compile=jit_compile)
        if distributed:
            hvd.distribute(model, compression="fp16")
        model.fit(x, x, batch_size=4, verbose=0)
        times.append((time.perf_counter() - began) * 1e3)
        if len(times) in (20, 90):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    return {"early": times[10:30], "late": times[80:], "growth MB": [sizes[1] - sizes[0]]}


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
    codec = steady_codecs()[compression]
    sizes = train(hvd.DistributedOptimizer(keras.optimizers.SGD(), compression=codec), steps)
    quarter = steps // 4
    return {
        "extra MB": [peak_megabytes() - plain],
        "gradient MB": [model.count_params() * 4 / 1e6],
        "growth MB": [max(sizes[-quarter:]) - max(sizes[quarter : 2 * quarter])],
    }


def fit_memory(distributed: bool, layers: int, jit_compile: bool, shards: bool = False) -> Samples:
    """The whole process's peak, with Adam."""
    model, x = workloads.wide_model(layers), np.ones((4 * 30, 1024), np.float32)
    model.compile("adam", "mse", jit_compile=jit_compile)
    if distributed:
        hvd.distribute(model, compression="fp16", shard_optimizer_state=shards)
    model.fit(x, x, batch_size=4, verbose=0)
    return {"peak MB": [max(hvd.allgather_object(peak_megabytes()))]}


def short_fit(variables: int, rounds: int) -> Samples:
    """Milliseconds for a new model's 20 steps under XLA, tracing and compiling included.

    Stock Keras's time ends at `on_train_end`, after which it can sleep in its iterator's end.
    """
    sys.setrecursionlimit(10 * variables + 1000)  # Keras walks a model's layers by recursion.
    x, times, ends = np.ones((32 * 20, 64), np.float32), collections.defaultdict(list), []
    noting = keras.callbacks.LambdaCallback(on_train_end=lambda _: ends.append(time.perf_counter()))
    for count in [4, *[variables] * rounds]:
        for name, prepare in (("stock", lambda model: model), ("hvdtape", hvd.distribute)):
            model = workloads.narrow_model(count // 4)
            model.compile("adam", "mse", metrics=["mae"], jit_compile=True)
            gc.collect()
            hvd.barrier()
            began = time.perf_counter()
            prepare(model).fit(x, x, batch_size=32, verbose=0, callbacks=[noting])
            elapsed = (ends[-1] if name == "stock" else time.perf_counter()) - began
            times[name] += [max(hvd.allgather_object(elapsed)) * 1e3] * (count == variables)
    return times


def backup_pause(layers: int, rounds: int) -> Samples:
    """Milliseconds from an epoch's end to the next one's first batch, with a backup in between.

    Each epoch lasts longer than a write, as a real one does. Stock Keras trains on rank 0 alone.
    """
    x, times = np.ones((4, 1024), np.float32), {}
    for name, prepare in (("stock", lambda model: model), ("hvdtape", hvd.distribute)):
        model, ends, begins = workloads.wide_model(layers), [], []
        model.compile("adam", "mse", jit_compile=False)
        noting = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, log=begins, **__: log.append(time.perf_counter()),
            on_train_batch_end=lambda *_, **__: time.sleep(8),
            on_epoch_end=lambda *_, log=ends: log.append(time.perf_counter()),
        )
        with tempfile.TemporaryDirectory() as folder:
            if name == "hvdtape" or hvd.rank() == 0:
                callbacks = [noting, keras.callbacks.BackupAndRestore(f"{folder}/backup")]
                prepare(model).fit(x, x, epochs=rounds + 1, verbose=0, callbacks=callbacks)
        times[name] = hvd.broadcast_object(
            [(b - a) * 1e3 for a, b in zip(ends, begins[1:], strict=False)]
        )
    return times


def scaling(tensors: int, size: int, rounds: int) -> Any:
    before = psutil.Process().memory_info().rss / 1e6
    work = Gradients([(size,)] * tensors)
    step = functools.partial(tf.function(work.ours(), autograph=False), work.local)
    began = time.perf_counter()
    totals = step()
    first_call = (time.perf_counter() - began) * 1e3
    check("hvdtape", totals, work.expected, 1e-5)
    del totals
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


CASES = (
    *(gradients, powersgd, small_tensors, buckets, sparse, scaling, memory, many_models),
    *(training_step, real_step, fit_and_loop, overlap, fit_alone, mirrored),
    *(bytes_between_hosts, fit_memory, short_fit, backup_pause, sharded_step, sharded_state),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("case", choices=[case.__name__ for case in CASES])
    parser.add_argument("options", type=json.loads)
    arguments = parser.parse_args()
    if (launcher := find_launcher()) and launcher.name != GLOO:
        yield_when_idle()
        from mpi4py import MPI  # noqa: F401  If Horovod started MPI, it could not start again.
    hvd.init()
    result = globals()[arguments.case](**arguments.options)
    if hvd.rank() == 0:
        arguments.output.write_text(json.dumps(result))
    hvd.shutdown()  # Before the exit handler that each of Horovod's restarts has added.
