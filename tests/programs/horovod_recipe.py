"""Horovod's recipe for an elastic `fit`: one step before `elastic.run`, and one after each reset.

Each step lowers w by 1. It ends soon after a second worker has joined.
"""

import sys
import time

import numpy as np
import tensorflow as tf

import hvdtape
import hvdtape.tensorflow.keras as hvd

hvd.init()
keras = tf.keras
start = keras.initializers.Constant(1000.0 * hvd.rank())
model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer=start)])
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
model.compile(optimizer, lambda _, output: output, jit_compile=False)
if "distribute" in sys.argv:
    hvdtape.distribute(model)
data = tf.data.Dataset.from_tensors((np.ones((1, 1), "float32"), [hvd.rank()])).repeat()
model.fit(data, steps_per_epoch=1, verbose=0)
state = hvd.elastic.KerasState(model, batch=0, epoch=0, steps=0, together=0)
state.register_reset_callbacks([lambda: model.fit(data, steps_per_epoch=1, verbose=0)])


class Counts(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        state.steps = int(optimizer.iterations)
        state.together += hvd.size() > 1
        print(f"step {state.steps}", flush=True)
        time.sleep(0.1)

    def on_epoch_end(self, epoch, logs=None):
        model.stop_training = state.together > 12


@hvd.elastic.run
def train(state):
    callbacks = [
        Counts(),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    model.fit(data, steps_per_epoch=5, epochs=10**6, callbacks=callbacks, verbose=0)


train(state)
assert model.get_weights()[0].item() == -int(optimizer.iterations) == -1 - 5 * state.epoch
print(f"rank {hvd.rank()} of {hvd.size()} is right")
