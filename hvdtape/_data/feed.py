"""Hands out one rank's batches, counts those that were trained on, and finds that place again."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat import tf_compat
from hvdtape._compat.types import Nest
from hvdtape._data.batches import has_fixed_rows, without_rows
from hvdtape._data.digests import digests_of
from hvdtape._data.iterator_state import to_bytes
from hvdtape._data.source import Batches, Place, Source, skip
from hvdtape._training.state.packing import copy_of

_MOST_STATE = 256 << 20
"""The most bytes of iterator state, of all ranks, in one backup. It includes shuffle buffers."""


class Reader:
    """An iterator over one pass."""

    def __init__(self, open_batches: Callable[[], Batches], feed: "Feed") -> None:
        self.element_spec = feed.element_spec
        self.batches: Batches | None = None
        self.waiting: collections.deque[Nest] = collections.deque()
        """Restored batches, which are yielded before any from the iterator."""
        self.given: collections.deque[Nest] = collections.deque()
        """Batches that have been yielded, but that no step has used yet."""
        self._open, self._feed = open_batches, feed

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Nest:
        self._feed.reader = weakref.ref(self)
        self.given.append(self.waiting.popleft() if self.waiting else next(self.opened()))
        return self.given[-1]

    def unrecorded(self) -> Batches:
        """Yields the same batches, for a caller that skips them instead of training on them."""
        for batch in self:
            self.given.pop()
            yield batch

    def opened(self) -> Batches:
        if self.batches is None:
            self.batches = self._open()
        return self.batches


class Feed:
    def __init__(
        self,
        source: Source,
        element_spec: Nest,
        ranks: Communicator,
        number: int,
        count_samples: Callable[[Nest], int],
    ) -> None:
        """All ranks make it together. The first pass gets the greatest `number` of any rank."""
        self.source, self.element_spec, self._ranks = source, element_spec, ranks
        self.reader: Callable[[], Reader | None] = lambda: None
        """Returns the reader that was last read from."""
        self.keeps_place = False
        self._count_samples = count_samples
        abilities = [source.keeps_order_of_whole, source.seeks, source.layout is not None]
        own = [number, source.layout, *abilities]
        numbers, layouts, *able = zip(*ranks.exchange_json("the data", own), strict=True)
        self._layouts = list(layouts)
        self._keeps_order, self._seeks, self._has_rest = map(all, able)
        self._tries_to_save, self._repeated = True, 0
        self._seeds: Nest = None
        """The source's seed counts from before this pass's iterator was made."""
        self._begin(Place(max(numbers)))

    def __iter__(self) -> Reader:
        return Reader(lambda: self.source.open(self._start), self)

    @property
    def place(self) -> Place:
        return dataclasses.replace(
            self._start,
            batches=self._batches.tolist(),
            samples=self._samples,
            rows_done=self._rows_done,
        )

    @property
    def is_rest(self) -> bool:
        return self._start.rest is not None

    def count(self, samples: np.ndarray, steps: int = 1) -> None:
        """Counts steps, in each of which each rank had so many `samples`, or -1 if it had no batch.
        After a pass's first step, it is a collective."""
        reader, used = self.reader(), []
        if reader and samples[self._ranks.rank] >= 0:
            used = [reader.given.popleft() for _ in range(min(steps, len(reader.given)))]
        if self.keeps_place and not self._batches.any():
            self._compare_first(used[0] if used else None)
        self._batches += (samples >= 0) * steps
        self._samples += int(samples[samples > 0].sum()) * steps - self._repeated
        self._repeated = self._rows_done = 0

    def end_pass(self) -> None:
        self._begin(Place(self._start.number + 1))
        self._seeds = self.source.save_seeds()

    def state(self) -> Nest:
        """Returns the state of this rank's iterator, or None if its place must be found another
        way."""
        if not self._batches.any():
            return self._seeds and {"seeds": self._seeds}
        reader = self.reader()
        if not (reader and reader.batches is not None and self._tries_to_save):
            return None
        state = self.source.save(reader.batches)
        size = sum(getattr(part, "nbytes", 0) for part in tf.nest.flatten(state))
        if state is None or size * self._ranks.size > _MOST_STATE:
            self._tries_to_save = False  # Do not try again, since a failed attempt can be slow.
            return None
        unused = [*reader.given, *reader.waiting]
        if self.element_spec is None:
            try:
                return {"iterator": state, "unused": copy_of(unused)}
            except TypeError:
                return None
        tensors = tf.nest.flatten(unused, expand_composites=True)
        parts = [(part.dtype.name, to_bytes(part)) for part in tensors if part is not None]
        return {"iterator": state, "unused": parts}

    def resume(
        self, place: Place, state: Nest, multiple: int, repeat_samples: Callable[[str], None]
    ) -> tuple[Reader, int | None] | None:
        """Goes to a stored place, on all ranks together. Returns None if that is the start of a
        pass.

        Otherwise it returns a reader, and, if the ranks or the batch size have changed, the number
        of batches that now count as done, which is a `multiple`. If some samples would be repeated,
        it first calls `repeat_samples` with the reason.
        """
        source = self.source
        rank, size, exchange = self._ranks.rank, self._ranks.size, self._ranks.exchange_json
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
            # Load only if all ranks can. Loading advances the seeds, which would spoil reading up
            # to the place.
            have_all = all(exchange("the iterators that were kept", bool(state)))
            batches = source.load(place, state["iterator"]) if have_all else None
            if all(exchange("the iterators' states", batches is not None)) and batches:
                return self._reader(batches, self._unpack(state["unused"])), None
            if self._seeks:
                return self._reader(source.seek(place, place.batches[rank])), None
        if self._has_rest and place.layouts and (rest := source.rest(place)):
            self._begin(Place(rest.number, rest.rest))
            return self._reader(source.open(self._start)), None
        return self._read_up_to(place, is_same, multiple, repeat_samples)

    def _read_up_to(
        self, place: Place, is_same: bool, multiple: int, repeat_samples: Callable[[str], None]
    ) -> tuple[Reader, int | None]:
        self._begin(Place(place.number, place.rest if is_same else None))
        batches = self.source.open(self._start)
        first = next(batches, None)
        self._compare_first(first)
        sizes, digests = zip(*self._start.first_batches, strict=True)
        old_sizes, old_digests = zip(*place.first_batches or self._start.first_batches, strict=True)
        reader, passed_over = self._reader(batches, [] if first is None else [first]), None
        if is_same and sizes == old_sizes:
            self._begin(dataclasses.replace(place, first_batches=self._start.first_batches))
            if not all(map(_may_be_same, digests, old_digests)):
                repeat_samples(
                    f"The data's order is not what it was, so up to {place.samples} samples that "
                    "were trained on come again, and as many are missed. Give each shuffle a seed."
                )
            skip(reader.unrecorded(), int(self._batches[self._ranks.rank]))
        else:
            change = self.source.misfit(place) or (
                f"The data was read by {len(place.batches)} ranks in combined batches of "
                f"{sum(old_sizes)}, and now by {self._ranks.size} in batches of {sum(sizes)}."
            )
            if self._keeps_order and place.keeps_order_of_whole:
                fault = self._pass_over(reader.unrecorded(), place.samples, sizes, multiple)
            else:
                fault = (
                    f"So its pass starts again, and repeats {place.samples} samples. Arrays, "
                    "Grain and hvd.shard_files can go on with other ranks and batch sizes."
                )
            if fault:
                repeat_samples(f"{change} {fault}")
            passed_over = int(self._batches[0])
        if self._rows_done and (batch := next(reader.unrecorded(), None)) is not None:
            reader.waiting.append(without_rows(batch, self._own_rows_done(sizes)))
        return reader, passed_over

    def _pass_over(
        self, batches: Batches, samples: int, sizes: Sequence[int], multiple: int
    ) -> str | None:
        """Skips the first `samples` of the whole data. Returns a message if it cannot stop exactly
        there."""
        count = samples // max(sum(sizes), 1)
        count -= count % multiple
        left, own = samples - count * sum(sizes), sizes[self._ranks.rank]
        is_even = set(map(self._count_samples, itertools.islice(batches, count))) <= {own}
        can_cut = left < sum(sizes) and not has_fixed_rows(self.element_spec)
        can_cut &= not any(map(_is_distributed, tf.nest.flatten(self.element_spec)))
        is_even, can_cut = map(
            all, zip(*self._ranks.exchange_json("the place", [is_even, can_cut]), strict=True)
        )
        # Keep the exact count of samples, in case the ranks change again before they make a step.
        counts, rows_done = [count] * len(sizes), left * can_cut
        self._begin(
            dataclasses.replace(self._start, batches=counts, samples=samples, rows_done=rows_done)
        )
        self._repeated = left - rows_done
        if not is_even:
            return "Its batches differ in size, so some samples come again or are missed."
        return f"It goes on, and repeats {left} samples." if self._repeated else None

    def _own_rows_done(self, sizes: Sequence[int]) -> int:
        rank, size = self._ranks.rank, self._ranks.size
        if self.source.is_sharded_by_batch:
            return max(self._rows_done - sum(sizes[:rank]), 0)
        return len(range(rank, self._rows_done, size))

    def _begin(self, place: Place) -> None:
        self._start = dataclasses.replace(
            place,
            layouts=self._layouts,
            common=self.source.common,
            keeps_order_of_whole=self._keeps_order,
        )
        self._batches = np.array(place.batches or [0] * self._ranks.size, np.int64)
        self._samples, self._rows_done, self._repeated = place.samples, place.rows_done, 0

    def _reader(self, batches: Batches, waiting: Sequence[Nest] = ()) -> Reader:
        reader = Reader(lambda: batches, self)
        reader.waiting.extend(waiting)
        reader.opened()
        self.reader = weakref.ref(reader)
        return reader

    def _unpack(self, parts: Sequence[tuple[str, np.ndarray]]) -> list[Nest]:
        if self.element_spec is None:
            return list(parts)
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
        firsts = self._ranks.exchange_json("the first batch", [size, digests_of(batch)])
        self._start = dataclasses.replace(self._start, first_batches=tuple(firsts))


def _is_distributed(spec: object) -> bool:
    return tf_compat.spec_of_one_replica(spec) is not spec


def _may_be_same(digests: Sequence[int | None], others: Sequence[int | None]) -> bool:
    """Whether two batches may hold the same rows. Augmentation changes some tensors, but seldom
    all."""
    pairs = [pair for pair in zip(digests, others, strict=False) if pair != (None, None)]
    return not pairs or any(first == second for first, second in pairs)
