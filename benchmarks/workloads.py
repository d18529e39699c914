"""The gradient shapes and the models that the benchmarks use."""

import keras

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    """161 tensors, 102 MB."""

    def convolution(size: int, inputs: int, outputs: int) -> list[Shape]:
        return [(size, size, inputs, outputs), (outputs,), (outputs,)]

    shapes, channels = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(1, channels, width) + convolution(3, width, width)
            shapes += convolution(1, width, 4 * width)
            if block == 0:
                shapes += convolution(1, channels, 4 * width)
            channels = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def bert_base() -> list[Shape]:
    """199 tensors, 438 MB."""
    norm, square = [(768,), (768,)], [(768, 768), (768,)]
    layer = [*square * 4, *norm, (768, 3072), (3072,), (3072, 768), (768,), *norm]
    return [(30522, 768), (512, 768), (2, 768), *norm, *layer * 12, *square]


def small_tensors() -> list[Shape]:
    return [(256,)] * 400


def narrow_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    pairs = [(keras.layers.Dense(64), keras.layers.LayerNormalization()) for _ in range(30)]
    return keras.Sequential([keras.Input((64,)), *(layer for pair in pairs for layer in pair)])


def wide_model(layers: int) -> keras.Model:
    """4.2 MB of gradients for each layer."""
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(1024, activation="tanh") for _ in range(layers)]
    return keras.Sequential([keras.Input((1024,)), *stack])
