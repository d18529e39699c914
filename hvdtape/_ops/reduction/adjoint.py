"""Lets a tape see through a collective, whose own ops have no gradient."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.types import Gradient


def with_adjoint(
    forward: Callable[[], list[Gradient]],
    inputs: list[Gradient],
    adjoint: Callable[[list[Gradient]], list[Gradient]],
) -> list[Gradient]:
    """Runs `forward`, and registers `adjoint` as the gradient of its dense float results. The
    adjoint gets None for any other result."""
    if tf.executing_eagerly() and not tf_compat.a_tape_is_recording():
        return forward()
    with tf_compat.stop_recording():
        outputs = forward()
    linked = [
        i
        for i, pair in enumerate(zip(inputs, outputs, strict=True))
        if all(isinstance(value, tf.Tensor) and value.dtype.is_floating for value in pair)
    ]
    if not linked:
        return outputs

    def backward(*cotangents: Gradient) -> list[tf.Tensor]:
        tf_compat.allow_variables_in_backward()
        given = dict(zip(linked, map(tf.convert_to_tensor, cotangents), strict=True))
        results = adjoint([given.get(i) for i in range(len(inputs))])
        return [results[i] for i in linked]

    @tf.custom_gradient
    def link(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        return [tf.stop_gradient(outputs[i]) for i in linked], backward

    found = dict(zip(linked, link(*(inputs[i] for i in linked)), strict=True))
    return [found.get(i, output) for i, output in enumerate(outputs)]
