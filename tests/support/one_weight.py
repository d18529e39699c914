"""The smallest problem: one weight from 0, inputs of 1, mean squared error, and SGD at 0.25."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import Scalar, compiled
from tests.support.world import RANK, logged

QUIET = {"verbose": 0, "shuffle": False}


def column(values):
    return np.array(values, "float32").reshape(-1, 1)


def rows(*labels):
    """This rank's inputs and labels, from each rank's labels."""
    y = column(labels[RANK])
    return np.ones_like(y), y


def prepared(model=None, rate=0.25, loss="mse", verify=True, **options):
    optimizer = options.pop("optimizer", None) or keras.optimizers.SGD(rate)
    model = compiled(Scalar() if model is None else model, optimizer, loss=loss, **options)
    return hvd.distribute(model, verify=verify)


def mean_error(y, prediction):
    return tf.reduce_mean((y - prediction) ** 2)


def summed_error(y, prediction):
    return tf.reduce_sum((y - prediction) ** 2)


class OwnStep(Scalar):
    def __init__(self, error=mean_error, change=list, logs=lambda gradients: {}):
        super().__init__()
        self.error, self.change, self.logs = error, change, logs

    def train_step(self, data):
        x, y = data[:2]
        with tf.GradientTape() as tape:
            loss = self.error(y, self(x))
        gradients = self.change(tape.gradient(loss, [self.w]))
        self.optimizer.apply_gradients(zip(gradients, [self.w], strict=True))
        return self.logs(gradients)


@contextlib.contextmanager
def silence():
    with logged() as messages:
        yield
    assert messages == []
