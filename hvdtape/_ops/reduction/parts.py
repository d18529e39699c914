"""Gives each member one part of every member's tensors, and joins such parts again."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.chunks import cut
from hvdtape._comm.wire import Wire
from hvdtape._native.ops import BLOCK
from hvdtape._ops.codecs import Compression
from hvdtape._ops.codecs.codec import Codec, Move


def scatter(wire: Wire, codec: Codec, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Row i of each matrix goes to member i. Row i of each result has come from it."""
    return _move(wire, codec, matrices, wire.alltoall)


def gather(wire: Wire, codec: Codec, rows: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each matrix has one row. Row i of each result has come from member i."""
    return _move(wire, codec, rows, wire.allgather)


def _move(wire: Wire, codec: Codec, matrices: Sequence[tf.Tensor], send: Move) -> list[tf.Tensor]:
    results = [tf.zeros([wire.size, 0], matrix.dtype) for matrix in matrices]
    for dtype in dict.fromkeys(matrix.dtype for matrix in matrices if matrix.shape[1]):
        chosen = {i: m for i, m in enumerate(matrices) if m.dtype == dtype and m.shape[1]}
        # Padded to whole blocks, so that no two tensors share a scale.
        padded = [tf.pad(m, [[0, 0], [0, -m.shape[1] % BLOCK]]) for m in chosen.values()]
        joined, fitting = tf.concat(padded, 1), codec if codec.layout(dtype) else Compression.none
        spans = cut(joined.shape[1] // BLOCK, dtype.size * wire.size * BLOCK)
        messages = [joined[:, span.start * BLOCK : span.stop * BLOCK] for span in spans]
        moved = [
            tf.reshape(
                fitting.move(wire, tf.reshape(message, [-1, BLOCK]), send),
                [wire.size, message.shape[1]],
            )
            for message in messages
        ]
        parts = tf.split(tf.concat(moved, 1), [matrix.shape[1] for matrix in padded], axis=1)
        for (index, matrix), part in zip(chosen.items(), parts, strict=True):
            results[index] = part[:, : matrix.shape[1]]
    return results
