"""Profiles the ranks on which `TensorBoard` itself does not run."""

import keras
import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.types import Nest


class RankProfile(keras.callbacks.Callback):
    """Writes the same batches' profile, into a folder that TensorBoard shows as another run."""

    def __init__(self, stock: keras.callbacks.TensorBoard, rank: int) -> None:
        super().__init__()
        self.first, self._last = (
            private.get(stock, f"TensorBoard.{name}") for name in ("_start_batch", "_stop_batch")
        )
        self._folder = tf.io.gfile.join(stock.log_dir, f"rank{rank}")
        self._batches, self._is_running = 0, False

    def on_train_batch_begin(self, batch: int, logs: Nest = None) -> None:
        self._batches += 1
        if self._batches == self.first:
            tf.profiler.experimental.start(self._folder)
            self._is_running = True

    def on_train_batch_end(self, batch: int, logs: Nest = None) -> None:
        if self._batches >= self._last:
            self.on_train_end()

    def on_train_end(self, logs: Nest = None) -> None:
        if self._is_running:
            self._is_running = False
            tf.profiler.experimental.stop()
