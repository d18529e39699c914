"""Keeps arrays in a temporary file, so that they take no memory."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._compat.placement import HOST
from hvdtape._compat.temporary import writing_temporary_file

_ALIGNED_BYTES = 64  # TensorFlow needs this of a tensor's memory.
_BLOCK_BYTES = 16 << 20


class Spill:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, blocks: Iterable[np.ndarray], shape: Sequence[int], dtype: np.dtype) -> "Spilled":
        """Appends one array, given as consecutive blocks of its rows."""
        offset = self.file.seek(-self.file.seek(0, os.SEEK_END) % _ALIGNED_BYTES, os.SEEK_END)
        for block in blocks:
            left = as_bytes(block)
            with writing_temporary_file():
                while left:
                    left = left[self.file.write(left) :]
        return Spilled(self, offset, tuple(shape), dtype)


class Spilled(NamedTuple):
    spill: Spill
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """Maps the array. Only the pages that are read take memory, until the result is dropped."""
        if not self.nbytes:
            return np.zeros(self.shape, self.dtype)
        mapped = np.memmap(self.spill.file, np.uint8, "c", self.offset, (self.nbytes,))
        return np.asarray(mapped).view(self.dtype).reshape(self.shape)

    def as_tensor(self) -> tf.Tensor:
        """As `read`. Converting that result to a tensor would copy it."""
        with tf.init_scope(), tf.device(HOST):
            words = self.read().view(
                f"i{self.dtype.itemsize}"
            )  # DLPack has no bfloat16 of NumPy's.
            return tf.bitcast(tf.experimental.dlpack.from_dlpack(words.__dlpack__()), self.dtype)

    def blocks(self) -> Iterator[memoryview]:
        for start in range(0, self.nbytes, _BLOCK_BYTES):
            yield as_bytes(self.read())[start : start + _BLOCK_BYTES]


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
