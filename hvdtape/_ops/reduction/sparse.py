"""Reduces `IndexedSlices` by gathering their rows."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.weights import Weight, weigh
from hvdtape._comm.wire import Wire, reducible
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST, keep_until_split, on_host, outside_xla, will_be_split
from hvdtape._ops.codecs.codec import Codec

_LEAST_ROOM = 32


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
    if getattr(slices, "hvdtape_is_merged", False):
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


def merged_slices(
    values: Sequence[tf.Tensor], indices: Sequence[tf.Tensor], shapes: Sequence[tf.Tensor | None]
) -> list[tf.IndexedSlices]:
    """Makes sparse gradients of rows that are distinct, and whose number changes with the batch.

    XLA would compile the update anew for each number. So under XLA, zeros pad them to a number that
    grows only when it is exceeded, and then by half.
    """
    if will_be_split():
        room = tf_compat.plain_variable(np.zeros(len(values), np.int64), HOST)
        keep_until_split(room)
        with outside_xla():
            lengths = tf.shape_n(indices, tf.int64)
            with on_host():
                counts, before = tf.concat(lengths, 0), room.read_value()
                after = tf.where(counts >= before, counts + counts // 2 + _LEAST_ROOM, before)
                room.assign(after, read_value=False)
                ends = tf.unstack(tf.pad((after - counts)[:, None, None], [[0, 0], [0, 0], [1, 0]]))
                pairs = zip(ends, values, strict=True)
                edges = [tf.pad(end, [[0, rows.shape.rank - 1], [0, 0]]) for end, rows in pairs]
            values, indices = list(map(tf.pad, values, edges)), list(map(tf.pad, indices, ends))
    found = list(map(tf.IndexedSlices, values, indices, shapes))
    for slices in found:
        slices.hvdtape_is_merged = True
    return found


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
