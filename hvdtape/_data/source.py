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
    """Of the pass."""
    rest: Json = None
    """What was left of the pass when the ranks last changed, in its source's terms."""
    batches: Sequence[int] = ()
    """Those that each rank has trained on since."""
    samples: int = 0
    """In all those batches."""
    first_batches: Sequence[Json] = ()
    """The size and the digests of each rank's first."""
    layouts: Sequence[Json] | None = None
    """Each rank's source's."""
    common: Json = None
    keeps_order_of_whole: bool = False
    rows_done: int = 0
    """Of the next combined batch, if other ranks or other batches have ended within that."""


class Source:
    """This one can only be read from its start, as a generator."""

    layout: Json = None
    """What decides which samples this rank gets, and in which order, if `rest` can use that."""
    common: Json = None
    """The same for what all ranks have alike."""
    keeps_order_of_whole = False
    """Whether any number of ranks reads the samples of all in the same order."""
    is_sharded_by_batch = False
    is_numbered = False
    """Whether a pass depends on its number alone, and not on the iterators made before."""
    seeks = False
    """Whether `seek` is the way to a place if nothing has changed, and no state was kept."""

    def __init__(self, batches: Iterable[Nest]) -> None:
        self._batches = batches

    def open(self, place: Place) -> Batches:
        """At the start of the pass, or of its rest."""
        return iter(self._batches)

    def seek(self, place: Place, done: int) -> Batches:
        return skip(self.open(place), done)

    def rest(self, place: Place) -> Place | None:
        """Collective. A place that has only what the ranks of `place` have not trained on."""
        return None

    def misfit(self, place: Place) -> str | None:
        """Says so, if the place is in other data."""

    def save(self, batches: Batches) -> Nest:
        """Returns the iterator's state, or None if it has none that can be kept."""

    def load(self, place: Place, state: Nest) -> Batches | None:
        return None

    def save_seeds(self) -> Nest:
        """Between passes: what the source is, and the seeds that `catch_up` cannot work out."""

    def fits(self, state: Nest) -> bool:
        """Whether that result of `save` or `save_seeds` is from a source like this one."""
        return False

    def load_seeds(self, counts: Sequence[np.ndarray]) -> None:
        pass

    def fill_caches(self) -> None:
        """Before any iterator is made, so that they hold the order of the first pass."""

    def catch_up(self, passes: int) -> None:
        """Does to the seeds what reading so many iterators would, beyond making them."""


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
        # A prefetch may draw seeds meanwhile. Counts only grow, so equal ones were so throughout.
        self._counts = self._counts or self._read_counts()
        while self._has_state and (state := save_iterator(batches)) is not None:
            before, self._counts = self._counts, self._read_counts()
            if all(map(np.array_equal, before, self._counts)):
                return [self._form, state, self._counts]
        return None

    def load(self, place: Place, state: Nest) -> Batches | None:
        if not self.fits(state):
            return None
        # Loading draws seeds, and puts them right only for shuffles that have not ended. Those
        # that draw once, as the iterator is made, get them from a fresh state. Others were counted.
        batches = self.open(place)
        fresh = None if lineage.is_endless(self._dataset) else save_iterator(batches)
        loaded = load_iterator(batches, state[1])
        if fresh is not None:
            load_iterator(self.open(place), fresh)
        self.load_seeds(state[2])
        return loaded

    def save_seeds(self) -> Nest:
        self._counts = []  # The next pass moves them on.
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
