"""What a rank runs for the benchmarks of embedding tables."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from cases import COMMUNICATES, IS_HOROVOD, IS_OURS, of_horovod, peak_megabytes
from turns import RANK, SIZE, Results, check, serve, timed

if IS_OURS:
    import hvdtape as hvd

PLAIN = keras.layers.Embedding
DLRM_ROWS = [1_000_000] * 4 + [100_000] * 4 + [10_000] * 6 + [1000] * 6 + [20] * 6
"""26 tables that are as uneven as Criteo's, with its largest ones cut to a million rows."""


def zipf_ids(rows: list[int], count: int, rank: int, seed: int = 0) -> np.ndarray:
    ids = np.random.default_rng([rank, seed]).zipf(1.1, (count, len(rows)))
    return (ids % 2**31 * 7919 % np.array(rows)).astype("int32")


def sgd() -> keras.Optimizer:
    optimizer = keras.optimizers.SGD()
    return hvd.DistributedOptimizer(optimizer) if IS_OURS else optimizer


def step_of(
    model: keras.Model, optimizer: keras.Optimizer, xla: bool, reduce: Any = None
) -> Callable[..., object]:
    """Horovod cannot be compiled, so with `reduce`, XLA takes the two halves around it."""
    optimizer.build(weights := model.trainable_weights)
    wrap = functools.partial(hvd.function if IS_OURS else tf.function, jit_compile=xla)

    def backward(x: Any, y: tf.Tensor) -> list[Any]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        return tape.gradient(loss, weights)

    def update(gradients: list[Any]) -> None:
        optimizer.apply(gradients, weights)

    if reduce:
        first, second = (wrap(half) if xla else half for half in (backward, update))
        return tf.function(lambda x, y: second(by_kind(reduce, first(x, y))), autograph=False)
    return wrap(lambda x, y: update(backward(x, y)))


def by_kind(reduce: Any, gradients: list[Any]) -> list[Any]:
    """Horovod's grouped allreduce fails on a mix of sparse and dense gradients."""
    is_dense = [isinstance(gradient, tf.Tensor) for gradient in gradients]
    totals = [
        iter(reduce([g for g, flag in zip(gradients, is_dense, strict=True) if flag == kind]))
        for kind in (False, True)
    ]
    return [next(totals[flag]) for flag in is_dense]


def cycling(step: Callable[..., object], batches: list[Any]) -> Callable[[], object]:
    """Each batch has another number of distinct ids."""
    tensors = tf.nest.map_structure(tf.constant, batches)

    def run() -> None:
        tensors.append(batch := tensors.pop(0))
        step(*batch)

    for _ in batches:
        run()
    return run


def one_table(kind: type, rows: int, width: int = 32) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [kind(rows, width), keras.layers.Flatten(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *layers])


def table_growth(xla: bool) -> Results:
    """SGD on 256 rows of 8 ids, which are drawn evenly."""
    results = {}
    kinds = {"plain": PLAIN} | ({"sharded": hvd.ShardedEmbedding} if IS_OURS else {})
    for name, kind in kinds.items():
        for rows in (100_000, 1_000_000):
            draw = np.random.default_rng(RANK)
            y = np.ones((256, 1), "float32")
            batches = [(draw.integers(0, rows, (256, 8), "int32"), y) for _ in range(8)]
            step = step_of(one_table(kind, rows), sgd(), xla)
            results[f"{name}, {rows:,} rows"] = timed(cycling(step, batches), 100)
    return results


def dlrm(kind: type, rows: list[int]) -> keras.Model:
    """The layers that DLRM's authors chose for Criteo's Kaggle data."""
    keras.utils.set_random_seed(0)
    numbers, ids = keras.Input((13,)), keras.Input((len(rows),), dtype="int32")
    bottom = numbers
    for units in (512, 256, 64, 16):
        bottom = keras.layers.Dense(units, "relu")(bottom)
    found = [kind(count, 16)(ids[:, field]) for field, count in enumerate(rows)]
    features = keras.ops.stack([bottom, *found], axis=1)
    products = keras.layers.Flatten()(keras.layers.Dot(axes=2)([features, features]))
    top = keras.layers.Concatenate()([bottom, products])
    for units in (512, 256):
        top = keras.layers.Dense(units, "relu")(top)
    return keras.Model([numbers, ids], keras.layers.Dense(1)(top))


