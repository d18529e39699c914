"""Computes a loss that does not split by samples, such as Dice's, on the outputs of all ranks."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras_compat
from hvdtape._compat.checks import require
from hvdtape._compat.ops import Max
from hvdtape._compat.placement import outside_xla_if_split
from hvdtape._compat.types import Nest
from hvdtape._fit.losses.row_mixing import Form, RowTrace
from hvdtape._ops.arguments import Among
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors
from hvdtape._ops.tensors import grouped_allgather

_TOLERANCE = 1e-3
_UNEVEN = (
    "The ranks have padded their rows to different lengths, and a loss or a metric pools over the "
    "batch in a way that depends on the rows. Pad all batches alike, or return a value for each "
    "token and let a Keras mask or ignore_class leave out the padding."
)
_POOLED_IN_KERAS = ("circle", "dice", "tversky")
_forms: weakref.WeakKeyDictionary[keras.Loss, Form | None] = weakref.WeakKeyDictionary()


def is_from_keras(loss_or_metric: object) -> bool:
    """Whether a loss or a metric is Keras's own, and wraps no function of the user's."""
    wrapped = [vars(loss_or_metric).get(name) for name in keras_compat.WRAPPED_FUNCTION]
    parts = [type(loss_or_metric), *filter(None, wrapped)]
    return all(str(getattr(part, "__module__", "")).startswith("keras.") for part in parts)


def form_of(loss: keras.Loss, y_true: Nest, y_pred: Nest) -> Form | None:
    """Returns the form of what the loss's `call` returns. It is None if the loss gathers the rows
    itself, or cannot be traced."""
    if (
        is_from_keras(loss)
        and getattr(vars(loss).get("fn"), "__name__", "") not in _POOLED_IN_KERAS
    ):
        return Form.EACH_ROW
    if type(loss).__call__ is not keras.Loss.__call__:
        return None
    if loss not in _forms:
        _forms[loss] = form_of_function(
            functools.partial(type(loss).call, loss), loss.dtype, y_true, y_pred
        )
    return _forms[loss]


def form_of_function(
    function: Callable[[Nest, Nest], Nest],
    dtype: str,
    y_true: Nest,
    y_pred: Nest,
    unknown: Form | None = None,
) -> Form | None:
    """Returns None if the function gathers the rows itself, and `unknown` if it cannot be
    traced."""

    def call(*batches: Nest) -> tf.Tensor:
        cast = tf.nest.map_structure(lambda batch: tf.cast(batch, dtype), batches)
        return tf.convert_to_tensor(function(*cast))

    with contextlib.suppress(Exception):  # It may run only eagerly, or accept only one batch size.
        traced = RowTrace(call, [y_true, y_pred])
        return None if traced.has_collectives else traced.strict_form(traced.results)
    return unknown


def gathered(
    process_set: Among, arguments: Sequence[Nest], probe: Callable[..., Nest] | None
) -> list[Nest]:
    """Returns the combined batch's labels, outputs and sample weights, with their Keras masks.

    If the ranks have padded their rows to different lengths, each token becomes a row. `probe` then
    computes the loss or metric both ways, to check that this changes nothing.
    """
    masks = [keras_compat.mask_of(batch) for batch in tf.nest.flatten(arguments[1])]
    own = tf.nest.flatten([*arguments, masks])
    has_rows = [part is not None and len(getattr(part, "shape", ())) > 0 for part in own]
    rows = list(itertools.compress(own, has_rows))

    def packed(found: Sequence[tf.Tensor]) -> list[Nest]:
        take = iter(found).__next__
        flat = [take() if flag else part for part, flag in zip(own, has_rows, strict=True)]
        *repacked, new_masks = tf.nest.pack_sequence_as([*arguments, masks], flat)
        for batch, mask in zip(tf.nest.flatten(repacked[1]), new_masks, strict=True):
            if mask is not None:
                keras_compat.set_mask(batch, mask)
        return repacked

    if probe is None:
        return packed(grouped_allgather(rows, process_set=process_set))
    tokens = _as_tokens(process_set, tf.nest.flatten(arguments[1])[0], rows)
    values = (tf.nest.flatten(probe(*found)) for found in (arguments, packed(tokens)))
    is_same = tf.reduce_all([True, *map(_is_close, *values)])
    *wholes, flags = grouped_allgather(
        [*tokens, tf.cast(is_same, tf.float32)], process_set=process_set
    )
    with tf.control_dependencies(require(tf.reduce_all(flags > 0), _UNEVEN, ValueError)):
        return packed(list(map(tf.identity, wholes)))


def _as_tokens(
    process_set: Among, outputs: tf.Tensor, tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Turns tokens into rows, by merging the leading axes up to the last in which the ranks
    differ."""
    shape, everyone = (
        tf.shape(outputs, tf.int64),
        current.route(process_set)._replace(sample_weights=None),
    )
    (extremes,) = reduce_tensors(everyone, [tf.stack([shape, -shape])], ReduceOptions(Max))
    is_joined = tf.cumsum(tf.reduce_sum(extremes, 0), reverse=True)[1:] > 0
    count = shape[0] * tf.reduce_prod(tf.where(is_joined, shape[1:], tf.ones_like(shape[1:])))
    found = []
    with outside_xla_if_split():
        for tensor in tensors:
            sizes, inner = tf.shape(tensor, tf.int64), tensor.shape.rank - 1
            is_gone = tf.pad(is_joined, [[0, inner]])[:inner]
            flat = tf.reshape(
                tensor, tf.concat([[-1], tf.where(is_gone, tf.ones_like(sizes[1:]), sizes[1:])], 0)
            )
            # Repeat a row's weight for each of its tokens.
            flat = tf.repeat(flat, count // tf.shape(flat, tf.int64)[0], axis=0)
            last = tensor.shape[-1:] if inner > 1 and inner + 1 == outputs.shape.rank else [None]
            found.append(tf.ensure_shape(flat, [*[None] * inner, *last]))
    return found


def _is_close(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    totals = [tf.reduce_sum(tf.cast(tf.stop_gradient(t), tf.float32)) for t in (first, second)]
    return ~(tf.abs(totals[0] - totals[1]) > _TOLERANCE * tf.abs(totals[0]) + 1e-6)
