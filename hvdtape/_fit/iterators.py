"""Frees the tf.data iterators of `fit` and `evaluate` without holding up the other ranks.

An iterator's end waits for its autotuner's thread. That thread can miss the signal, and then
sleeps on for about as long as the iterator has lived, up to a minute.
"""

import threading
from collections.abc import Iterator

from hvdtape._compat.types import Nest

_USUAL_SECONDS = 0.1


class Iterators:
    """Holds the last reference to each iterator, and so chooses the thread that destroys it."""

    def __init__(self) -> None:
        self._current: dict[bool, Iterator[Nest]] = {}

    def hold(self, iterator: Iterator[Nest], training: bool) -> None:
        """Holds an iterator, and frees the previous one, which Keras is done with."""
        if hasattr(iterator, "element_spec") and iterator is not self._current.get(training):
            self._free(training)
            self._current[training] = iterator

    def free_all(self) -> None:
        for training in list(self._current):
            self._free(training)

    def _free(self, training: bool) -> None:
        if training in self._current:
            last = [self._current.pop(training)]
            # Not a daemon, which would abort the process if it returned from TensorFlow while
            # Python exits.
            thread = threading.Thread(target=last.clear, name="hvdtape-iterator", daemon=False)
            thread.start()
            thread.join(_USUAL_SECONDS)
