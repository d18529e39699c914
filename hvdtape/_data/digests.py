"""Tells batches apart, without sending them."""

import zlib

import tensorflow as tf

from hvdtape._base.types import Nest


def digests_of(batch: Nest) -> list[int | None]:
    """One for each tensor. None where all its rows are equal, which says nothing of the order."""

    def digest(tensor: tf.Tensor) -> int:
        return zlib.crc32(tf.io.serialize_tensor(tensor).numpy())

    def varies(tensor: tf.Tensor) -> bool:
        is_single = not tensor.shape.rank or tensor.shape[0] == 1
        return is_single or bool(tf.reduce_any(tensor != tensor[:1]))

    parts = tf.nest.flatten(batch, expand_composites=True)
    plain = [part for part in parts if tf.is_tensor(part) and part.dtype != tf.variant]
    return [digest(tensor) if varies(tensor) else None for tensor in plain]
