"""The gradient shapes and the models that the benchmarks use, for any backend of Keras."""

import time
from collections.abc import Callable

import keras
import numpy as np

Shape = tuple[int, ...]


def gradient_shapes(model: str) -> list[Shape]:
    """`model` is one of those below, or a name in `keras.applications`."""
    own = {
        "BERT-base": _bert_base(),
        "wide": [(1024, 1024), (1024,)] * 12,
        "small tensors": [(64, 64), (64,), (64,), (64,)] * 500,
    }
    if model in own:
        return own[model]
    built = getattr(keras.applications, model)(weights=None)
    return [tuple(variable.shape) for variable in built.trainable_variables]


def _bert_base() -> list[Shape]:
    """199 tensors, 438 MB."""
    norm, square = [(768,), (768,)], [(768, 768), (768,)]
    layer = [*square * 4, *norm, (768, 3072), (3072,), (3072, 768), (768,), *norm]
    return [(30522, 768), (512, 768), (2, 768), *norm, *layer * 12, *square]


def narrow_model(blocks: int = 30) -> keras.Model:
    """Four small variables for each block."""
    keras.utils.set_random_seed(0)
    pairs = [(keras.layers.Dense(64), keras.layers.LayerNormalization()) for _ in range(blocks)]
    return keras.Sequential([keras.Input((64,)), *(layer for pair in pairs for layer in pair)])


def wide_model(layers: int) -> keras.Model:
    """4.2 MB of gradients for each layer."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(1024, activation="tanh") for _ in range(layers)]
    return keras.Sequential([keras.Input((1024,)), *stack])


def residual_model() -> keras.Model:
    """Six small residual blocks, whose step is so short that any cost on the host shows."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    x = inputs = keras.Input((128,))
    for _ in range(6):
        x = x + layers.Dense(128)(layers.Dense(128, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, x)


def tiny_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(32)]
    return keras.Sequential([keras.Input((32,)), *layers])


def transformer() -> keras.Model:
    """Six encoder layers of width 256, with 4.7 million weights."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    x = inputs = keras.Input((64, 256))
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "relu")(x)))
    return keras.Model(inputs, x)


def resnet() -> keras.Model:
    """ResNet-50, with its 53 batch norms, for images of 64 x 64."""
    keras.utils.set_random_seed(0)
    return keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None
    )


MODELS = {
    "tiny": (tiny_model, 32),
    "residual": (residual_model, 64),
    "narrow": (narrow_model, 32),
    "transformer": (transformer, 4),
    "wide": (lambda: wide_model(24), 32),
    "ResNet-50": (resnet, 8),
}
"""Each with the rows of one rank's batch."""


def batch_for(model: keras.Model, rows: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    draw = np.random.default_rng(rank).standard_normal
    x, y = (draw((rows, *s[1:]), np.float32) for s in (model.input_shape, model.output_shape))
    return x, y


def fit_turn(model: keras.Model, data: object) -> Callable[[], float]:
    """Times the second of two epochs, which has none of the work that starts a `fit`."""

    class Clock(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: object = None) -> None:
            self.milliseconds = (time.perf_counter() - self.began) * 1e3 / self.params["steps"]

    def turn() -> float:
        model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=[clock := Clock()])
        return clock.milliseconds

    return turn
