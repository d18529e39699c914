"""Where one rank's batches come from, and what can be known of their order."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Json, Nest
from hvdtape._data import lineage

Batches = Iterator[Nest]
Distribute = Callable[[tf.data.Dataset], Iterable[Nest]]
"""Spreads a dataset over a strategy's replicas."""


class Ranks(NamedTuple):
    rank: int
    size: int
    exchange: Callable[[str, Json], list[Json]]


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
    """Each rank's source's. An older backup has none."""
    common: Json = None
    keeps_order_of_whole: bool = False


class Source:
    """This one can only be read from its start, as a generator."""

    layout: Json = None
    """What decides which samples this rank gets, and in which order, if `rest` can use that."""
    common: Json = None
    """The same for what all ranks have alike."""
    order_before_shard: Json = None
    contents: Json = None
    """Equal on ranks that have the same data. If it is None, their first batches must tell."""
    keeps_order_of_whole = False
    """Whether any number of ranks reads the samples of all in the same order."""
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

    def save(self, batches: Batches) -> Nest:
        """Returns the iterator's state, or None if it has none that can be kept."""

    def load(self, place: Place, state: Nest) -> Batches | None:
        return None

    def catch_up(self, passes: int) -> None:
        """Does to the seeds what reading so many iterators would, beyond making them."""


class DatasetSource(Source):
    def __init__(self, batches: Iterable[Nest], dataset: tf.data.Dataset, size: int) -> None:
        super().__init__(batches)
        self._dataset = dataset
        self.order_before_shard = lineage.order_before_shard(dataset)
        self.contents = lineage.shuffled_contents(dataset)
        self.keeps_order_of_whole = lineage.keeps_order_of_whole(dataset, size)

    def save(self, batches: Batches) -> Nest:
        # A cache's state is all that it holds.
        state = None if lineage.nodes(self._dataset, "Cache") else save_iterator(batches)
        return None if state is None else [lineage.form(self._dataset), state]

    def load(self, place: Place, state: Nest) -> Batches | None:
        if state[0] != lineage.form(self._dataset):
            return None
        # The state has no seeds of a shuffle that has ended. An inner one has drawn them once
        # more, and an outer one must not keep those that loading draws.
        self.catch_up(1)
        batches = self.open(place)
        fresh = None if lineage.nodes(self._dataset, "Repeat") else save_iterator(batches)
        loaded = load_iterator(batches, state[1])
        if fresh is not None:
            load_iterator(self.open(place), fresh)
        return loaded

    def catch_up(self, passes: int) -> None:
        for shuffle in lineage.inner_shuffles(self._dataset) * passes:
            iter(shuffle)


def skip(batches: Batches, count: int) -> Batches:
    next(itertools.islice(batches, count, count), None)
    return batches


def save_iterator(batches: Batches) -> np.ndarray | None:
    if not isinstance(batches, tf.data.Iterator):
        return None
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE  # Such as a random augmentation's.
    try:
        state = tf.raw_ops.SerializeIterator(
            resource_handle=compat.get(batches, "Iterator._iterator_resource"),
            external_state_policy=ignore.value,
        )
        return to_bytes(state)
    except tf.errors.OpError:  # A generator, or over 2 GiB.
        return None


def load_iterator(batches: Batches, state: np.ndarray) -> Batches | None:
    if not isinstance(batches, tf.data.Iterator):
        return None
    try:
        tf.raw_ops.DeserializeIterator(
            resource_handle=compat.get(batches, "Iterator._iterator_resource"),
            serialized=tf.io.parse_tensor(state.tobytes(), tf.variant),
        )
    except tf.errors.OpError:
        return None
    return batches


def to_bytes(tensor: tf.Tensor) -> np.ndarray:
    return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)
