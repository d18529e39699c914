"""Host memory that is lent to TensorFlow and comes back when the tensor is dropped.

Touching fresh pages costs more than reducing them, and a step needs the same sizes each time.
"""

import collections
import math
import weakref

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # TensorFlow's kernels require it.
_MIN_POOLED_BYTES = 1 << 16


class BufferPool:
    """Keeps no more memory than was once in use at the same time."""

    def __init__(self) -> None:
        # The garbage collector appends from any thread; the rest runs in one at a time.
        self._returned: collections.deque[np.ndarray] = collections.deque()
        self._free: list[np.ndarray] = []
        self._lent_bytes = 0
        self._peak_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an aligned array, whose memory is reused once that array object has been
        freed."""
        size = math.prod(shape) * dtype.itemsize
        pooled = size >= _MIN_POOLED_BYTES
        block = self._take(size + _ALIGNMENT) if pooled else np.empty(size + _ALIGNMENT, np.uint8)
        array = np.ndarray(shape, dtype, block, offset=-block.ctypes.data % _ALIGNMENT)
        if pooled:
            weakref.finalize(array, self._returned.append, block).atexit = False
        return array

    def _take(self, size: int) -> np.ndarray:
        while self._returned:
            self._free.append(self._returned.popleft())
            self._lent_bytes -= self._free[-1].size
        self._lent_bytes += size
        self._peak_bytes = max(self._peak_bytes, self._lent_bytes)
        for index in reversed(range(len(self._free))):
            if self._free[index].size == size:
                return self._free.pop(index)
        while self._lent_bytes + sum(block.size for block in self._free) > self._peak_bytes:
            del self._free[0]
        return np.empty(size, np.uint8)


def lend(array: np.ndarray) -> tf.Tensor:
    """A tensor that shares the array's memory and keeps the array alive."""
    if array.nbytes < _MIN_POOLED_BYTES:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
