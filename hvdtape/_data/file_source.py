"""Batches from `shard_files`, and what is left of them when the ranks change."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json, Nest
from hvdtape._data import lineage
from hvdtape._data.deal import END, Run, hand
from hvdtape._data.files import Files
from hvdtape._data.iterator_state import load_iterator, save_iterator
from hvdtape._data.records import Records
from hvdtape._data.source import Batches, Distribute, Place, Source
from hvdtape._data.stages import Stage, compose, outline


class FileSource(Source):
    is_numbered = True

    def __init__(self, records: Records, distribute: Distribute) -> None:
        self._records, self._files, self._distribute = records, records.files, distribute
        self._kinds = [stage.kind for stage in records.stages]
        self._outline = outline(records.stages) if records.files.is_ordered else None
        files = records.files
        self.layout = {"kind": "files", "files": files.digest, "stages": self._outline}
        self.common = {"lengths": files.lengths, "head_start": files.head_start}
        self.seeks = self._outline is not None and "repeat" not in self._kinds
        buffered = sum(stage.values[0] for stage in records.stages if stage.kind == "shuffle")
        self._has_state = "cache" not in self._kinds and buffered <= lineage.MOST_BUFFERED

    def open(self, place: Place) -> Batches:
        files = self._files
        rest = place.rest and _hand_of_rest(place.rest, files.rank, files.size)
        return iter(self._distribute(self._records.one_pass(place.number, rest)))

    def save(self, batches: Batches) -> Nest:
        state = save_iterator(batches) if self._has_state else None
        return None if state is None else [self._form, state]

    def load(self, place: Place, state: Nest) -> Batches | None:
        return load_iterator(self.open(place), state[1]) if self.fits(state) else None

    def fits(self, state: Nest) -> bool:
        return bool(state[0] == self._form)

    def misfit(self, place: Place) -> str | None:
        if all(old and old.get("files") == self._files.digest for old in place.layouts or ()):
            return None
        return (
            "hvd.shard_files has other files than the backup had, or another seed: they were "
            "moved, renamed or changed."
        )

    def rest(self, place: Place) -> Place | None:
        """Works out which records are left. Each rank replays some of the earlier ranks'
        pipelines."""
        files, before = self._files, place.layouts or ()
        fits = all(old and old.get("files") == files.digest and old["stages"] for old in before)
        if not all(files.exchange(fits and self._outline is not None)):
            return None
        files.counts.update((place.rest or {}).get("counts", ()))
        known = set(files.counts)
        ranks = [_EarlierRank(files, place, rank) for rank in range(len(before))]

        def follow() -> Json:
            left = [(old.rank, *old.follow()) for old in ranks[files.rank :: files.size]]
            return left, [(file, files.counts[file]) for file in set(files.counts) - known]

        notes = files.together(follow)
        files.counts.update(counted for _, found in notes for counted in found)
        followed = sorted(found for left, _ in notes for found in left)
        passes = max(begun for _, begun, _ in followed)
        runs = [
            run
            for rank, begun, left in followed
            for part in (left, *map(ranks[rank].hand, range(begun, passes)))
            for run in part
        ]
        lengths = [files.counts.get(file, guess) for file, guess in enumerate(files.lengths)]
        runs = [list(run) for run in runs if run[1] < files.counts.get(run[0], END)]
        rest = {"runs": runs, "lengths": lengths, "counts": list(files.counts.items())}
        return dataclasses.replace(place, number=place.number + passes - 1, rest=rest)

    @functools.cached_property
    def _form(self) -> Json:
        values = [list(stage.values) for stage in self._records.stages]
        return [lineage.form(self._records), self._kinds, values]


class _EarlierRank:
    """Replays an earlier rank's pipeline on record numbers, to find which records it has trained
    on."""

    def __init__(self, files: Files, place: Place, rank: int) -> None:
        assert place.layouts
        self.rank, self._files, self._place = rank, files, place
        self._size = len(place.layouts)
        self._stages = [Stage(*fields) for fields in place.layouts[rank]["stages"]]
        self._hands: list[list[Run]] = []
        """For each pass that it has begun, the runs that it has not opened yet."""
        self._opened: list[Run] = []
        self._records = 0

    def hand(self, turn: int) -> list[Run]:
        """Returns the rank's runs in the pass that comes `turn` passes after that of the place."""
        place = self._place
        if place.rest and not turn:
            return _hand_of_rest(place.rest, self.rank, self._size)
        is_cached = any(stage.kind == "cache" for stage in self._stages)
        lengths, head_start = place.common["lengths"], place.common["head_start"]
        runs = self._files.deal(0 if is_cached else place.number + turn, lengths)
        return hand(runs, lengths, self.rank, self._size, head_start)

    def follow(self) -> tuple[int, list[Run]]:
        """Returns how many passes it has begun, and what it has left of them."""
        place, options = self._place, tf.data.Options()
        options.autotune.enabled = False  # Autotuning would read ahead.
        with tf.device(HOST):
            batches = compose(self._read, self._stages, self.rank, place.number, bool(place.rest))
            numbers = batches.take(place.batches[self.rank]).unbatch().batch(1 << 16)
            seen = list(numbers.with_options(options).as_numpy_iterator())
        is_left = np.ones(self._records, bool)
        for block in seen:
            is_left[block] = False
        left, first = [], 0
        for file, start, stop in self._opened:
            flags, first = is_left[first : first + stop - start], first + stop - start
            edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) + start
            left += [Run(file, *pair) for pair in edges.reshape(-1, 2).tolist()]
        hands = self._hands or [self.hand(0)]
        return len(hands), left + [run for found in hands for run in found]

    def _read(self, number: tf.Tensor, is_rest: bool) -> tf.data.Dataset:
        spans = tf.data.Dataset.from_generator(
            self._spans, output_signature=(tf.TensorSpec([], tf.int64),) * 2
        )
        return spans.flat_map(tf.autograph.experimental.do_not_convert(tf.data.Dataset.range))

    def _spans(self) -> Iterator[tuple[int, int]]:
        self._hands.append(runs := self.hand(len(self._hands)))
        done = 0
        while runs:
            # Count ahead in growing groups, which counts at most twice the files that are needed.
            if runs[0].file not in self._files.counts:
                self._files.count_all(run.file for run in runs[: done + 1])
            (file, start, stop), done = runs.pop(0), done + 1
            stop = max(start, min(stop, self._files.count(file)))
            self._opened.append(Run(file, start, stop))
            self._records += stop - start
            yield self._records - (stop - start), self._records


def _hand_of_rest(rest: Json, rank: int, size: int) -> list[Run]:
    return hand([Run(*run) for run in rest["runs"]], rest["lengths"], rank, size)
