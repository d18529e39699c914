"""What a rank of TensorFlow runs for the benchmarks that compare libraries.

`LIBRARY` says who communicates: hvdtape, Horovod, a strategy or nobody. Only that one is imported.
"""

import functools
import gc
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf
import workloads
from turns import LIBRARY, RANK, SIZE, Results, check, serve, timed

IS_OURS, IS_HOROVOD = LIBRARY.startswith("hvdtape"), LIBRARY.startswith("Horovod")
if IS_OURS:
    import hvdtape as hvd

    hvd.init()
elif IS_HOROVOD:
    import horovod.tensorflow as horovod

    horovod.init()
COMMUNICATES = not LIBRARY.startswith("stock")
TOLERANCE = {"none": 1e-5, "fp16": 2e-3, "int8": 3e-2, "powersgd": 1e-3}
Reduce = Callable[[list[Any]], list[Any]]


def of_horovod(compression: str) -> dict[str, Reduce]:
    option = {"compression": getattr(horovod.Compression, compression)}
    return {
        "per tensor": lambda tensors: [horovod.allreduce(t, **option) for t in tensors],
        "grouped": functools.partial(horovod.grouped_allreduce, **option),
    }


def of_workers() -> Reduce:
    """This must run before TensorFlow starts. run.py has chosen the ports."""
    cluster = {"worker": [f"127.0.0.1:{p}" for p in os.environ["BENCHMARK_PORTS"].split()[:SIZE]]}
    task = {"type": "worker", "index": RANK}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def mean(tensors: list[Any]) -> Any:
        return tf.distribute.get_replica_context().all_reduce("mean", tf.identity_n(tensors))

    return lambda tensors: strategy.run(mean, (tensors,))


def ways_to_reduce(compressions: str) -> dict[str, tuple[Callable[[], tf.GradientTape], Reduce]]:
    """Returns a tape, and what is done to its gradients, for each way that the library has."""
    names = compressions.split()
    if IS_OURS:
        codecs = {"powersgd": hvd.Compression.powersgd(start_step=0)}
        tape = functools.partial(functools.partial, hvd.DistributedGradientTape)
        return {name: (tape(compression=codecs.get(name, name)), list) for name in names}
    if IS_HOROVOD:
        return {
            f"{name}, {how}": (tf.GradientTape, reduce)
            for name in {"none", "fp16"}.intersection(names)
            for how, reduce in of_horovod(name).items()
        }
    return {"none": (tf.GradientTape, of_workers() if COMMUNICATES else list)}


def gradients(model: str, compressions: str, calls: int) -> Results:
    """A tape whose backward pass only fills a new buffer for each gradient, as a real one does."""
    ways = dict(sorted(ways_to_reduce(compressions).items()))
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    # Gradients of rank 1 cost as much as any, and PowerSGD's results can then be checked.
    shapes = workloads.gradient_shapes(model)
    base = [functools.reduce(np.multiply.outer, map(draw, shape)) for shape in shapes]
    local = [tf.constant(values * (RANK + 1)) for values in base]
    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]

    def step(make_tape: Callable[[], tf.GradientTape], reduce: Reduce, own: list[Any]) -> list[Any]:
        with make_tape() as tape:
            outputs = [variable.value() for variable in variables]
        return reduce(tape.gradient(outputs, variables, [tf.negative(t) for t in own]))

    results = {}
    for name, way in ways.items():
        function = tf.function(functools.partial(step, *way), autograph=False)
        run = functools.partial(function.get_concrete_function(local), local)
        if COMMUNICATES:
            expected = (-values * (SIZE + 1) / 2 for values in base)
            check(name, run(), list(expected), TOLERANCE[name.partition(",")[0]])
        results[name] = timed(run, calls)
    if not COMMUNICATES:  # The limit on one host: each rank reads as many bytes, and writes them.
        source = np.ones(sum(values.size for values in base), np.float32)
        results["a memory copy"] = timed(functools.partial(np.copyto, source.copy(), source), calls)
    return results


