"""Rank 0 waits in shared memory for a rank that is late, and gets Ctrl-C meanwhile."""

import os
import signal
import sys
import threading
import time

import keras
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current

hvd.init(timeout=100)
w = keras.Variable([0.0] * 4)
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
wrap = {"eager": lambda f: f, "graph": tf.function, "xla": hvd.function(jit_compile=True)}
step = wrap[sys.argv[1]](lambda: optimizer.apply([tf.ones([4])], [w]))
step()


def interrupt_the_wait():
    while not current.job().communicator.ledger.read().waiting_in:
        time.sleep(0.01)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGINT)


def step_after_rank_1(seconds):
    if hvd.rank() == 0:
        threading.Thread(target=interrupt_the_wait).start()
    else:
        time.sleep(seconds)
    step()


# A script with a handler of its own finishes the step. It does not spin while it waits.
handled = []
signal.signal(signal.SIGINT, lambda *_: handled.append(True))
time.sleep(2)  # Until hvdtape has noticed the handler.
began, used = time.monotonic(), time.process_time()
step_after_rank_1(3)
assert time.process_time() - used < (time.monotonic() - began) / 2
assert (w.numpy()[0], len(handled)) == (-2, hvd.rank() == 0)

signal.signal(signal.SIGINT, signal.default_int_handler)
time.sleep(2)
with pytest.raises(KeyboardInterrupt if sys.argv[1] == "eager" else tf.errors.CancelledError):
    step_after_rank_1(600)
assert w.numpy()[0] == -2
print(f"fault at {time.time()}", flush=True)
hvd.barrier()
