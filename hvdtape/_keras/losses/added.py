"""Finds out which of the losses that layers add are sums over samples, and not means.

Nothing in a loss says so. But a sum grows when a batch is repeated, and a mean does not. Only
for a term that is zero on those rows does its graph have to tell.
"""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.log import logger
from hvdtape._base.types import Nest
from hvdtape._keras.fit.state import ModelState
from hvdtape._keras.losses.row_mixing import Form, RowTrace

_ROWS, _REPEATS = 2, 4


def find_added_losses(
    state: ModelState, data: Nest, training: bool, traced: bool
) -> dict[tuple[int, int], bool]:
    """Whether each is a sum, by its layer's id and its place there. It changes no variable.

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
        return {}
    small, large = np.abs(notes).sum(axis=0)
    is_sum = large > np.sqrt(_REPEATS) * small
    unknown = [key for key, size in zip(once, small + large, strict=True) if not size]
    found = dict(zip(once, is_sum.tolist(), strict=True))
    return found | (_sums_by_graph(model, data, training, unknown) if unknown else {})


def _sums_by_graph(
    model: keras.Model, data: Nest, training: bool, keys: list[tuple[int, int]]
) -> dict[tuple[int, int], bool]:
    with contextlib.suppress(Exception):  # Then they count as means, and `verify` may notice.
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        traced = RowTrace(functools.partial(_losses, model, training=training), [x])
        return {key: traced.form(traced.results[key]) in (Form.SUM, Form.EACH_ROW) for key in keys}
    return {}


def _added(
    model: keras.Model, data: Nest, training: bool, times: int
) -> dict[tuple[int, int], float]:
    def repeat(part: tf.Tensor | None) -> tf.Tensor | None:
        return None if part is None else tf.concat([part[:_ROWS]] * times, 0)

    x = tf.nest.map_structure(repeat, keras.utils.unpack_x_y_sample_weight(data)[0])
    return {key: float(tf.reduce_sum(loss)) for key, loss in _losses(model, x, training).items()}


def _losses(model: keras.Model, x: Nest, training: bool) -> dict[tuple[int, int], tf.Tensor]:
    with keras.StatelessScope(collect_losses=True):
        model(x, training=training)
        return {
            (id(layer), place): loss
            for layer in compat.layers_of(model)
            for place, loss in enumerate(compat.get(layer, "Layer._get_own_losses")())
        }
