"""Copies tensors into the buckets of a plan, and out again."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._ops.reduction.plan import Bucket


def pack(
    bucket: Bucket, tensors: Sequence[tf.Tensor], dtype: tf.DType, whole: bool = False
) -> tf.Tensor:
    """Returns a bucket as a vector, or a `whole` tensor as it is. A lone tensor is not copied."""
    if whole:
        return cast(tensors[bucket.pieces[0].tensor], dtype)
    parts = []
    zeros = {size: tf.zeros([size], dtype) for size in {p.padding for p in bucket.pieces} if size}
    for piece in bucket.pieces:
        part = _reshape(tensors[piece.tensor], [-1])
        if piece.size != part.shape[0]:
            part = part[piece.start : piece.start + piece.size]
        parts.append(cast(part, dtype))
        if piece.padding:
            parts.append(zeros[piece.padding])
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)


def unpack(
    buckets: Sequence[Bucket], vectors: Sequence[tf.Tensor], like: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Undoes `pack` for a whole plan. Tensors that are in no bucket are returned as they are."""
    pieces = collections.defaultdict(list)
    for bucket, vector in zip(buckets, vectors, strict=True):
        # With their padding the parts are aligned, and so the split copies nothing.
        sizes = [piece.size + piece.padding for piece in bucket.pieces]
        parts = [vector] if len(sizes) == 1 else tf.split(vector, sizes)
        for piece, part in zip(bucket.pieces, parts, strict=True):
            pieces[piece.tensor].append(
                tf.slice(part, [0], [piece.size]) if piece.padding else part
            )
    tensors = list(like)
    for index, found in pieces.items():
        whole = found[0] if len(found) == 1 else tf.concat(found, 0)
        tensors[index] = cast(_reshape(whole, like[index].shape), like[index].dtype)
    return tensors


def _reshape(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    is_shaped = tensor.shape.rank == len(shape) == 1 or list(tensor.shape) == list(shape)
    return tensor if is_shaped else tf.reshape(tensor, shape)


def cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
