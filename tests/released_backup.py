"""The job that wrote backups/format_1 after its third step, with hvdtape at commit 298f44e.

It has each kind of state that a backup holds: a seed, a local variable with its momentum, and a
half-filled accumulation window.
"""

import keras
import numpy as np

import hvdtape as hvd


def train(*callbacks, spoiled_rows=0):
    ones = {"kernel_initializer": "ones"}
    layers = [keras.layers.Dense(2, name="shared", **ones), keras.layers.Dropout(0.3, seed=1)]
    own = keras.layers.Dense(1, name="own", **ones)
    model = keras.Sequential([keras.Input((2,)), *layers, own], name="model")
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(0.01, 0.9), backward_passes_per_step=2
    )
    optimizer.register_local_var(own.kernel)
    model.compile(optimizer, "mse", jit_compile=False)
    x = np.linspace(-1, 1, 24, dtype="float32").reshape(12, 2)
    y = x[:, 0] + (np.arange(12) < spoiled_rows)
    hvd.distribute(model).fit(x, y, 2, verbose=0, callbacks=list(callbacks), shuffle=False)
    return model
