"""Forks workers, starts a second job in the same processes, and leaves one rank behind."""

import multiprocessing
import sys
import tempfile
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import Scalar, assert_close, compiled

hvd.init()
OWN = 2.0 * hvd.rank() + 1


class Data(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if multiprocessing.parent_process():
            with pytest.raises(RuntimeError, match="forked from a rank"):
                hvd.allgather_object(index)
        return np.full((1, 1), 2.0 * hvd.rank() + 1, "float32"), np.zeros((1, 1), "float32")


model = compiled(Scalar(), keras.optimizers.SGD(1.0), loss=lambda _, prediction: prediction)
backup = keras.callbacks.BackupAndRestore(tempfile.mkdtemp())
hvd.distribute(model, verify=False).fit(
    Data(workers=2, use_multiprocessing=True), callbacks=[backup], verbose=0
)
assert_close(model.w.numpy(), -4)
deadline = time.monotonic() + 60
while multiprocessing.active_children():
    assert time.monotonic() < deadline, "The workers ignore SIGTERM."
    time.sleep(0.1)

step = tf.function(lambda: hvd.allreduce(OWN))
assert_close(step(), 2)
before = hvd.stats().reductions
hvd.shutdown()
hvd.init(timeout=4)
with pytest.raises(tf.errors.OpError, match=r"before hvd\.shutdown.*Make the tf\.function again"):
    step()
assert_close(tf.function(lambda: hvd.allreduce(OWN))(), 2)
model.train_on_batch(*Data()[0])
assert_close(model.w.numpy(), -6)
assert hvd.stats().reductions - before == 2

# An error that every rank catches must not look like a stall, however long they then rest.
check = tf.function(lambda x: hvd.grouped_allreduce([tf.debugging.check_numerics(x, ""), [OWN]]))
with pytest.raises(tf.errors.InvalidArgumentError):
    check(tf.constant(np.nan))
time.sleep(5)
print(f"rank {hvd.rank()} is well", file=sys.stderr, flush=True)

if hvd.rank() == 1:
    print(f"fault at {time.time()}", flush=True)
    time.sleep(600)
