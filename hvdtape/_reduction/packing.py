"""Copies tensors into the buckets of a plan, and out again."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._reduction.plan import Bucket


def pack(bucket: Bucket, tensors: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """The bucket as a vector. A tensor that fills it alone is not copied."""
    parts = []
    for piece in bucket.pieces:
        part = _reshape(tensors[piece.tensor], [-1])
        if piece.size != part.shape[0]:
            part = part[piece.start : piece.start + piece.size]
        parts.append(tf.cast(part, dtype))
        if piece.padding:
            parts.append(tf.zeros([piece.padding], dtype))
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)


def unpack(
    buckets: Sequence[Bucket], vectors: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Undoes `pack` for a whole plan. Tensors that are in no bucket are returned as they are."""
    pieces = collections.defaultdict(list)
    for bucket, vector in zip(buckets, vectors, strict=True):
        sizes = [size for piece in bucket.pieces for size in (piece.size, piece.padding) if size]
        parts = iter([vector] if len(sizes) == 1 else tf.split(vector, sizes))
        for piece in bucket.pieces:
            pieces[piece.tensor].append(next(parts))
            if piece.padding:
                next(parts)
    tensors = list(like)
    for index, found in pieces.items():
        whole = found[0] if len(found) == 1 else tf.concat(found, 0)
        tensors[index] = tf.cast(_reshape(whole, like[index].shape), like[index].dtype)
    return tensors


def _reshape(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tensor if tensor.shape.rank == len(shape) == 1 else tf.reshape(tensor, shape)
