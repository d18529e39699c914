"""Hands out one rank's batches, counts those that were trained on, and finds that place again."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._base.log import logger
from hvdtape._base.types import Nest
from hvdtape._data.digests import digests_of
from hvdtape._data.iterator_state import to_bytes
from hvdtape._data.source import Batches, Place, Ranks, Source, skip

_MOST_STATE = 256 << 20
"""Bytes of all ranks' iterators in one backup. A shuffle's buffer is a part of them."""


class Reader:
    """An iterator over one pass."""

    def __init__(self, open_batches: Callable[[], Batches], feed: "Feed") -> None:
        self.element_spec = feed.element_spec
        self.batches: Batches | None = None
        self.waiting: collections.deque[Nest] = collections.deque()
        """Those that it gives before any other."""
        self.given: collections.deque[Nest] = collections.deque()
        """Those that it has given, and that no step has used yet."""
        self._open, self._feed = open_batches, feed

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Nest:
        self._feed.reader = weakref.ref(self)
        self.given.append(self.waiting.popleft() if self.waiting else next(self.opened()))
        return self.given[-1]

    def opened(self) -> Batches:
        if self.batches is None:
            self.batches = self._open()
        return self.batches


class Feed:
    def __init__(
        self,
        source: Source,
        element_spec: Nest,
        ranks: Ranks,
        number: int,
        count_samples: Callable[[Nest], int],
    ) -> None:
        """Collective. The greatest `number` of any rank is that of the first pass."""
        self.source, self.element_spec, self._ranks = source, element_spec, ranks
        self.reader: Callable[[], Reader | None] = lambda: None
        """The one that was last read."""
        self.keeps_place = False
        self._count_samples = count_samples
        abilities = [source.keeps_order_of_whole, source.seeks, source.layout is not None]
        own = [number, source.layout, *abilities]
        numbers, layouts, *able = zip(*ranks.exchange("the data", own), strict=True)
        self._layouts = list(layouts)
        self._keeps_order, self._seeks, self._has_rest = map(all, able)
        self._tries_to_save, self._repeated = True, 0
        self._seeds: Nest = None
        """The source's, from before this pass's iterator drew any."""
        self._begin(Place(max(numbers)))

    def __iter__(self) -> Reader:
        return Reader(lambda: self.source.open(self._start), self)

    @property
    def place(self) -> Place:
        return dataclasses.replace(
            self._start, batches=self._batches.tolist(), samples=self._samples
        )

    @property
    def is_rest(self) -> bool:
        return self._start.rest is not None

    def count(self, samples: np.ndarray) -> None:
        """Collective after a pass's first step. `samples` is -1 for a rank that had no batch."""
        reader = self.reader()
        has_batch = reader and reader.given and samples[self._ranks.rank] >= 0
        batch = reader.given.popleft() if reader and has_batch else None
        if not self._batches.any() and self.keeps_place:
            self._compare_first(batch)
        self._batches += samples >= 0
        self._samples += int(samples[samples > 0].sum()) - self._repeated
        self._repeated = 0

    def end_pass(self) -> None:
        self._begin(Place(self._start.number + 1))
        self._seeds = self.source.save_seeds()

    def state(self) -> Nest:
        """This rank's iterator's, or None if its place must be found in another way."""
        if not self._batches.any():
            return self._seeds and {"seeds": self._seeds}
        reader = self.reader()
        if not (reader and reader.batches is not None and self._tries_to_save):
            return None
        state = self.source.save(reader.batches)
        size = sum(getattr(part, "nbytes", 0) for part in tf.nest.flatten(state))
        if state is None or size * self._ranks.size > _MOST_STATE:
            self._tries_to_save = False  # Finding that out can be slow.
            return None
        unused = tf.nest.flatten([*reader.given, *reader.waiting], expand_composites=True)
        parts = [(part.dtype.name, to_bytes(part)) for part in unused if part is not None]
        return {"iterator": state, "unused": parts}

    def resume(self, place: Place, state: Nest, multiple: int) -> tuple[Reader, int | None] | None:
        """Collective. Returns a reader at that place, unless it is the start of a pass.

        With it comes a number if the ranks now count their batches in another way: those that
        they pass over, which is a `multiple`.
        """
        source, (rank, size, exchange) = self.source, self._ranks
        if not any(place.batches) and place.rest is None:
            self._begin(Place(place.number))
            kept = state and state.get("seeds")
            if all(exchange("the seeds that were kept", bool(kept and source.fits(kept)))):
                source.load_seeds(kept[1])
                self._seeds = kept
            return None
        is_same = len(place.batches) == size and place.layouts in (None, self._layouts)
        if is_same:
            self._begin(place)
            # Loading moves the seeds on, which would mislead ranks that then read up to the place.
            have_all = all(exchange("the iterators that were kept", bool(state)))
            batches = source.load(place, state["iterator"]) if have_all else None
            if all(exchange("the iterators' states", batches is not None)) and batches:
                return self._reader(batches, self._unpack(state["unused"])), None
            if self._seeks:
                return self._reader(source.seek(place, place.batches[rank])), None
        if self._has_rest and place.layouts and (rest := source.rest(place)):
            self._begin(Place(rest.number, rest.rest))
            return self._reader(source.open(self._start)), None
        return self._read_up_to(place, is_same, multiple)

    def _read_up_to(self, place: Place, is_same: bool, multiple: int) -> tuple[Reader, int | None]:
        self._begin(Place(place.number, place.rest if is_same else None))
        batches = self.source.open(self._start)
        first = next(batches, None)
        self._compare_first(first)
        sizes, digests = zip(*self._start.first_batches, strict=True)
        old_sizes, old_digests = zip(*place.first_batches or self._start.first_batches, strict=True)
        kept_order = self._keeps_order and place.keeps_order_of_whole
        start, passed_over = self._start, None
        if is_same and sizes == old_sizes:
            self._begin(dataclasses.replace(place, first_batches=start.first_batches))
            if not all(map(_may_be_same, digests, old_digests)):
                self._warn(
                    "The data's order is not what it was, so up to %d samples that were trained on "
                    "come again, and as many are missed. Give each shuffle a seed.",
                    place.samples,
                )
        else:
            passed_over = place.samples // max(sum(sizes), 1) if kept_order else 0
            passed_over -= passed_over % multiple
            # Ranks that make no step must not hand on the place as they rounded it.
            samples = place.samples if kept_order else 0
            counts = [passed_over] * len(sizes)
            self._begin(dataclasses.replace(start, batches=counts, samples=samples))
            self._repeated = samples - passed_over * sum(sizes)
            self._report_change(place, sum(old_sizes), sum(sizes), bool(kept_order))
        done = int(self._batches[self._ranks.rank])
        waiting = [] if done or first is None else [first]
        return self._reader(skip(batches, max(done - 1, 0)), waiting), passed_over

    def _report_change(self, place: Place, old_batch: int, batch: int, goes_on: bool) -> None:
        change = (
            f"The data was read by {len(place.batches)} ranks in combined batches of {old_batch}, "
            f"and now by {self._ranks.size} in batches of {batch}."
        )
        if not goes_on:
            self._warn(
                "%s So its pass starts again, and repeats %d samples. Arrays, Grain and "
                "hvd.shard_files can go on without that.",
                change,
                place.samples,
            )
        elif self._repeated:
            self._warn("%s It goes on, and repeats %d samples.", change, self._repeated)

    def _begin(self, place: Place) -> None:
        self._start = dataclasses.replace(
            place,
            layouts=self._layouts,
            common=self.source.common,
            keeps_order_of_whole=self._keeps_order,
        )
        self._batches = np.array(place.batches or [0] * self._ranks.size, np.int64)
        self._samples, self._repeated = place.samples, 0

    def _reader(self, batches: Batches, waiting: Sequence[Nest] = ()) -> Reader:
        reader = Reader(lambda: batches, self)
        reader.waiting.extend(waiting)
        reader.opened()
        self.reader = weakref.ref(reader)
        return reader

    def _unpack(self, parts: Sequence[tuple[str, np.ndarray]]) -> list[Nest]:
        tensors = (tf.io.parse_tensor(data.tobytes(), dtype) for dtype, data in parts)
        specs = tf.nest.flatten(self.element_spec, expand_composites=True)
        width = sum(spec is not None for spec in specs)
        return [
            tf.nest.pack_sequence_as(
                self.element_spec,
                [None if spec is None else next(tensors) for spec in specs],
                expand_composites=True,
            )
            for _ in range(len(parts) // width)
        ]

    def _compare_first(self, batch: Nest) -> None:
        size = 0 if batch is None else self._count_samples(batch)
        firsts = self._ranks.exchange("the first batch", [size, digests_of(batch)])
        self._start = dataclasses.replace(self._start, first_batches=tuple(firsts))

    def _warn(self, message: str, *values: object) -> None:
        if self._ranks.rank == 0:
            logger.warning(message, *values)


def _may_be_same(digests: Sequence[int | None], others: Sequence[int | None]) -> bool:
    """A random augmentation changes some tensors of a batch, but hardly all."""
    pairs = [pair for pair in zip(digests, others, strict=False) if pair != (None, None)]
    return not pairs or any(first == second for first, second in pairs)
