"""The jobs that wrote the folders in backups/, each with every kind of state that its format has.

| Folder | Job | Stopped after | Written by |
| format_1 | `train` | step 3 | 298f44e |
| format_2 | `train_on_two_ranks` | step 3 of epoch 2 | 832756d |
| format_3 | The same | The same | The first commit with that format |
| format_4 | The same | The same | The first commit with that format |
| stock | `train_in_stock_keras` | epoch 2, with `double_checkpoint` | Keras 3.16 |
"""

import keras
import numpy as np

import hvdtape as hvd
from tests.support.models import KERAS, compiled, dense, mlp, regression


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


def train_on_two_ranks(*callbacks, seed=0):
    """Returns the last epoch's logs and weights, and the weights that `EarlyStopping` restores."""
    model = mlp(seed, middle=keras.Sequential([keras.layers.Dropout(0.3, seed=1), dense(6, seed)]))
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(0.02, 0.9, gradient_accumulation_steps=2),
        compression=hvd.Compression.powersgd(1, start_step=1),
    )
    optimizer.register_local_var(model.layers[-1].bias)
    hvd.distribute(compiled(model, optimizer, metrics=["mae"]))
    early = keras.callbacks.EarlyStopping("loss", 10, patience=5, restore_best_weights=True)
    last = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: last.append([dict(logs), model.get_weights()])
    )
    data = regression(12, hvd.rank())
    model.fit(*data, 2, 2, verbose=0, callbacks=[early, watch, *callbacks], shuffle=False)
    # Format 2 has only rank 0's best weights, and so only its local one.
    best = model.get_weights()[:-1] if KERAS >= (3, 11) else []
    return last[-1], best


def train_in_stock_keras(*callbacks, seed=0, epochs=3, distribute=lambda model: model):
    model = distribute(compiled(mlp(seed), keras.optimizers.SGD(0.1, 0.9)))
    model.fit(*regression(4), 2, epochs, verbose=0, callbacks=list(callbacks), shuffle=False)
    return model