def dlrm_step(count: int) -> Results:
    """Horovod gets whole tables. The first step on small ones must equal one process's."""

    def batch(rows: list[int], rank: int, seed: int = 0) -> Any:
        draw = np.random.default_rng([rank, seed]).random
        return [draw((count, 13), "f4"), zipf_ids(rows, count, rank, seed)], draw((count, 1), "f4")

    def make(rows: list[int]) -> keras.Model:
        return hvd.distribute(dlrm(hvd.ShardedEmbedding, rows)) if IS_OURS else dlrm(PLAIN, rows)

    # The steps share it. With one each, four launches of four ranks would not fit into 24 GB.
    large = make(DLRM_ROWS)
    batches = [batch(DLRM_ROWS, RANK, seed) for seed in range(8)]
    small, results = [50] * 3, {}
    x, y = tf.nest.map_structure(
        lambda *parts: tf.concat(parts, 0), *(batch(small, rank) for rank in range(SIZE))
    )
    before = (alone := dlrm(PLAIN, small))(x)
    step_of(alone, keras.optimizers.SGD(), False)(x, y)
    for how, reduce in (of_horovod("none") if IS_HOROVOD else {"step": None}).items():
        for xla in (False, True):
            name = f"{how}{', XLA' * xla}"
            step_of(model := make(small), sgd(), xla, reduce)(*batch(small, RANK))
            if COMMUNICATES:
                check(name, [model(x) - before], [alone(x) - before], 1e-2)
            results[name] = timed(cycling(step_of(large, sgd(), xla, reduce), batches), 16)
    return results


def table_bytes() -> Results:
    """Over the bytes of the distinct ids, rows and gradients that belong to other ranks."""
    model, ids = one_table(hvd.ShardedEmbedding, 1_000_000), zipf_ids([1_000_000] * 8, 1024, RANK)
    before = hvd.stats().bytes_sent
    with tf.GradientTape() as tape:
        rows = model.layers[0](ids)
    tape.gradient(rows, model.layers[0].weights)
    needed = len(np.unique(ids)) * (4 + 2 * 32 * 4) * (SIZE - 1) / SIZE
    return {"ratio": [(hvd.stats().bytes_sent - before) / needed]}


def table_memory(xla: bool) -> Results:
    """A table of 4 GB with Adagrad. The peak so far, beyond that of the same with a tiny one, over
    the rank's share of the table and of its state."""
    rows, results = 15_625_000, {}
    with tempfile.TemporaryDirectory() as own:
        folder = Path(hvd.broadcast_object(own))
        for size in (1000, rows):
            empty = peak_megabytes()
            model = one_table(hvd.ShardedEmbedding, size, 64)
            model.compile("adagrad", "mse", jit_compile=xla)
            data = zipf_ids([size] * 8, 512, RANK), np.ones((512, 1))
            fit = functools.partial(hvd.distribute(model).fit, *data, verbose=0)
            backup = keras.callbacks.BackupAndRestore(folder / str(size), delete_checkpoint=False)

            def save(model: keras.Model = model) -> None:
                with hvd.gathered_state(model, root_rank=0):
                    if RANK == 0:
                        model.save(folder / "model.keras")
                hvd.barrier()

            stages = {
                "training": fit,
                "a backup": functools.partial(fit, callbacks=[backup]),
                "a resume": functools.partial(fit, epochs=2, callbacks=[backup]),
                "a save": save,
                "a load": functools.partial(model.load_weights, folder / "model.keras"),
            }
            for name, stage in stages.items():
                stage()
                results[name] = [(peak_megabytes() - empty) / (2 * rows * 64 * 4e-6 / SIZE)]
        hvd.barrier()
    return results


if __name__ == "__main__":
    serve([table_growth, dlrm_step, table_bytes, table_memory])
