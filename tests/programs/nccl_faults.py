"""Trains on the stand-in for NCCL, which fails on rank 1 as the first argument says."""

import sys
import time

import keras
import numpy as np

import hvdtape as hvd
from tests.gpu import stand_in
from tests.support.models import compiled, mlp, regression

stand_in.install()
hvd.init()


class Fault(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == 3 and hvd.rank() == 1:
            print(f"fault at {time.time()}", flush=True)
            stand_in.fail(sys.argv[1])


model = hvd.distribute(compiled(mlp(), jit_compile=True))
backup = keras.callbacks.BackupAndRestore(sys.argv[2], save_freq=1)
model.fit(*hvd.shard(regression(32)), 2, callbacks=[Fault(), backup], verbose=0, shuffle=False)
print(f"finished with w = {np.ravel(model.weights[0])[0]}")
