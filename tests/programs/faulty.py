"""Trains until rank 1 meets the fault that the argument names."""

import os
import signal
import sys
import time

import keras
import tensorflow as tf

import hvdtape as hvd

fault = sys.argv[1]
hvd.init()
w = keras.Variable([0.0] * 4)
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
step = hvd.function(lambda: optimizer.apply([tf.ones([4])], [w]), jit_compile="xla" in sys.argv)


def stall_here(seconds):
    time.sleep(seconds)


for index in range(10**9 if fault == "none" else 6):
    if index == 3 and hvd.rank() == 1:
        print(f"fault at {time.time()}", flush=True)
        if fault == "raise":
            raise ValueError("the first cause")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit":
            sys.exit(0)
        if fault == "exit abruptly":
            os._exit(0)
        if fault == "diverge":
            hvd.allreduce(tf.ones([2, 2]))
        if fault.isdecimal():
            stall_here(int(fault))
    step()
print(f"finished with w = {w.numpy()[0]}")
