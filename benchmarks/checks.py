"""Times what the checks of the data and of the user's step cost, and synchronised batch norm.

Run: horovodrun -np 2 python benchmarks/checks.py
"""

import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd

ROWS, ROUNDS = 60_000, 7


class Own(keras.layers.Dense):
    """A layer of the user's own has `fit` check its first step."""


def seconds(work: Callable[[], object]) -> float:
    hvd.barrier()
    began = time.perf_counter()
    work()
    return max(hvd.allgather_object(time.perf_counter() - began))


def network(*middle: keras.Layer) -> keras.Model:
    layers = [keras.Input((784,)), keras.layers.Dense(256, "relu"), *middle, keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def convolutional() -> keras.Model:
    layers = keras.layers
    return network(
        layers.Reshape((16, 16, 1)), layers.Conv2D(32, 3), layers.Conv2D(16, 3, 2), layers.Flatten()
    )


def compare(name: str, plain: Callable[[], object], other: Callable[[], object]) -> None:
    pairs = [(seconds(plain), seconds(other)) for _ in range(ROUNDS + 1)][1:]
    before, ratio = (
        statistics.median(v) for v in zip(*((a, b / a) for a, b in pairs), strict=True)
    )
    if hvd.rank() == 0:
        print(f"{name}: {before:.3f} s without, and {ratio:.3f} times that with it", flush=True)


def epoch(model: keras.Model, part: tf.data.Dataset) -> Callable[[], object]:
    return lambda: model.fit(part.batch(64).prefetch(2), verbose=0, shuffle=False)


def main() -> None:
    hvd.init()
    generator = np.random.default_rng(0)
    arrays = generator.random((ROWS, 784), np.float32), generator.integers(10, size=ROWS)
    rows = tf.data.Dataset.from_tensor_slices(arrays)
    shuffled = rows.shuffle(1000, seed=0)
    for name, make, whole in (
        ("Digests of rows in their order", network, rows),
        ("Digests after a shuffle", network, shuffled),
        ("The same with convolutions", convolutional, shuffled),
    ):
        plain, checked = whole.shard(hvd.size(), hvd.rank()), hvd.shard(whole)
        trusting, checking = hvd.distribute(make(), verify=False), hvd.distribute(make())
        compare(name, epoch(trusting, plain), epoch(checking, checked))

    def normalizing(is_synchronized: bool) -> Callable[[], object]:
        model = network(keras.layers.BatchNormalization())
        return epoch(
            hvd.distribute(model, sync_batch_norm=is_synchronized), hvd.shard(rows).take(6400)
        )

    compare("One synchronised batch norm, in 100 steps", normalizing(False), normalizing(True))

    def first_step(verify: bool) -> Callable[[], object]:
        return lambda: epoch(
            hvd.distribute(network(Own(256)), verify=verify), hvd.shard(rows).take(64)
        )()

    compare("The check of the first step", first_step(False), first_step(True))


if __name__ == "__main__":
    main()
