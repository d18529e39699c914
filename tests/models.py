"""Small models and data, for comparing a distributed run with one plain Keras process."""

import keras
import numpy as np
import tensorflow as tf


def assert_close(actual, expected, rtol=1e-6):
    """The same structure, and each array's error is small next to its largest expected value."""
    if isinstance(actual, dict) or isinstance(expected, dict):
        assert isinstance(actual, dict) == isinstance(expected, dict)
        assert set(actual) == set(expected)
        for key in expected:
            assert_close(actual[key], expected[key], rtol)
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for found, wanted in zip(actual, expected, strict=True):
            assert_close(found, wanted, rtol)
    else:
        found, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        assert found.shape == wanted.shape
        assert np.isfinite(wanted).all(), "Next to inf or NaN, every error is small."
        np.testing.assert_allclose(found, wanted, rtol=0, atol=rtol * np.abs(wanted).max(initial=0))


def assert_same_weights(model, reference, rtol=1e-6):
    flat = [np.concatenate([w.ravel() for w in m.get_weights()]) for m in (model, reference)]
    assert_close(*flat, rtol)


def regression(samples, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(samples, 4)).astype("float32")
    return x, (x[:, :1] - x[:, 1:2] ** 2).astype("float32")


def dense(units, seed, **options):
    return keras.layers.Dense(
        units, kernel_initializer=keras.initializers.GlorotUniform(seed), **options
    )


def mlp(seed=0, kind=keras.Model, middle=None):
    inputs = keras.Input((4,))
    hidden = dense(5, seed + 1, activation="tanh")(inputs)
    return kind(inputs, dense(1, seed + 100)(middle(hidden) if middle else hidden))


def compiled(model, optimizer=None, **options):
    options = {"loss": "mse", "jit_compile": False, **options}
    model.compile(optimizer or keras.optimizers.SGD(0.1), **options)
    return model


def batches(*arrays, size):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


class Scalar(keras.Model):
    """Predicts w * x."""

    def __init__(self, start=0.0):
        super().__init__()
        self.w = self.add_weight(shape=(), initializer=keras.initializers.Constant(start))
        self.built = True

    def call(self, x):
        return self.w * x


def with_step(make_tape=tf.GradientTape, apply=None):
    """A model class with a user's own train_step."""

    class Custom(keras.Model):
        def train_step(self, data):
            x, y = data
            with make_tape() as tape:
                loss = self.compute_loss(x, y, self(x, training=True))
                scaled = self.optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, self.trainable_variables)
            if apply:
                apply(self, gradients)
            else:
                self.optimizer.apply_gradients(
                    zip(gradients, self.trainable_variables, strict=True)
                )
            return {"plain": loss}

    return Custom