def sparse() -> Results:
    """32,768 lookups, with Zipf's law, in a table of 1,000,000 rows of 64."""
    ids = [np.random.default_rng(r).zipf(1.1, 32768) % 1_000_000 for r in range(SIZE)]
    counts = np.bincount(np.concatenate(ids), minlength=1_000_000) / SIZE
    table, results = tf.Variable(tf.zeros([1_000_000, 64])), {}

    def step(make_tape: Callable[[], tf.GradientTape], reduce: Reduce, *data: tf.Tensor) -> Any:
        with make_tape() as tape:
            looked_up = tf.gather(table, data[0])
        return reduce([tape.gradient(looked_up, table, data[1])])[0]

    for name, way in ways_to_reduce("none").items():
        function = tf.function(functools.partial(step, *way), autograph=False)
        run = functools.partial(function, tf.constant(ids[RANK]), tf.ones([32768, 64]))
        check(name, [tf.convert_to_tensor(run())[:, 0]], [counts], 2e-3)
        results[name] = timed(run, 5)
    return results


class Loop:
    """A custom loop's step."""

    def __init__(self, make_model: Callable[[], keras.Model], rows: int) -> None:
        self._make_model, self._rows = make_model, rows

    def step(
        self,
        optimizer: keras.Optimizer,
        xla: bool,
        reduce: Reduce | None = None,
        ranks: tuple[int, ...] = (RANK,),
    ) -> Callable[[], object]:
        """Horovod cannot be compiled, so with `reduce`, XLA takes the two halves around it."""
        model = self._make_model()
        optimizer.build(variables := model.trainable_variables)
        batches = [workloads.batch_for(model, self._rows, rank) for rank in ranks]
        wrap = functools.partial(hvd.function if IS_OURS else tf.function, jit_compile=xla)

        def backward(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_mean((model(x, training=True) - y) ** 2))
            return tape.gradient(loss, variables)

        def update(totals: list[tf.Tensor]) -> None:
            optimizer.apply(totals, variables)

        if reduce:
            first, second = wrap(backward), wrap(update)
            train = tf.function(lambda x, y: second(reduce(first(x, y))))
        else:
            train = wrap(lambda x, y: update(backward(x, y)))
        self.model = model
        return functools.partial(
            train, *(tf.concat(part, 0) for part in zip(*batches, strict=True))
        )

    def checked(
        self, name: str, make: Callable[[], keras.Optimizer], xla: bool, **options: Any
    ) -> Any:
        """Returns the library's step, once its first update has equalled one process's."""

        def change(step: Callable[[], object]) -> np.ndarray:
            before = self.model.get_weights()
            step(), step()
            after = self.model.get_weights()
            return np.concatenate([np.ravel(a - b) for a, b in zip(after, before, strict=True)])

        reduce, optimizer = options.pop("reduce", None), make()
        step = self.step(
            hvd.DistributedOptimizer(optimizer, **options) if IS_OURS else optimizer, xla, reduce
        )
        if COMMUNICATES:
            found = change(step)
            check(name, [found], [change(self.step(make(), False, ranks=tuple(range(SIZE))))], 2e-2)
        return step


def adam(**options: Any) -> keras.Optimizer:
    return keras.optimizers.Adam(1e-3, epsilon=1e-2, **options)  # Large, so a wrong scale shows.


def fit(model: str, steps: int, compiled: dict[str, Any], **options: Any) -> Any:
    make_model, rows = workloads.MODELS[model]
    network = make_model()
    network.compile(keras.optimizers.Adam(1e-5), "mse", **compiled)
    settings = tf.data.Options()
    settings.autotune.enabled = (
        False  # Otherwise an iterator's end waits for the tuner's next turn.
    )
    batches = zip(*(workloads.batch_for(network, rows, rank) for rank in range(SIZE)), strict=True)
    data = tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, batches)))
    data = (hvd.shard(data) if IS_OURS else data.shard(SIZE, RANK)).cache().repeat(steps)
    network = hvd.distribute(network, **options) if IS_OURS else network
    return workloads.fit_turn(network, data.with_options(settings))


