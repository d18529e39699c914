"""Finds out which of the losses that layers add are sums over samples, and not means.

A loss does not declare that. But a sum grows when a batch is repeated, and a mean does not. A term
that is zero on those rows is classified by its graph instead.
"""

import contextlib
import functools
import itertools

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras_compat, private
from hvdtape._compat.types import Nest
from hvdtape._data.batches import has_rows, sample_count
from hvdtape._fit.losses.row_mixing import Form, RowTrace
from hvdtape._fit.state import ModelState

_ROWS, _REPEATS = 2, 4
_Key = tuple[int, int]
"""Identifies an added loss: the id of its layer, and its index there."""


def find_added_sums(
    state: ModelState, data: Nest, training: bool, traced: bool
) -> frozenset[_Key] | None:
    """Returns the added losses that are sums, or None if the model cannot be tried out.

    All ranks call this together, and no variable changes. If the step has been `traced`, the layers
    already show whether they add any loss.
    """
    model = state.model
    keys: list[_Key] = []
    own: list[list[float]] | None = [[], []]
    try:
        if not traced or any(
            private.get(m, "Layer._losses") for m in keras_compat.layers_of(model)
        ):
            first, repeated = (_added(model, data, training, times) for times in (1, _REPEATS))
            keys, own = list(first), [list(first.values()), [repeated[key] for key in first]]
    except Exception:  # A model may take one batch size only, or have no `call`.
        own = None
    notes = state.exchange("added losses", own)
    if any(note is None or len(note[0]) != len(keys) for note in notes):
        return None
    small, large = np.abs(notes).sum(axis=0)
    sums = frozenset(itertools.compress(keys, large > np.sqrt(_REPEATS) * small))
    if not (zeros := list(itertools.compress(keys, small + large == 0))):
        return sums
    if (forms := _forms(model, data, training, zeros)) is None:
        return None
    if state.options.verify and (pooled := [key for key in zeros if forms[key] is Form.POOLED]):
        layer = next(m for m in keras_compat.layers_of(model) if id(m) == pooled[0][0])
        raise ValueError(
            f"The layer {layer.name!r} adds a loss that is no mean and no sum over samples, so "
            "each rank would pool over its own. Compute it from hvd.allgather's rows, and pass "
            "verify=False to hvd.distribute."
        )
    return sums | {key for key in zeros if forms[key] in (Form.SUM, Form.EACH_ROW)}


def _forms(
    model: keras.Model, data: Nest, training: bool, keys: list[_Key]
) -> dict[_Key, Form] | None:
    with contextlib.suppress(Exception):  # The model may run only eagerly.
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        traced = RowTrace(functools.partial(_losses, model, training=training), [x])
        return {key: traced.form(traced.results[key]) for key in keys}
    return None


def _added(model: keras.Model, data: Nest, training: bool, times: int) -> dict[_Key, float]:
    def repeat(part: Nest) -> Nest:
        return tf.concat([part[:_ROWS]] * times, 0) if has_rows(part, rows) else part

    rows = sample_count(data)
    x = tf.nest.map_structure(repeat, keras.utils.unpack_x_y_sample_weight(data)[0])
    return {key: float(tf.reduce_sum(loss)) for key, loss in _losses(model, x, training).items()}


def _losses(model: keras.Model, x: Nest, training: bool) -> dict[_Key, tf.Tensor]:
    # Alone, since synchronised batch norm would wait for a rank on which the trial has failed.
    with keras.StatelessScope(collect_losses=True), current.acting_alone():
        model(x, training=training)
        return {
            (id(layer), place): loss
            for layer in keras_compat.layers_of(model)
            for place, loss in enumerate(private.get(layer, "Layer._get_own_losses")())
        }
