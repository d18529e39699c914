"""Computes a loss that does not split by samples, such as Dice's, on the outputs of all ranks."""

import contextlib
import weakref

import keras
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Nest
from hvdtape._keras.losses.row_mixing import Form, RowTrace
from hvdtape._public.arguments import Among
from hvdtape._public.tensors import grouped_allgather

_POOLED_IN_KERAS = ("circle", "dice", "tversky")
_forms: weakref.WeakKeyDictionary[keras.Loss, Form | None] = weakref.WeakKeyDictionary()


def is_from_keras(loss_or_metric: object) -> bool:
    """It may wrap a function of the user's."""
    wrapped = [vars(loss_or_metric).get(name) for name in compat.WRAPPED_FUNCTION]
    parts = [type(loss_or_metric), *filter(None, wrapped)]
    return all(str(getattr(part, "__module__", "")).startswith("keras.") for part in parts)


def form_of(loss: keras.Loss, y_true: Nest, y_pred: Nest) -> Form | None:
    """Of what its `call` returns. None if it gathers by itself, or no trace can show."""
    if (
        is_from_keras(loss)
        and getattr(vars(loss).get("fn"), "__name__", "") not in _POOLED_IN_KERAS
    ):
        return Form.EACH_ROW
    if type(loss).__call__ is not keras.Loss.__call__:
        return None
    if loss not in _forms:
        _forms[loss] = None

        def call(*batches: Nest) -> tf.Tensor:
            cast = tf.nest.map_structure(lambda batch: tf.cast(batch, loss.dtype), batches)
            return tf.convert_to_tensor(type(loss).call(loss, *cast))

        with contextlib.suppress(Exception):  # It may run only eagerly, or take one batch size.
            traced = RowTrace(call, [y_true, y_pred])
            _forms[loss] = None if traced.has_collectives else traced.strict_form(traced.results)
    return _forms[loss]


def gathered(process_set: Among, y_true: Nest, y_pred: Nest, sample_weight: Nest) -> list[Nest]:
    """The loss's arguments for the combined batch, with their Keras masks."""
    masks = [compat.get(batch, "Tensor._keras_mask") for batch in tf.nest.flatten(y_pred)]
    own = tf.nest.flatten([y_true, y_pred, sample_weight, masks])
    has_rows = [part is not None and len(getattr(part, "shape", ())) > 0 for part in own]
    rows = [part for part, found in zip(own, has_rows, strict=True) if found]
    wholes = iter(grouped_allgather(rows, process_set=process_set))
    flat = [next(wholes) if found else part for part, found in zip(own, has_rows, strict=True)]
    *arguments, masks = tf.nest.pack_sequence_as([y_true, y_pred, sample_weight, masks], flat)
    for batch, mask in zip(tf.nest.flatten(arguments[1]), masks, strict=True):
        if mask is not None:
            compat.replace(batch, "Tensor._keras_mask", mask)
    return arguments
