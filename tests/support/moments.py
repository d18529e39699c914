"""Makes something happen at one moment of a `fit`."""

import os
import signal

import keras
import numpy as np

from tests.support.world import LAST, RANK, updates_of

stock = keras.callbacks


class At(stock.Callback):
    """Runs `action(model)` at the end of one epoch, or of one of its batches."""

    def __init__(self, action, epoch, batch=None):
        super().__init__()
        self.action, self.moment = action, (epoch, batch)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if self.moment == (self.epoch, batch):
            self.action(self.model)

    def on_epoch_end(self, epoch, logs=None):
        self.on_train_batch_end(None)


class Signalling(keras.Model):
    """Has the last rank do something in its second step, which no callback gives away."""

    def train_step(self, data):
        if LAST and updates_of(self.optimizer) == 1:
            self.action(self)
        return super().train_step(data)


class Crash(Exception):
    pass


def crash(_):
    raise Crash


def terminate(_):
    if LAST:
        os.kill(os.getpid(), signal.SIGTERM)


class InValidation(At):
    def on_test_batch_end(self, batch, logs=None):
        self.on_train_batch_end("validation")

    def __init__(self, action, epoch):
        super().__init__(action, epoch, "validation")


class Counting(stock.Callback):
    """A user's own, whose state decides the learning rate."""

    def __init__(self):
        super().__init__()
        self.state = {"batches": 0, 7: (np.zeros(2), None)}

    def on_train_batch_end(self, batch, logs=None):
        self.state["batches"] += 1
        self.state[7][0][:] += RANK + batch

    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.1 / (1 + self.state["batches"])

    def get_training_state(self):
        return self.state

    def set_training_state(self, state):
        self.state = state
