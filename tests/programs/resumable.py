"""Trains with backups in the folder given, and saves the final weights beside them."""

import argparse
import os
import signal
import threading
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd
from hvdtape._recovery.backups.weights_file import WeightsFile
from tests.support.models import Rows, compiled, mlp, regression

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--fault", choices=["sigterm", "kill while writing"])
parser.add_argument("--way", choices=["fit", "loader", "loop"], default="fit")
arguments = parser.parse_args()
hvd.init()


class Faults(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        print(f"rank {hvd.rank()} begins epoch {epoch}", flush=True)
        if epoch == 2 and arguments.fault == "kill while writing":
            for thread in threading.enumerate():  # The backup before is to be whole.
                if thread.name.startswith("hvdtape-backup"):
                    thread.join()
            WeightsFile.write = self.write_half

    def write_half(self, file):
        file.write(b"\x89HDF")
        os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch, hvd.rank(), arguments.fault) == (1, 1, 1, "sigterm"):
            os.kill(os.getpid(), signal.SIGTERM)


def fit():
    backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
    options = {"epochs": arguments.epochs, "callbacks": [Faults(), backup], "shuffle": False}
    hvd.distribute(compiled(model, optimizer))
    if arguments.way == "loader":
        loader = Rows(*regression(2000, hvd.rank()), size=2)
        loader.workers, loader.use_multiprocessing = 2, True
        model.fit(loader, verbose=0, **options)
    else:
        model.fit(*data, 2, verbose=0, **options)


def loop():
    hvd.distribute(model)
    hvd.DistributedOptimizer(optimizer, shard_optimizer_state=True)
    batches = tf.data.Dataset.from_tensor_slices(data).shuffle(10, seed=1).batch(2)
    backup, faults = hvd.Backup(folder, model, optimizer, every=3), Faults()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for epoch in backup.epochs(arguments.epochs):
        faults.on_epoch_begin(epoch)
        for number, (x, y) in enumerate(backup.batches(batches)):
            step(x, y)
            faults.on_train_batch_end(number)


optimizer = keras.optimizers.SGD(0.02, 0.9, gradient_accumulation_steps=2)
model, data = mlp(middle=keras.layers.Dropout(0.2, seed=1)), regression(10, hvd.rank())
folder = str(arguments.folder / f"backup{hvd.rank()}")  # Only rank 0's ever holds a backup.
loop() if arguments.way == "loop" else fit()
if hvd.rank() == 0:
    np.save(
        arguments.folder / "weights.npy", np.concatenate(list(map(np.ravel, model.get_weights())))
    )
