"""Has Keras's epochs read from a feed, and end their passes on all ranks together."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.engines.strategy import worker_count
from hvdtape._compat import private
from hvdtape._compat.types import Json, Nest
from hvdtape._data.array_source import ArraySource, WholeArraySource
from hvdtape._data.batches import sample_count
from hvdtape._data.check import SameData
from hvdtape._data.choice import source_of
from hvdtape._data.feed import Feed, Reader
from hvdtape._data.parts import is_part_of_batches
from hvdtape._data.source import Place, Source
from hvdtape._fit.batches import Batch
from hvdtape._fit.state import ModelState

_DATASET, _LENGTH = "EpochIterator._distributed_dataset", "EpochIterator._num_batches"
_ITERATOR = "EpochIterator._current_iterator"


class Adapter(Protocol):
    batch_size: int
    num_batches: int | None

    def on_epoch_begin(self) -> None: ...

    def on_epoch_end(self) -> None: ...


class EpochIterator(Protocol):
    data_adapter: Adapter
    num_batches: int | None
    steps_per_epoch: int | None

    def enumerate_epoch(self) -> Iterator[Nest]: ...

    def catch_stop_iteration(self) -> contextlib.AbstractContextManager[None]: ...


class Epochs:
    """The training data of one `fit`. With `steps_per_epoch`, a pass may span many epochs."""

    def __init__(
        self,
        state: ModelState,
        stock: EpochIterator,
        given: Nest,
        first_epoch: int,
        is_saved: bool,
    ) -> None:
        """All ranks make it together. `given` is `fit`'s `x`, and `is_saved` says if it has
        backups."""
        self._state, self._stock = state, weakref.ref(stock)
        self._first_epoch = first_epoch
        self._resumed: Reader | None = None
        self._has_unopened = False
        batches, ranks = private.get(stock, _DATASET), state.workers
        strategy = state.model.distribute_strategy
        source = _source(given, stock.data_adapter, batches, ranks, strategy, is_saved)
        self._batches = None if source.is_numbered else batches
        number = max(first_epoch, state.passes_done) if source.is_numbered else 0
        self.feed = Feed(source, batches.element_spec, ranks, number, self._sample_count)
        self._log = state.processes.shard_log if state.processes and state.options.verify else None
        self._same_data: SameData | None = None
        if state.processes and state.options.verify:
            arrays = private.get(stock.data_adapter, "DataAdapter._inputs")
            self._same_data = SameData(state.processes, given, arrays)
        private.replace(stock, _DATASET, self)
        own = [stock.steps_per_epoch, stock.data_adapter.num_batches]
        steps, lengths = zip(*state.exchange("the epoch's length", own), strict=True)
        self.ends_together = bool(steps[0]) and len(set(steps)) == 1
        """Whether a rank whose data has ended waits for the others, from epoch to epoch."""
        self._reads_to_end, self._is_generator = (
            not any(steps),
            inspect.isgenerator(given) and is_part_of_batches(given),
        )
        self._length = own[1]
        if self.ends_together:
            self._length = None if None in lengths else max(lengths)

    def __iter__(self) -> Reader:
        if self.ends_together:
            self._set_length()
        resumed, self._resumed = self._resumed, None
        reader, stock = resumed or iter(self.feed), self._stock()
        # Making an iterator draws a shuffle's next seed, even if it is never read. If Keras keeps
        # one for the next epoch, it is opened only then, as it would be after a resume.
        if not (self.feed.source.is_numbered or (stock and stock.steps_per_epoch)):
            reader.opened()
        return reader

    @property
    def place(self) -> Json:
        return vars(self.feed.place)

    def check(self, batches: Sequence[Batch | None], is_first: bool) -> None:
        """Checks the data before its steps, on all ranks together."""
        if self._log and is_first:
            self._log.compare(is_finite=self._reads_to_end and self._is_generator)
        if self._same_data:
            for batch in batches:
                self._same_data.see(batch)

    def end_epoch(self) -> None:
        stock, feed = self._stock(), self.feed
        assert stock
        if self._log:
            self._log.compare()
            if self._reads_to_end:  # No iterator is being read now.
                self._log.begin_loop()
        same_data, self._same_data = self._same_data, None
        if same_data:
            same_data.end_pass()
        reader, kept = feed.reader(), private.get(stock, _ITERATOR)
        if not (stock.steps_per_epoch and reader and kept is reader):
            feed.end_pass()
        self._has_unopened = isinstance(kept, Reader) and kept.batches is None
        self._set_length()

    def end(self) -> None:
        """Counts the passes as used, so that the next `fit` gets a new order."""
        if self.feed.source.is_numbered:
            place = self.feed.place
            self._state.passes_done = place.number + any(place.batches)
        elif self._has_unopened:
            iter(self.feed).opened()

    def resume(self, epoch: int, batch: int, stored: Json, state: Nest) -> int:
        """Goes to a stored place, on all ranks together. Returns how many of the epoch's steps are
        done."""
        stock, feed = self._stock(), self.feed
        assert stock
        place, together = Place(**stored or {}), self._state.model.steps_per_execution
        self._catch_up(stock, epoch - self._first_epoch, place.number)
        if (found := feed.resume(place, state, together, self._state.repeat_samples)) is None:
            return batch
        reader, passed_over = found
        self._set_length()
        if not stock.steps_per_epoch:
            self._resumed = reader
            return batch if passed_over is None else passed_over
        batches = feed.place.batches
        done = max(batches) if self.ends_together else batches[self._state.rank]
        private.replace(stock, _ITERATOR, reader)
        private.replace(stock, "EpochIterator._steps_seen", done + -done % together - batch)
        return batch

    def _catch_up(self, stock: EpochIterator, epochs: int, passes: int) -> None:
        """Makes the iterators that Keras would have made, which brings seeds up to date."""
        if self._batches is None:
            return
        if passes or epochs:
            self.feed.source.fill_caches()
        if stock.steps_per_epoch:
            for _ in range(passes):
                iter(self._batches)
            for _ in range(epochs):
                stock.data_adapter.on_epoch_begin()
                stock.data_adapter.on_epoch_end()
        else:
            # An epoch that does not end by running out makes one more iterator.
            for _ in range(passes := epochs):
                with stock.catch_stop_iteration():
                    for _ in stock.enumerate_epoch():
                        if not self._length:
                            raise StopIteration
                self._set_length()
        self.feed.source.catch_up(passes)

    def _set_length(self) -> None:
        """Overrules Keras's guess, for the reason that `forget_length` gives."""
        private.replace(self._stock(), _LENGTH, None if self.feed.is_rest else self._length)

    def _sample_count(self, batch: Nest) -> int:
        local = self._state.model.distribute_strategy.experimental_local_results
        return sum(map(sample_count, local(batch)))


def forget_length(stock: EpochIterator) -> None:
    """Keras cuts each pass to the length of the first, but a rank's part may differ each time."""
    private.replace(stock, _LENGTH, stock.data_adapter.num_batches)


def _source(
    given: Nest,
    adapter: Adapter,
    batches: Nest,
    ranks: Communicator,
    strategy: tf.distribute.Strategy,
    is_saved: bool,
) -> Source:
    data, arrays = (private.get(adapter, f"DataAdapter.{name}") for name in ("_dataset", "_inputs"))
    distribute: Callable[[Nest], Nest] = strategy.experimental_distribute_dataset
    shuffle = arrays is not None and private.get(adapter, "DataAdapter._shuffle")
    if worker_count(strategy) > 1:  # Each worker reads all the data, and keeps a part of a batch.
        if arrays is None or not shuffle:
            return Source(batches)
        return WholeArraySource(arrays, adapter.batch_size, shuffle != "batch", distribute)
    if arrays is not None and shuffle != "batch":
        return ArraySource(arrays, adapter.batch_size, bool(shuffle), ranks, distribute)
    source = source_of(given if data is None else data, batches, ranks, distribute, is_saved)
    source.keeps_order_of_whole &= not getattr(adapter, "shuffle", False)
    return source
