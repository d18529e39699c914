"""The gradient shapes and the models that the benchmarks use."""

import keras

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


def narrow_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    pairs = [(keras.layers.Dense(64), keras.layers.LayerNormalization()) for _ in range(30)]
    return keras.Sequential([keras.Input((64,)), *(layer for pair in pairs for layer in pair)])


def wide_model(layers: int) -> keras.Model:
    """4.2 MB of gradients for each layer."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(1024, activation="tanh") for _ in range(layers)]
    return keras.Sequential([keras.Input((1024,)), *stack])
