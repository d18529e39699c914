"""Saves and loads a `tf.data` iterator, and what its state leaves out of a shuffle's seeds."""

import numpy as np
import tensorflow as tf

from hvdtape._compat import private, tf_compat
from hvdtape._compat.placement import HOST

_MOST_SEEDS = 100_000


def save_iterator(batches: object) -> np.ndarray | None:
    if not isinstance(batches, tf.data.Iterator):
        return None
    try:
        return _save(batches)
    except tf.errors.OpError:  # It reads a Python generator, or its state exceeds 2 GiB.
        return None


def load_iterator(batches: object, state: np.ndarray) -> tf.data.Iterator | None:
    if not isinstance(batches, tf.data.Iterator):
        return None
    try:
        _load(batches, state)
    except tf.errors.OpError:
        return None
    return batches


def to_bytes(tensor: tf.Tensor) -> np.ndarray:
    return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)


class SeedCounter:
    """Reads and sets how many seeds a shuffle has drawn, which decides its next order.

    All iterators of a shuffle share that count, and it is in the saved state of each until that
    iterator ends. So this class keeps a probe, an iterator that it never reads. Create it only
    while no other iterator of the shuffle is being read.
    """

    def __init__(self, shuffle: tf.data.Dataset) -> None:
        self._probe = _plain_iterator(shuffle)
        # A saved state grows with the shuffle's buffer, so counts are copied to a shuffle of size
        # 1.
        with tf.device(HOST):
            empty = tf.data.Dataset.range(0).shuffle(1, seed=1)
        self._empty, self._empty_probe = _plain_iterator(empty), _plain_iterator(empty)
        # Making the probe has drawn a seed, which must be undone. A count can only be raised, so
        # this counts up from zero until it meets the present one, and keeps the one before.
        zero = np.frombuffer(tf_compat.with_no_draws(_save(self._empty).tobytes()), np.uint8)
        now = self.read()
        before = found = self._shrink(zero)
        for _ in range(_MOST_SEEDS):
            if np.array_equal(found, now):
                break
            _plain_iterator(empty)
            before, found = found, _save(self._empty_probe)
        else:
            raise RuntimeError(
                f"A shuffle of this dataset has been started more than {_MOST_SEEDS:,} times, or "
                f"TensorFlow {tf.__version__} counts that in a way that hvdtape does not know, so "
                "no backup could keep its order. Make the dataset anew, or upgrade hvdtape."
            )
        self.set(before)

    def read(self) -> np.ndarray:
        return self._shrink(_save(self._probe))

    def set(self, count: np.ndarray) -> None:
        _load(self._probe, count)

    def _shrink(self, state: np.ndarray) -> np.ndarray:
        _load(self._empty, state)
        return _save(self._empty_probe)


def _plain_iterator(dataset: tf.data.Dataset) -> tf.data.Iterator:
    """Makes an iterator with no optimizations, so that the state of one shuffle fits any other."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_symbolic_checkpoint = False
    with tf.device(HOST):
        return iter(dataset.with_options(options))


def _save(iterator: tf.data.Iterator) -> np.ndarray:
    # A random augmentation has state that cannot be saved.
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    state = tf.raw_ops.SerializeIterator(
        resource_handle=private.get(iterator, "Iterator._iterator_resource"),
        external_state_policy=ignore.value,
    )
    return to_bytes(state)


def _load(iterator: tf.data.Iterator, state: np.ndarray) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=private.get(iterator, "Iterator._iterator_resource"),
        serialized=tf.io.parse_tensor(state.tobytes(), tf.variant),
    )
