"""Tells batches apart, without sending them."""

import os
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Nest

_MOST_ROWS, _MOST_VALUES, _VALUES_OF_A_ROW = 1024, 1 << 18, 4096


def digests_of(batch: Nest) -> list[int | None]:
    """Returns a digest for each tensor, or None if all its rows are equal, which shows no order."""

    def digest(tensor: tf.Tensor) -> int:
        return zlib.crc32(tf.io.serialize_tensor(tensor).numpy())

    def varies(tensor: tf.Tensor) -> bool:
        is_single = not tensor.shape.rank or tensor.shape[0] == 1
        return is_single or bool(tf.reduce_any(tensor != tensor[:1]))

    with tf.device(HOST):
        return [digest(tensor) if varies(tensor) else None for tensor in as_tensors(batch)]


def as_tensors(batch: Nest) -> list[tf.Tensor]:
    """Returns a batch's dense tensors, with NumPy arrays and per-replica values converted."""

    def convert(part: Nest) -> Nest:
        is_array = hasattr(part, "__array__") and not tf.is_tensor(part)
        if is_array and (array := np.asarray(part)).dtype.kind in "biufSU":
            return tf.constant(array)
        return part.values if isinstance(part, tf.distribute.DistributedValues) else part

    with tf.device(HOST):
        return plain_tensors(list(map(convert, tf.nest.flatten(batch))))


def plain_tensors(batch: Nest) -> list[tf.Tensor]:
    parts = tf.nest.flatten(batch, expand_composites=True)
    return [p for p in parts if tf.is_tensor(p) and p.dtype not in (tf.variant, tf.resource)]


def digest_of_value(value: object) -> int:
    """Hashes anything that data may hold. Objects whose content it cannot read all hash to 0."""
    if isinstance(value, str | bytes):
        return zlib.crc32(value.encode(errors="replace") if isinstance(value, str) else value)
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return digest_of_value(value.values)
    if hasattr(value, "tocsr"):  # A sparse matrix of SciPy.
        return digest_of_value(value.tocsr().data)
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return digest_of_value(np.array(list(map(digest_of_value, items))))
    if isinstance(value, os.PathLike):  # Hosts may keep the data in different folders.
        return digest_of_value(Path(value).name)
    if not (array := np.asarray(value)).dtype.hasobject:
        return zlib.crc32(array.tobytes())
    is_opaque = array.ndim == 0 and not isinstance(array.item(), str | bytes)
    return 0 if is_opaque else digest_of_value(array.ravel().tolist())


def sample_of(rows: int, values_each: int) -> slice:
    """Returns a slice of evenly spaced rows, few enough to hash quickly."""
    count = max(min(_MOST_ROWS, _MOST_VALUES // max(values_each, 1)), 16)
    return slice(0, None, -(-rows // count) or 1)


def digest_of_head(rows: Nest) -> int:
    """Hashes the first two rows, as float32, since `fit` may have changed their dtype."""
    with tf.device(HOST):
        head = np.asarray(rows[:2])
    return digest_of_value(head.astype(np.float32) if head.dtype.kind in "biuf" else head)


def row_digests(tensor: tf.Tensor) -> np.ndarray:
    with tf.device(HOST):
        if not (rows := tensor.shape[0] if tensor.shape.rank else 0):
            return np.zeros(0, np.uint64)
        if (values_each := tensor.shape.num_elements() // rows) > _VALUES_OF_A_ROW:
            tensor = tf.reshape(tensor, [rows, -1])[:, :: values_each // _VALUES_OF_A_ROW + 1]
        return np.asarray(tf.fingerprint(tensor)).view(np.uint64)[:, 0]
