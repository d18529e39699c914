"""Trains with BackupAndRestore in the folder given, and saves the final weights beside it."""

import argparse
import os
import signal
import threading
from pathlib import Path

import keras
import numpy as np

import hvdtape as hvd
from hvdtape._state.weights_file import WeightsFile
from tests.models import compiled, mlp, regression

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--fault", choices=["sigterm", "kill while writing"])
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
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch, hvd.rank(), arguments.fault) == (1, 1, 1, "sigterm"):
            os.kill(os.getpid(), signal.SIGTERM)


optimizer = keras.optimizers.SGD(0.02, 0.9, gradient_accumulation_steps=2)
model = hvd.distribute(compiled(mlp(middle=keras.layers.Dropout(0.2, seed=1)), optimizer))
# Only rank 0's folder ever holds a backup.
backup = keras.callbacks.BackupAndRestore(
    str(arguments.folder / f"backup{hvd.rank()}"), delete_checkpoint=False
)
data = regression(10, hvd.rank())
model.fit(*data, 2, arguments.epochs, 0, [Faults(), backup], shuffle=False)
if hvd.rank() == 0:
    np.save(
        arguments.folder / "weights.npy", np.concatenate(list(map(np.ravel, model.get_weights())))
    )
