"""Where one rank's batches come from, and what can be known of their order."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat.types import Json, Nest
from hvdtape._data import lineage
from hvdtape._data.iterator_state import SeedCounter, load_iterator, save_iterator

Batches = Iterator[Nest]
Distribute = Callable[[tf.data.Dataset], Iterable[Nest]]
"""Spreads a dataset over a strategy's replicas."""


@dataclasses.dataclass(frozen=True)
class Place:
    """How far the ranks have come in one pass over the data. It is stored and sent as JSON."""

    number: int = 0
    """The number of the pass."""
    rest: Json = None
    """What was left of the pass when the ranks last changed, in its source's terms."""
    batches: Sequence[int] = ()
    """The number of batches that each rank has trained on since then."""
    samples: int = 0
    """The number of samples in all those batches."""
    first_batches: Sequence[Json] = ()
    """The size and the digests of each rank's first batch."""
    layouts: Sequence[Json] | None = None
    """Each rank's `Source.layout`."""
    common: Json = None
    keeps_order_of_whole: bool = False
    rows_done: int = 0
    """The rows of the next combined batch that are done, after a change of ranks or batch size."""


class Source:
    """The base class can only be read from its start, like a generator."""

    layout: Json = None
    """Describes which samples this rank gets, and in which order. None if `rest` is not
    supported."""
    common: Json = None
    """The part of that description that is the same on all ranks."""
    keeps_order_of_whole = False
    """Whether the ranks together read the samples in one order, however many ranks there are."""
    is_sharded_by_batch = False
    is_numbered = False
    """Whether a pass depends on its number alone, and not on the iterators made before."""
    seeks = False
    """Whether `seek` can go to a place without a saved state, if the ranks have not changed."""

    def __init__(self, batches: Iterable[Nest]) -> None:
        self._batches = batches

    def open(self, place: Place) -> Batches:
        """Returns an iterator at the start of the pass, or of what is left of it."""
        return iter(self._batches)

    def seek(self, place: Place, done: int) -> Batches:
        return skip(self.open(place), done)

    def rest(self, place: Place) -> Place | None:
        """Returns a place that holds only the samples that `place` has not trained on, or None if
        those cannot be worked out. All ranks call this together."""
        return None

    def misfit(self, place: Place) -> str | None:
        """Returns a message if the place belongs to other data."""

    def save(self, batches: Batches) -> Nest:
        """Returns the iterator's state, or None if it has none that can be kept."""

    def load(self, place: Place, state: Nest) -> Batches | None:
        return None

    def save_seeds(self) -> Nest:
        """Returns, between passes, the source's description and the seeds that `catch_up` cannot
        replay."""

    def fits(self, state: Nest) -> bool:
        """Whether a result of `save` or `save_seeds` comes from a source like this one."""
        return False

    def load_seeds(self, counts: Sequence[np.ndarray]) -> None:
        pass

    def fill_caches(self) -> None:
        """Fills the caches before any other iterator is made, so that they hold the first pass's
        order."""

    def catch_up(self, passes: int) -> None:
        """Advances the seeds that are drawn while reading, as this many passes would have."""


class DatasetSource(Source):
    def __init__(
        self, batches: Iterable[Nest], dataset: tf.data.Dataset, size: int, is_saved: bool
    ) -> None:
        super().__init__(batches)
        self._dataset = dataset
        self.keeps_order_of_whole = lineage.keeps_order_of_whole(dataset, size)
        self.is_sharded_by_batch = lineage.is_sharded_by_batch(dataset)
        self._has_state = is_saved and lineage.has_useful_state(dataset)
        self._seed_counters = list(
            map(SeedCounter, lineage.counted_shuffles(dataset) * self._has_state)
        )
        self._counts: list[np.ndarray] = []

    def save(self, batches: Batches) -> Nest:
        # A prefetch thread may draw a seed while the state is saved. Counts only grow, so if they
        # are equal before and after, they belong to that state.
        self._counts = self._counts or self._read_counts()
        while self._has_state and (state := save_iterator(batches)) is not None:
            before, self._counts = self._counts, self._read_counts()
            if all(map(np.array_equal, before, self._counts)):
                return [self._form, state, self._counts]
        return None

    def load(self, place: Place, state: Nest) -> Batches | None:
        if not self.fits(state):
            return None
        # Loading an iterator makes every shuffle draw a seed, and then restores the seed counts
        # only of shuffles that had not ended. The next epoch would have another order. So the outer
        # shuffles get their counts back from the state of a fresh iterator, and the inner ones from
        # the counters that were saved.
        batches = self.open(place)
        fresh = None if lineage.is_endless(self._dataset) else save_iterator(batches)
        loaded = load_iterator(batches, state[1])
        if fresh is not None:
            load_iterator(self.open(place), fresh)
        self.load_seeds(state[2])
        return loaded

    def save_seeds(self) -> Nest:
        self._counts = []  # The next pass will advance the counts.
        return [self._form, self._read_counts()] if self._seed_counters else None

    def fits(self, state: Nest) -> bool:
        return self._has_state and state[0] == self._form

    def load_seeds(self, counts: Sequence[np.ndarray]) -> None:
        for counter, count in zip(self._seed_counters, counts, strict=True):
            counter.set(count)

    def fill_caches(self) -> None:
        fill_caches(self._dataset)

    def catch_up(self, passes: int) -> None:
        for shuffle in lineage.inner_shuffles(self._dataset) * passes:
            iter(shuffle)

    @functools.cached_property
    def _form(self) -> Json:
        return lineage.form(self._dataset)

    def _read_counts(self) -> list[np.ndarray]:
        return [counter.read() for counter in self._seed_counters]


def fill_caches(dataset: tf.data.Dataset) -> None:
    for cache in lineage.nodes(dataset, "Cache"):
        if lineage.nodes(cache, "Shuffle") and not lineage.may_be_endless(cache):
            cache.reduce(0, lambda count, _: count)


def skip(batches: Batches, count: int) -> Batches:
    next(itertools.islice(batches, count, count), None)
    return batches
