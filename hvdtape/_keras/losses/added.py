"""Finds out which of the losses that layers add are sums over samples, and not means.

Nothing in a loss says so. But a sum grows when a batch is repeated, and a mean does not.
"""

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.log import logger
from hvdtape._base.types import Nest
from hvdtape._keras.fit.state import ModelState
from hvdtape._keras.losses.joint import AddedSums

_ROWS, _REPEATS = 2, 4


def find_added_sums(state: ModelState, data: Nest, training: bool, traced: bool) -> AddedSums:
    """Calls the model twice on a few rows, and changes none of its variables.

    If the step has been `traced`, the layers show whether there is anything to try.
    """
    model = state.model
    once: dict[tuple[int, int], float] = {}
    own: list[list[float]] = [[], []]
    try:
        if not traced or any(compat.get(m, "Layer._losses") for m in compat.layers_of(model)):
            first, repeated = (_added(model, data, training, times) for times in (1, _REPEATS))
            once, own = first, [list(first.values()), [repeated[key] for key in first]]
    except Exception as error:  # A model may take one batch size only, or have no `call`.
        if traced:
            logger.warning(
                "hvdtape could not try out this model's add_loss terms, and takes each for a mean "
                "over samples. If one is a sum, divide it by the batch size. The cause: %s",
                error,
            )
    notes = state.exchange("added losses", own)
    if any(len(note[0]) != len(once) for note in notes):
        return frozenset()
    small, large = np.abs(notes).sum(axis=0)
    is_sum = large > np.sqrt(_REPEATS) * small
    return frozenset(key for key, found in zip(once, is_sum, strict=True) if found)


def _added(
    model: keras.Model, data: Nest, training: bool, times: int
) -> dict[tuple[int, int], float]:
    def repeat(part: tf.Tensor | None) -> tf.Tensor | None:
        return None if part is None else tf.concat([part[:_ROWS]] * times, 0)

    x = tf.nest.map_structure(repeat, keras.utils.unpack_x_y_sample_weight(data)[0])
    with keras.StatelessScope(collect_losses=True):
        model(x, training=training)
        return {
            (id(layer), place): float(tf.reduce_sum(loss))
            for layer in compat.layers_of(model)
            for place, loss in enumerate(compat.get(layer, "Layer._get_own_losses")())
        }
