"""The files that all ranks agree on, and how many records each is taken to hold."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import digest_of
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import run_on_all
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Json
from hvdtape._data.deal import END, Run, hand
from hvdtape._data.digests import digest_of_value
from hvdtape._data.lineage import has_op
from hvdtape._data.patterns import AT_A_TIME, Paths, find_files

_QUICK_TO_COUNT = 256 << 20
"""Up to this many bytes for each rank, counting every record is quick enough."""
_FIRST_RECORDS = 8


class Files:
    def __init__(
        self,
        files: Paths,
        read: Callable[[tf.Tensor], tf.data.Dataset],
        shuffle: bool,
        seed: int,
        ranks: Communicator,
    ) -> None:
        """All ranks make it together, and an error on one is raised on all."""
        self.seed, self._shuffle = seed, shuffle
        self.rank, self.size = ranks.rank, ranks.size
        self._ranks = ranks
        self._opened: collections.deque[int] = collections.deque(maxlen=64)
        self._read = as_function(read, tf.TensorSpec([], tf.string))
        if not isinstance(self._read.structured_outputs, tf.data.Dataset):
            raise TypeError("`read` must return a tf.data.Dataset of one file's records.")
        self.paths, self._bytes = self._agree(files)
        self.digest = digest_of([self.paths, self._bytes, shuffle, seed])
        self.counts: dict[int, int] = {}
        """The exact numbers of records, as far as they are known."""
        self._count_empty_files()
        self.is_ordered = self._reads_in_order()
        """Whether `read` is deterministic. If not, records have no fixed numbers, and no file is
        split."""
        self.lengths, self.head_start = self._estimate()
        """Each file's guessed number of records, and how many rank 0 has read to guess them."""

    def deal(self, number: int, lengths: Sequence[int]) -> list[Run]:
        """Returns the runs of one pass, for all ranks, in that pass's order of files."""
        order = np.arange(len(self.paths))
        if self._shuffle:
            # RandomState gives the same order in every NumPy release.
            np.random.RandomState([self.seed, number]).shuffle(order)
        return [Run(file, 0, END) for file in order.tolist() if lengths[file]]

    def hand(self, number: int) -> list[Run]:
        runs = self.deal(number, self.lengths)
        own = hand(runs, self.lengths, self.rank, self.size, self.head_start)
        return own if self.is_ordered else [Run(r.file, 0, END) for r in own if r.start == 0]

    def count(self, file: int) -> int:
        self.count_all([file])
        return self.counts[file]

    def count_all(self, files: Iterable[int]) -> None:
        """Counts the files' records, many files at a time, since a bucket is slow to answer a
        request."""
        if not (unknown := [file for file in dict.fromkeys(files) if file not in self.counts]):
            return
        try:
            with tf.device(HOST):
                counts = self._count([self.paths[file] for file in unknown])
            self.counts.update(zip(unknown, counts.tolist(), strict=True))
        except tf.errors.OpError as error:
            if half := len(unknown) // 2:  # TensorFlow's error names no file, so bisect to find it.
                self.count_all(unknown[:half])
                self.count_all(unknown[half:])
            elif isinstance(error, tf.errors.NotFoundError):
                raise FileNotFoundError(
                    f"{self.paths[unknown[0]]} was moved or deleted while the job ran. Put it back."
                ) from None
            else:
                raise tf.errors.DataLossError(
                    None,
                    None,
                    f"{self.paths[unknown[0]]} cannot be read. Replace it or leave it out. If it "
                    "is compressed or no TFRecord file, pass a `read` that fits. TensorFlow says: "
                    f"{error.message}",
                ) from None

    def _count(self, paths: Sequence[str]) -> np.ndarray:
        """Counts in one pipeline, because starting a pipeline takes longer than reading a small
        file."""

        @tf.autograph.experimental.do_not_convert
        def with_place(place: tf.Tensor, path: tf.Tensor) -> tf.data.Dataset:
            return tf.data.Dataset.zip(
                tf.data.Dataset.from_tensors(place).repeat(), self._read(path)
            )

        files = tf.data.Dataset.from_tensor_slices((np.arange(len(paths)), list(paths)))
        records = files.interleave(with_place, AT_A_TIME, 64, AT_A_TIME, deterministic=False)
        options, counts = tf.data.Options(), np.zeros(len(paths), np.int64)
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = (
            False
        )
        for places in records.map(_first).batch(1 << 16).with_options(options):
            counts += np.bincount(places, minlength=len(paths))
        return counts

    def read(self, runs_of: Callable[[int], Sequence[Run]], number: tf.Tensor) -> tf.data.Dataset:
        """The records of `runs_of(number)`. A file is opened once for its adjacent runs."""

        def plan(number: np.int64) -> list[np.ndarray]:
            parts: list[list[int]] = []
            for file, start, stop in runs_of(int(number)):
                if parts and parts[-1][0] == file and parts[-1][-1] <= start:
                    parts[-1] += [start, stop]
                else:
                    parts.append([file, start, stop])
            columns = (list(itertools.chain(*parts)), list(map(len, parts)))
            return [np.array(column, np.int64) for column in columns]

        found = tf.numpy_function(plan, [number], [tf.int64] * 2)
        parts = tf.RaggedTensor.from_row_lengths(*(tf.reshape(column, [-1]) for column in found))
        read_part = tf.autograph.experimental.do_not_convert(self._read_part)
        return tf.data.Dataset.from_tensor_slices(parts).flat_map(read_part)

    @contextlib.contextmanager
    def naming_damage(self) -> Iterator[None]:
        """Adds the damaged file's name to a `DataLossError`, by reading the latest files again."""
        try:
            yield
        except tf.errors.DataLossError:
            for file in dict.fromkeys(reversed(list(self._opened))):
                self.counts.pop(file, None)
                self.count(file)
            raise

    def exchange(self, note: Json) -> list[Json]:
        return self._ranks.exchange_json("shard_files", note)

    def together(self, work: Callable[[], Json]) -> list[Json]:
        """Runs `work` on each rank. Returns all ranks' results, or raises a file's error on all."""
        errors = FileNotFoundError, tf.errors.DataLossError
        exchange = self._ranks.exchange_json
        return run_on_all(exchange, "shard_files", work, *errors, prefix="On rank {}, ")

    def _read_part(self, part: tf.Tensor) -> tf.data.Dataset:
        """`part` holds a file's number, and then the start and stop of each run."""

        def open_file(file: np.int64) -> bytes:
            self._opened.append(int(file))
            return os.fsencode(self.paths[file])

        path = tf.reshape(tf.numpy_function(open_file, [part[0]], tf.string), [])
        records, bounds = self._read(path).take(part[-1]).skip(part[1]), part[1:]

        @tf.autograph.experimental.do_not_convert
        def is_in_a_run(index: tf.Tensor, _: object) -> tf.Tensor:
            return tf.searchsorted(bounds, [index], "right")[0] % 2 == 1

        def without_gaps() -> tf.data.Dataset:
            return records.enumerate(part[1]).filter(is_in_a_run).map(_second)

        return tf.cond(tf.size(bounds) > 2, without_gaps, lambda: records)

    def _agree(self, files: Paths) -> tuple[list[str], list[int]]:
        own: list[tuple[str, int]] = []

        def look() -> int:
            own.extend(find_files(files))
            return digest_of([own, self._shuffle, self.seed])

        if len(set(self.together(look))) > 1:
            own = _same_on_all(self.exchange([own, self._shuffle, self.seed]))
        return [path for path, _ in own], [size for _, size in own]

    def _count_empty_files(self) -> None:
        """Counts empty files as having no records, unless `read` yields some for the first of
        them."""
        empty = [file for file, size in enumerate(self._bytes) if not size]
        # A reader may raise for the missing header.
        with contextlib.suppress(tf.errors.DataLossError):
            if empty and self.count(empty[0]):
                return
        self.counts.update(dict.fromkeys(empty, 0))

    def _reads_in_order(self) -> bool:
        if has_op(self._read, "Shuffle|RandomDataset|DirectedInterleave"):
            return False
        if self.size == 1 or not has_op(self._read, "PyFunc|Random"):
            return True
        largest = self.paths[int(np.argmax(self._bytes))]

        def look() -> int:
            with tf.device(HOST):
                return digest_of_value(list(self._read(tf.constant(largest)).take(_FIRST_RECORDS)))

        looks = self.together(lambda: [look(), look()])
        return len({digest for own in looks for digest in own}) == 1

    def _estimate(self) -> tuple[list[int], int]:
        """Guesses each file's length from its bytes and one typical file, to avoid reading all
        twice.

        If a rank's share is only a few small files, a guess would be too rough, and all are
        counted.
        """
        sizes, share = self._bytes, sum(self._bytes) / self.size
        if self.size == 1 or not share:
            return [size or self.counts.get(file, 1) for file, size in enumerate(sizes)], 0
        by_size = sorted(np.flatnonzero(sizes).tolist(), key=lambda f: (sizes[f], f))
        halfway = np.searchsorted(np.cumsum([sizes[file] for file in by_size]), sum(sizes) / 2)
        counts_all = 3 * max(sizes) > share and share <= _QUICK_TO_COUNT
        chosen = by_size if counts_all else [by_size[halfway]]
        own = chosen[self.rank :: self.size]

        def count_own() -> Json:
            self.count_all(own)
            return [(file, self.counts[file]) for file in own]

        for counted in self.together(count_own):
            self.counts.update(counted)
        typical = self.counts[by_size[halfway]]
        density = typical / sizes[by_size[halfway]]
        guesses = (max(round(size * density), 1) for size in sizes)
        lengths = [self.counts.get(file, guess) for file, guess in enumerate(guesses)]
        return lengths, 0 if counts_all else typical


