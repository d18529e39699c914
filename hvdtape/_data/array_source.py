"""Batches of arrays, in an order that any rank can work out again."""

import functools

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator, alone
from hvdtape._compat import keras_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json, Nest
from hvdtape._data import lineage, strided
from hvdtape._data.digests import digests_of
from hvdtape._data.source import Batches, Distribute, Place, Source


class ArraySource(Source):
    is_numbered = seeks = True

    def __init__(
        self,
        arrays: Nest,
        batch_size: int,
        shuffle: bool,
        ranks: Communicator,
        distribute: Distribute,
    ) -> None:
        self._ranks, self._distribute = ranks, distribute
        self._rows = next(int(a.shape[0]) for a in tf.nest.flatten(arrays) if a is not None)
        with tf.device(HOST):
            self._gather = keras_compat.row_gatherer(arrays)
        self.layout = {"kind": "arrays", "rows": self._rows, "repeats": 1, "shuffle": shuffle}
        self.layout |= {"batch_size": int(batch_size), "last": self._mark(self._rows - 1)}

    def open(self, place: Place) -> Batches:
        return self.seek(place, 0)

    def seek(self, place: Place, done: int) -> Batches:
        order = functools.partial(_order, place.number)
        rank, size = self._ranks.rank, self._ranks.size
        rows, batch_size = order(self.layout, rank, 0), self.layout["batch_size"]
        if place.rest:
            rows = rows[strided.times_seen(place.rest, order, rank, size, len(rows))[rows] == 0]
        with tf.device(HOST):
            indices = tf.constant(rows, tf.int64)

            @tf.autograph.experimental.do_not_convert
            def batch(start: tf.Tensor) -> Nest:
                return self._gather(indices[start : start + batch_size])

            starts = tf.data.Dataset.range(done * batch_size, len(rows), batch_size)
            options = tf.data.Options()
            options.experimental_optimization.apply_default_optimizations = False
            options.experimental_distribute.auto_shard_policy = lineage.BY_ELEMENT
            dataset = starts.map(batch, tf.data.AUTOTUNE).prefetch(2).with_options(options)
        return iter(self._distribute(dataset))

    def rest(self, place: Place) -> Place | None:
        before = place.layouts or ()
        rank, size, exchange = self._ranks.rank, self._ranks.size, self._ranks.exchange_json
        if not strided.is_same_whole(before, exchange("the rows", self.layout)):
            return None
        # The same row counts could come from another split than `shard`'s, so compare some rows
        # too.
        lasts = {(old["rows"] - 1) * len(before) + r: old["last"] for r, old in enumerate(before)}
        own = {row // size: mark for row, mark in lasts.items() if row >= 0 and row % size == rank}
        fits = len(before) == size or all(self._mark(row) == mark for row, mark in own.items())
        if not all(exchange("the rows", fits)):
            return None
        return strided.with_another_leg(place)

    def _digests(self, rows: np.ndarray) -> list[int | None]:
        with tf.device(HOST):
            return digests_of(self._gather(tf.constant(rows, tf.int64)))

    def _mark(self, row: int) -> Json:
        return self._digests(np.array([row])) if row >= 0 else None


class WholeArraySource(ArraySource):
    """The source for a strategy's workers, each of which reads all rows, in the same order."""

    def __init__(
        self, arrays: Nest, batch_size: int, shuffle: bool, distribute: Distribute
    ) -> None:
        super().__init__(arrays, batch_size, shuffle, alone(), distribute)

    def rest(self, place: Place) -> Place | None:
        return None


def _order(number: int, layout: Json, rank: int, turn: int) -> np.ndarray:
    """Returns the order of a rank's rows in a pass. The first pass has the order that Keras gives
    it."""
    if not layout["shuffle"]:
        return np.arange(layout["rows"])
    with tf.device(HOST):
        rows, seed = tf.range(layout["rows"], dtype=tf.int64), tf.constant([number, number * rank])
        return np.asarray(tf.random.experimental.stateless_shuffle(rows, seed))
