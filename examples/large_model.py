"""Trains a model whose optimizer state does not fit into one rank's memory.

    mpirun -np 4 python examples/large_model.py

With --no-sharding, it runs out of memory.
"""

import argparse
import os
import re
import resource
from pathlib import Path

# oneDNN's allocator would reserve all that the limit allows, and leave too little for the rest.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import keras
import task

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--no-sharding", dest="shards", action="store_false")
parser.add_argument("--megabytes", type=int, default=2300, help="what a rank may add to its memory")
arguments = parser.parse_args()

hvd.init()
hvd.barrier()  # TensorFlow has now started its threads, whose stacks count too.
used = int(re.findall(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (arguments.megabytes << 20),) * 2)

keras.utils.set_random_seed(0)
(images, labels), _ = task.load()

# 400 MB of weights. AMSGrad and the moving average keep four times as much.
inputs = keras.Input(images.shape[1:])
x = keras.layers.Dense(3200)(inputs)
for _ in range(10):
    x += 0.1 * keras.layers.Dense(3200, activation="relu")(x)
model = keras.Model(inputs, keras.layers.Dense(10)(x))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(1e-4, amsgrad=True, use_ema=True), loss, jit_compile=False)
hvd.distribute(model, shard_optimizer_state=arguments.shards)

history = model.fit(*hvd.shard((images[:128], labels[:128])), 16, epochs=3, verbose=0).history
if hvd.rank() == 0:
    print(f"first loss: {history['loss'][0]:.3f}\nlast loss: {history['loss'][-1]:.3f}")