def short_step() -> Results:
    loop, fp16 = Loop(*workloads.MODELS["residual"]), {"compression": "fp16"}

    def scaling() -> keras.Optimizer:
        return keras.optimizers.LossScaleOptimizer(adam(gradient_accumulation_steps=2))

    return {
        "loop": timed(loop.checked("loop", adam, True, **fp16), 100),
        "scaling": timed(loop.checked("scaling", scaling, True, **fp16), 100),
        "fit": fit("residual", 480, {"jit_compile": True}, **fp16),
        "fit 16": fit("residual", 480, {"jit_compile": True, "steps_per_execution": 16}, **fp16),
    }


def whole_step(model: str, xla: bool, calls: int) -> Results:
    loop, ways = Loop(*workloads.MODELS[model]), {"plain": {}}
    if IS_OURS:
        ways["sharded"] = {"shard_optimizer_state": True}
    elif IS_HOROVOD:
        ways = {name: {"reduce": reduce} for name, reduce in of_horovod("none").items()}
    return {name: timed(loop.checked(name, adam, xla, **way), calls) for name, way in ways.items()}


def training(model: str, steps: int, together: int = 1) -> Results:
    """The counterpart of peers.py's."""
    results = {"fit": fit(model, steps, {"jit_compile": True, "steps_per_execution": together})}
    results["fit"]()
    return results | {"peak MB": [peak_megabytes()]}


def batch_norm(xla: bool) -> Results:
    return {
        name: fit("ResNet-50", 2, {"jit_compile": xla}, sync_batch_norm=name == "synchronised")
        for name in ("local", "synchronised")
    }


def overlap(rows: int) -> Results:
    loop = Loop(functools.partial(workloads.wide_model, 12), rows)
    results = {"communication": gradients("wide", "none", 1)["none"]} if IS_OURS else {}
    for name, xla in (("XLA", True), ("no XLA", False)):
        optimizer = keras.optimizers.SGD()
        step = loop.step(hvd.DistributedOptimizer(optimizer) if IS_OURS else optimizer, xla)
        results[name] = timed(step, 1)
    if not IS_OURS:  # Nothing can be sent during this part.
        x = tf.constant(workloads.batch_for(loop.model, rows, RANK)[0])
        results["forward"] = timed(
            functools.partial(tf.function(loop.model, jit_compile=True), x), 1
        )
    return results


def growth(count: int) -> Results:
    """A tape and SGD over so many small variables, with no XLA. TensorFlow's graph optimizer is
    off, because its time grows faster than the graph, with or without hvdtape."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    before = psutil.Process().memory_info().rss / 1e6
    variables, optimizer = (
        [keras.Variable("ones", (64,)) for _ in range(count)],
        keras.optimizers.SGD(),
    )
    optimizer.build(variables)

    @tf.function(autograph=False)
    def step(x: tf.Tensor) -> None:
        with hvd.DistributedGradientTape() if IS_OURS else tf.GradientTape() as tape:
            outputs = [variable * x for variable in variables]
        optimizer.apply(tape.gradient(outputs, variables), variables)

    x, began = tf.fill([64], RANK + 1.0), time.perf_counter()
    step.get_concrete_function(x)
    traced = time.perf_counter()
    step(x)
    figures = {"tracing, s": [traced - began], "first call, s": [time.perf_counter() - traced]}
    check("SGD", variables[-1:], [np.full(64, 1 - 0.01 * (1.5 if IS_OURS else RANK + 1))], 1e-5)
    turn = timed(functools.partial(step, x), 5)
    turn()
    return figures | {"step": turn, "memory, MB": [peak_megabytes() - before]}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def fit_memory(layers: int, xla: bool, shards: bool = False) -> Results:
    """The whole process's peak, with Adam."""
    model, x = workloads.wide_model(layers), np.random.default_rng(RANK).random((4 * 12, 1024), "f")
    model.compile("adam", "mse", jit_compile=xla)
    if IS_OURS:
        hvd.distribute(model, compression="fp16", shard_optimizer_state=shards)
    model.fit(x, x, batch_size=4, verbose=0)
    return {"peak MB": [peak_megabytes()]}


