"""The gradient shapes and the models that the benchmarks use."""

import keras
import numpy as np
import tensorflow as tf

Shape = tuple[int, ...]


def gradient_shapes(model: str) -> list[Shape]:
    """`model` is "BERT-base", or a name in `keras.applications`."""
    if model == "BERT-base":
        return _bert_base()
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


def _convnet(random: np.random.Generator) -> tuple[keras.Model, tf.Tensor]:
    """ResNet-50, and a batch of 4 images of 64 x 64."""
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), classifier_activation=None
    )
    return model, tf.constant(random.standard_normal((4, 64, 64, 3), np.float32))


def _transformer(random: np.random.Generator) -> tuple[keras.Model, tf.Tensor]:
    """Six encoder layers of width 512, which are 76 MB, and a batch of 2 x 32 tokens."""
    keras.utils.set_random_seed(0)
    layers, inputs = keras.layers, keras.Input((32, 512))
    x = inputs
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "gelu")(x)))
    return keras.Model(inputs, x), tf.constant(random.standard_normal((2, 32, 512), np.float32))


REAL_MODELS = {"convnet": _convnet, "transformer": _transformer}
