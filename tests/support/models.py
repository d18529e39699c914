"""Small models and data, for comparing a distributed run with one plain Keras process."""

import keras
import numpy as np
import tensorflow as tf

KERAS = tuple(map(int, keras.__version__.split(".")[:2]))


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


class AddsLoss(keras.layers.Layer):
    """Passes its input on, and adds one kind of loss."""

    KINDS = ("weights", "activity", "mean", "sum", "each sample")

    def __init__(self, kind):
        penalty = keras.regularizers.L2(0.1)
        super().__init__(activity_regularizer=penalty if kind == "activity" else None)
        self.kind, self.supports_masking = kind, True
        self.scale = self.add_weight((), "ones", regularizer=penalty if kind == "weights" else None)

    def call(self, x):
        each = tf.reduce_mean(tf.reshape(x**2, [tf.shape(x)[0], -1]), axis=1)
        losses = {"mean": tf.reduce_mean(each), "sum": tf.reduce_sum(each), "each sample": each}
        if self.kind in losses:
            self.add_loss(losses[self.kind])
        return x * self.scale


def padded_text(lengths, seed=0):
    """Rows of six tokens from 1 to 8, padded with 0, and their targets."""
    x, y = np.random.default_rng(seed).integers(1, 9, (2, len(lengths), 6), "int32")
    is_token = np.arange(6) < np.reshape(lengths, (-1, 1))
    return x * is_token, y * is_token


def language_model(seed=0, mask_zero=True, outputs=1, added=(), kind=keras.Model):
    tokens, start = keras.Input((6,), dtype="int32"), keras.initializers.RandomNormal(0, 1, seed)
    hidden = keras.layers.Embedding(9, 3, start, mask_zero=mask_zero)(tokens)
    for loss in added:
        hidden = AddsLoss(loss)(hidden)
    heads = [dense(9, seed + index, name=f"head{index}")(hidden) for index in range(outputs)]
    return kind(tokens, heads if outputs > 1 else heads[0])


class Rows(keras.utils.PyDataset):
    def __init__(self, *arrays, size):
        super().__init__()
        self.arrays, self.size, self.ended_epochs = arrays, size, 0

    def __len__(self):
        return -(-len(self.arrays[0]) // self.size)

    def __getitem__(self, index):
        if index >= len(self):  # In older Keras, only this ends a loop over it.
            raise IndexError(index)
        return tuple(a[index * self.size : (index + 1) * self.size] for a in self.arrays)

    def on_epoch_end(self):
        self.ended_epochs += 1
