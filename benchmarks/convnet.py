"""Trains a convolutional network on Fashion-MNIST, and records its accuracy against time."""

import argparse
import json
import sys
import time
from importlib import import_module
from pathlib import Path
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import task

BATCH, EPOCHS, TESTS_PER_EPOCH = 256, 3, 8
HOROVOD = "Horovod fp16"


def network() -> keras.Model:
    """1.6 million parameters."""
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(1024, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def train(hvd: ModuleType, folder: Path, seed: int, compression: str) -> list[tuple[float, float]]:
    """Seconds of training, tracing included, and the test accuracy in percent after them. `hvd`
    is hvdtape, or Horovod's own module."""
    (images, labels), (test_images, test_labels) = task.load(folder=folder)
    keras.utils.set_random_seed(seed)
    model, steps = network(), len(images) // BATCH
    rate = keras.optimizers.schedules.CosineDecay(0.1, steps * EPOCHS)
    optimizer, reduce = keras.optimizers.SGD(rate, momentum=0.9), list
    if compression == HOROVOD:

        def reduce(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
            return [hvd.allreduce(g, compression=hvd.Compression.fp16) for g in gradients]
    else:
        codec = hvd.Compression.powersgd(4, 20) if compression == "powersgd" else compression
        optimizer = hvd.DistributedOptimizer(optimizer, compression=codec)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        gradients = reduce(tape.gradient(loss, model.trainable_variables))
        optimizer.apply(gradients, model.trainable_variables)

    random, seconds, curve = np.random.default_rng(seed), 0.0, []
    for _ in range(EPOCHS):
        batches = random.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH)
        for stretch in np.array_split(batches, TESTS_PER_EPOCH):
            began = time.perf_counter()
            for rows in stretch[:, hvd.rank() :: hvd.size()]:
                step(images[rows], labels[rows])
            seconds += time.perf_counter() - began
            logits = model(test_images)
            curve.append((seconds, 100 * np.mean(np.argmax(logits, axis=1) == test_labels)))
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("compression")
    parser.add_argument("seeds", type=int)
    arguments = parser.parse_args()
    library = import_module("horovod.tensorflow" if arguments.compression == HOROVOD else "hvdtape")
    library.init()
    seeds = range(arguments.seeds)
    curves = [train(library, arguments.folder, seed, arguments.compression) for seed in seeds]
    if library.rank() == 0:
        arguments.output.write_text(json.dumps(curves))
