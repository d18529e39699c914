"""Reduces `IndexedSlices` by gathering their rows."""

from typing import Any

import tensorflow as tf

from hvdtape._compression import Codec, is_compressor
from hvdtape._reduction.compressed import rounding_seed
from hvdtape._reduction.dense import weigh
from hvdtape._runtime.uncompiled import outside_xla, will_be_split
from hvdtape._runtime.wire import Wire, reducible


def reduce_sparse(
    wire: Wire,
    slices: tf.IndexedSlices,
    compression: Any,
    divisor: int,
    weight: tf.Tensor | None = None,
) -> tf.IndexedSlices | tf.Tensor:
    """The sum over all members, with each row once."""
    # The number of rows changes with every batch, and XLA would compile anew for each.
    with outside_xla():
        values = tf.cast(slices.values, reducible(slices.dtype))
        indices, values = _merge_rows(tf.cast(slices.indices, tf.int64), values)
        values = _gather_values(wire, weigh(values, weight), compression)
        indices, values = _merge_rows(wire.allgather(indices), values)
        values = tf.cast(values if divisor == 1 else values / divisor, slices.dtype)
        total = tf.IndexedSlices(values, tf.cast(indices, slices.indices.dtype), slices.dense_shape)
        return tf.convert_to_tensor(total) if will_be_split() else total


def nonzero_rows(tensor: tf.Tensor) -> tf.IndexedSlices:
    with outside_xla():
        used = tf.reduce_any(tensor != 0, axis=list(range(1, tensor.shape.rank)))
        indices = tf.where(used)[:, 0]
        return tf.IndexedSlices(tf.gather(tensor, indices), indices, tf.shape(tensor))


def _merge_rows(indices: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    unique, positions = tf.unique(indices)
    # Sorted segments are summed in a fixed order on a GPU too, so all ranks get the same bits.
    order = tf.argsort(positions, stable=True)
    merged = tf.sparse.segment_sum(values, order, tf.gather(positions, order))
    return unique, merged


def _gather_values(wire: Wire, values: tf.Tensor, compression: Any) -> tf.Tensor:
    if is_compressor(compression):
        packed, context = compression.compress(values)
        return compression.decompress(wire.allgather(packed), context)
    row_shape = values.shape[1:]
    if not isinstance(compression, Codec) or not row_shape.num_elements():
        return wire.allgather(values)
    rows = tf.reshape(tf.cast(values, tf.float32), [-1, row_shape.num_elements()])
    decoded = compression.decode(wire.allgather(compression.encode(rows, rounding_seed(wire))))
    return tf.cast(tf.reshape(decoded, [-1, *row_shape]), values.dtype)
