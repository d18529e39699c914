"""Draws a table's initial rows a span at a time, the same for any number of ranks."""

import copy

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat.placement import HOST
from hvdtape._training.embedding.table import Table
from hvdtape._training.sharded.whole_state import Span

_init = keras.initializers
_BY_VALUE = (
    _init.RandomNormal,
    _init.RandomUniform,
    _init.TruncatedNormal,
    _init.Ones,
    _init.Zeros,
)
_SEED_STEP = (
    1_000_000_007  # Users number their tables' seeds, so a span's must not be the next one.
)


class InitialRows:
    """All ranks make it together. A table of one span gets what a stock layer would."""

    def __init__(self, table: Table, initializer: keras.Initializer, dtype: str) -> None:
        self.shape = (table.rows, table.width)
        self._table, self._initializer, self._dtype = table, copy.copy(initializer), dtype
        is_stock = type(initializer).__call__.__module__.startswith("keras.")
        is_known = isinstance(initializer, (*_BY_VALUE, _init.VarianceScaling, _init.Constant))
        if len(table.spans) > 1 and not (is_stock and is_known):
            raise ValueError(
                f"The table of {table.name!r} is too large to be made at once, and "
                f"{type(initializer).__name__} may not give the same for a part of it. Use a "
                "uniform, normal, constant or variance-scaling initializer, or pass `weights`."
            )
        seed = getattr(initializer, "seed", None)
        if isinstance(seed, keras.random.SeedGenerator):
            seed = int(keras.random.randint((), 0, 2**31 - 1, seed=seed))
        # Rank 0's seed counts, as its weights do for the other layers.
        self._seed = table.processes.exchange_json("a table's seed", seed)[0]

    def __getitem__(self, span: Span) -> np.ndarray:
        assert isinstance(span, slice)
        initializer, shape = self._initializer, (span.stop - span.start, self._table.width)
        if type(initializer) is _init.Constant:
            return np.broadcast_to(np.asarray(initializer.value), self.shape)[span]
        if self._seed is not None:
            number = span.start // self._table.spans[0].stop
            initializer.seed = (self._seed + number * _SEED_STEP) % 2**31 if number else self._seed
        with tf.device(HOST):
            rows = np.asarray(initializer(shape, dtype=self._dtype))
        if isinstance(initializer, _init.VarianceScaling):
            rows = rows * np.sqrt(
                _fan(initializer.mode, *shape) / _fan(initializer.mode, *self.shape)
            )
        return rows


def _fan(mode: str, rows: int, width: int) -> float:
    return {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[mode]