def as_function(
    make: Callable[..., tf.data.Dataset], spec: tf.TypeSpec
) -> tf.types.experimental.ConcreteFunction:
    """Traces `make` once, now, because the variables that a user's lambda refers to may change
    later."""

    @tf_compat.leave_unconverted
    def call(argument: object) -> tf.data.Dataset:
        return make(argument)

    with tf.device(HOST):
        return tf.function(call).get_concrete_function(spec)


def _same_on_all(notes: list[Json]) -> list[tuple[str, int]]:
    """Returns rank 0's list of files, after checking that all ranks have the same, in any order."""
    listed, *options = notes[0]
    first = dict(listed)
    for rank, (own_listed, *own_options) in enumerate(notes):
        if own_options != options:
            raise ValueError("The ranks give hvd.shard_files different `shuffle` or `seed`.")
        if odd := sorted(first.items() ^ (own := dict(own_listed)).items()):
            path = odd[0][0]
            views = [f"{f[path]} bytes" if path in f else "no such file" for f in (first, own)]
            raise ValueError(
                f"The ranks see different files: of {path}, rank 0 has {views[0]}, and rank {rank} "
                f"has {views[1]}. Give every rank all the files, under the same paths."
            )
    return list(listed)


@tf.autograph.experimental.do_not_convert
def _first(place: tf.Tensor, _: object) -> tf.Tensor:
    return place


@tf.autograph.experimental.do_not_convert
def _second(_: tf.Tensor, record: object) -> object:
    return record