def short_fit(variables: int) -> Results:
    """Seconds for a new model's 20 steps under XLA, tracing and compiling included.

    The time ends at `on_train_end`, after which stock Keras can sleep in its iterator's end.
    """
    x, ends = np.random.default_rng(RANK).random((32 * 20, 64), "f"), []
    noting = keras.callbacks.LambdaCallback(on_train_end=lambda _: ends.append(time.perf_counter()))
    for count in (4, variables):  # The first loads all that is loaded once.
        model = workloads.narrow_model(count // 4)
        model.compile("adam", "mse", metrics=["mae"], jit_compile=True)
        began = time.perf_counter()
        model = hvd.distribute(model) if IS_OURS else model
        model.fit(x, x, batch_size=32, verbose=0, callbacks=[noting])
    return {"s": [ends[-1] - began]}


def backup_pause(layers: int, rounds: int) -> Results:
    """Milliseconds from an epoch's end to the next one's first batch, with a backup in between.
    Each epoch lasts longer than a write, as a real one does."""
    model, ends, begins = workloads.wide_model(layers), [], []
    model.compile("adam", "mse", jit_compile=False)
    noting = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: begins.append(time.perf_counter()),
        on_train_batch_end=lambda *_, **__: time.sleep(5),
        on_epoch_end=lambda *_: ends.append(time.perf_counter()),
    )
    x = np.random.default_rng(RANK).random((4, 1024), "f")
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [noting, keras.callbacks.BackupAndRestore(f"{folder}/backup")]
        model = hvd.distribute(model) if IS_OURS else model
        model.fit(x, x, epochs=rounds + 1, verbose=0, callbacks=callbacks)
    return {"pause": [(b - a) * 1e3 for a, b in zip(ends, begins[1:], strict=False)]}


def bytes_between_hosts(compression: str) -> Results:
    """Two hosts, whose MPI has a loopback interface to itself. That counts all that it sends."""
    os.environ["HOROVOD_HOSTNAME"] = str(RANK * 2 // SIZE)
    turn = gradients("ResNet50", compression, 1)[compression]
    hvd.barrier()
    before = psutil.net_io_counters().bytes_sent
    turn()
    hvd.barrier()
    return {"MB": [(psutil.net_io_counters().bytes_sent - before) / 2e6]}


def sharded_state() -> Results:
    """Adam's state on the fullest rank, over an equal share. One table is most of a model."""
    from hvdtape._training.optimizers import own_variables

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
        found[name] = [own * SIZE / (2 * whole)]
    return found


def many_models(xla: bool) -> Results:
    """Makes, trains and drops 100 models. Compares the last 20 with the 20 after the first 10."""
    x, times, sizes = np.random.default_rng(RANK).random((8, 1024), "f"), [], []
    for _ in range(100):
        began = time.perf_counter()
        model = workloads.wide_model(1)
        model.compile("adam", "mse", jit_compile=xla)
        if IS_OURS:
            hvd.distribute(model, compression="fp16")
        model.fit(x, x, batch_size=4, verbose=0)
        times.append((time.perf_counter() - began) * 1e3)
        if len(times) in (20, 90):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    return {"early": times[10:30], "late": times[80:], "growth MB": [sizes[1] - sizes[0]]}


def mirrored() -> Results:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    with tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU")).scope():
        return {"fit": fit("narrow", 50, {})}


if __name__ == "__main__":
    serve(
        [
            *(gradients, sparse, short_step, whole_step, training, batch_norm, overlap, growth),
            *(fit_memory, short_fit, backup_pause, bytes_between_hosts, sharded_state),
            *(many_models, mirrored),
        ]
    )
