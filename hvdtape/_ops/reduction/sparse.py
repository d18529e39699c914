"""Reduces `IndexedSlices` by gathering their rows."""

import functools
import warnings

import numpy as np
import tensorflow as tf

from hvdtape._comm.weights import Weight, weigh
from hvdtape._comm.wire import Wire, reducible
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST, keep_until_split, on_host, outside_xla
from hvdtape._ops.codecs.codec import Codec

_LEAST_ROOM = 32
_DISTINCT = "hvdtape_is_distinct"


def reduce_sparse(
    wire: Wire,
    values: tf.Tensor,
    indices: tf.Tensor,
    *,
    codec: Codec,
    divisor: int,
    weight: Weight | None,
    most_rows: int | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The values and indices of the sum over all members, with each row once."""
    # The number of rows changes with every batch, and XLA would compile anew for each.
    with outside_xla():
        rows, indices = _merge_rows(tf.cast(values, reducible(values.dtype)), indices)
        gather = functools.partial(wire.gather_rows, most_rows=most_rows)
        rows = codec.move(wire, weigh(rows, weight and weight.factor), gather)
        rows, indices = _merge_rows(rows, gather(indices).done())
        return tf.cast(rows if divisor == 1 else rows / divisor, values.dtype), indices


def merge_repeats(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sums repeated rows. An optimizer that squares a gradient would square each repeat
    separately."""
    source = slices.indices
    if tf.is_symbolic_tensor(source) and source.op.type == "Reshape":  # As in a gather's gradient.
        source = source.op.inputs[0]
    if getattr(source, _DISTINCT, False):
        return slices
    if not tf_compat.tracing_for_xla():
        rows = tf.cast(slices.values, reducible(slices.dtype))
        rows, indices = _merge_rows(rows, slices.indices)
        return tf.IndexedSlices(tf.cast(rows, slices.dtype), indices, slices.dense_shape)
    # XLA needs to know the number of rows, so a repeat stays, with a value of zero.
    order = tf.argsort(slices.indices, stable=True)
    indices = tf.gather(slices.indices, order)
    firsts = tf.searchsorted(indices, indices)
    rows = tf.math.unsorted_segment_sum(tf.gather(slices.values, order), firsts, tf.size(firsts))
    return tf.IndexedSlices(rows, indices, slices.dense_shape)


def mark_distinct(indices: tf.Tensor) -> tf.Tensor:
    """Says that gradients with these indices have no repeated row, except for padding."""
    setattr(indices, _DISTINCT, True)
    return indices


def steady_counts(counts: tf.Tensor) -> tf.Tensor:
    """Returns the lengths to which gradients with so many rows are padded, for a step under XLA.
    That compiles anew for each length, so one grows only when it is exceeded, and then by half."""
    room = tf_compat.plain_variable(np.zeros(counts.shape, np.int64), HOST)
    keep_until_split(room)
    with on_host():
        before = room.read_value()
        after = tf.where(counts >= before, counts + counts // 2 + _LEAST_ROOM, before)
        room.assign(after, read_value=False)
        return after


def padded(rows: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Appends zeros to a sparse gradient, up to its steady count."""
    with outside_xla():
        count = tf.size(indices, tf.int64)
        with on_host():
            ends = [[0, steady_counts(count) - count], *[[0, 0]] * (rows.shape.rank - 1)]
            edges = tf.convert_to_tensor(ends, tf.int64)
            first = edges[:1]
        return tf.pad(rows, edges), tf.pad(indices, first)


def densify(slices: tf.IndexedSlices) -> tf.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TensorFlow warns of the memory; here it is intended.
        return tf.convert_to_tensor(slices)


def nonzero_rows(tensor: tf.Tensor) -> tf.IndexedSlices:
    with outside_xla():
        used = tf.reduce_any(tensor != 0, axis=list(range(1, tensor.shape.rank)))
        indices = tf.where(used)[:, 0]
        return tf.IndexedSlices(tf.gather(tensor, indices), indices, tf.shape(tensor))


def _merge_rows(values: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    unique, positions = tf.unique(indices, tf.int64)  # A GPU keeps int32 on the host.
    # Sorted segments are summed in a fixed order on a GPU too, so all ranks get the same bits.
    order = tf.argsort(positions, stable=True)
    return tf.sparse.segment_sum(values, order, tf.gather(positions, order)), unique
