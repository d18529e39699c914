"""Takes every n-th item of whatever `fit` takes."""

import functools
import itertools
import os
import types
from collections.abc import Iterator

import keras
import tensorflow as tf

from hvdtape._comm.monitors.shard_log import ShardLog
from hvdtape._compat.types import Nest
from hvdtape._data import lineage
from hvdtape._data.checked_shard import CheckedShard
from hvdtape._data.records import Records
from hvdtape._data.sightings import digest_of_items, first_rows, note_rows, noted


def part_of(whole: Nest, rank: int, size: int, log: ShardLog | None) -> Nest:
    """Returns one rank's part. `log` gets digests of the whole, for the ranks to compare."""
    rows = {row_count(part) for part in _leaves(whole) if part is not None}
    opens_lists = not isinstance(whole, list) and len(rows) == 1 and None not in rows

    def divide(data: Nest) -> Nest:
        if isinstance(data, dict):
            return {name: divide(part) for name, part in data.items()}
        if isinstance(data, tuple) or (opens_lists and isinstance(data, list)):
            _require_one_label_each(data)
            parts = list(map(divide, data))
            return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
        return _items(data, rank, size, log)

    return divide(whole)


def row_count(data: Nest) -> int | None:
    return next(iter(getattr(data, "shape", ())), None)


def rows_of(array: Nest, rows: slice) -> Nest:
    if not isinstance(array, tf.SparseTensor):
        return (array.iloc if hasattr(array, "iloc") else array)[rows]
    chosen, row = range(array.shape[0])[rows], array.indices[:, 0]
    within = (row >= chosen.start) & (row < chosen.stop)
    own = tf.sparse.retain(array, within & ((row - chosen.start) % chosen.step == 0))
    places = tf.concat([(own.indices[:, :1] - chosen.start) // chosen.step, own.indices[:, 1:]], 1)
    return tf.SparseTensor(places, own.values, [len(chosen), *array.shape[1:]])


def is_grain(data: object, *kinds: str) -> bool:
    """Whether it is a Grain dataset. This does not import Grain."""
    classes = (found for found in type(data).__mro__ if found.__module__.startswith("grain."))
    return any(found.__name__ in (kinds or ("MapDataset", "IterDataset")) for found in classes)


def is_sharded_by_batch(data: Nest) -> bool:
    """Whether `shard` dealt out whole batches of it, and not rows."""
    if isinstance(data, tf.data.Dataset):
        return lineage.is_sharded_by_batch(data)
    if is_grain(data):
        from hvdtape._data import grain_source

        return grain_source.is_sharded_by_batch(data)
    return isinstance(data, keras.utils.PyDataset | types.GeneratorType)


def is_part_of_batches(data: object) -> bool:
    """Whether it is what `part_of` has made of a generator or a `PyDataset`."""
    return isinstance(data, _PyDatasetPart) or getattr(data, "gi_code", None) is _every_nth.__code__


class _PyDatasetPart(keras.utils.PyDataset):
    def __init__(
        self, whole: keras.utils.PyDataset, rank: int, size: int, log: ShardLog | None
    ) -> None:
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self._whole, self._rank, self._size = whole, rank, size
        self._may_have_changed = True
        if log and whole.num_batches is not None:
            stream = log.name_stream(f"a {type(whole).__name__}")
            self._reader = log.readers[stream] = functools.partial(self._note, log, stream)

    def __getstate__(self) -> dict[str, object]:
        """Leaves the log's reader out of the copy that goes to a loader's worker processes."""
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @property
    def num_batches(self) -> int | None:
        count = self._whole.num_batches
        return None if count is None else len(range(self._rank, count, self._size))

    def __len__(self) -> int:
        return len(range(self._rank, len(self._whole), self._size))

    def __getitem__(self, index: int) -> Nest:
        if index >= (count if (count := self.num_batches) is not None else index + 1):
            raise IndexError(index)
        return self._whole[self._rank + index * self._size]

    def on_epoch_begin(self) -> None:
        self._whole.on_epoch_begin()
        self._may_have_changed = True

    def on_epoch_end(self) -> None:
        self._whole.on_epoch_end()
        self._may_have_changed = True

    def _note(self, log: ShardLog, stream: str) -> None:
        """Records a digest of the whole's first batches, which every rank reads for this
        purpose."""
        count = self._whole.num_batches
        if self._may_have_changed and count:
            self._may_have_changed = False
            first = first_rows(map(self._whole.__getitem__, range(count)))
            log.add(stream, log.moment, digest_of_items(first, again=[self._whole[0]]))


def _items(data: Nest, rank: int, size: int, log: ShardLog | None) -> Nest:
    if data is None:
        return None
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(
            f"hvd.shard got the text {data!r}. For the records of files, use hvd.shard_files."
        )
    if isinstance(data, tf.data.Dataset):
        return _elements(data, rank, size, log)
    if isinstance(data, keras.utils.PyDataset):
        return _PyDatasetPart(data, rank, size, log) if size > 1 else data
    if isinstance(data, types.GeneratorType):
        return _every_nth(noted(log, data) if log else data, rank, size)
    if log and is_grain(data):
        from hvdtape._data import grain_source

        grain_source.note_whole(log, data)
    if is_grain(data, "IterDataset"):
        from hvdtape._data import grain_source

        return grain_source.part_of_stream(data, rank, size)
    if is_grain(data, "DataLoader"):
        raise TypeError("A DataLoader shards by itself. Give its sampler ShardOptions.")
    try:
        part = rows_of(data, slice(rank, None, size))
    except TypeError:
        raise TypeError(
            f"A {type(data).__name__} cannot be sharded. Pass a tf.data.Dataset, a PyDataset, an "
            "array or a list, or pick this rank's part with hvd.rank() and hvd.size()."
        ) from None
    if log and not is_grain(data):
        note_rows(log, data, rows_of)
    return part


def _every_nth(batches: Iterator[Nest], rank: int, size: int) -> Iterator[Nest]:
    yield from itertools.islice(batches, rank, None, size)


def _elements(
    dataset: tf.data.Dataset, rank: int, size: int, log: ShardLog | None
) -> tf.data.Dataset:
    if isinstance(dataset, Records):
        raise ValueError(
            "This dataset is from hvd.shard_files, and so is already this rank's part."
        )
    if size == 1:
        return dataset
    if log and log.verify is not False and not lineage.is_endless(dataset):
        # Hashing elements as they pass takes time, so rows in a fixed order are hashed up front.
        if not (tensors := lineage.tensors_in_order(dataset)):
            return CheckedShard(dataset, rank, size, log)
        for tensor in tensors:
            note_rows(log, tensor, rows_of)
    return dataset.shard(size, rank)


def _leaves(data: Nest) -> Iterator[Nest]:
    if isinstance(data, dict | tuple | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _leaves(part)
    else:
        yield data


def _require_one_label_each(data: Nest) -> None:
    """Refuses inputs and labels of unequal length. Other tuples may hold several splits."""
    if len(data) not in (2, 3) or all(isinstance(part, tuple) for part in data):
        return
    lengths = list(filter(None, map(_possible_lengths, data)))
    if lengths and not set.intersection(*lengths):
        raise ValueError(
            f"hvd.shard got inputs and labels of unequal length: {[max(n) for n in lengths]}. Give "
            "each as many rows, or call hvd.shard once for each if they do not belong together."
        )


def _possible_lengths(data: Nest) -> set[int]:
    """Returns the lengths that the data could have, since a list holds either samples or inputs."""
    rows = {count for count in map(row_count, _leaves(data)) if count is not None}
    lists = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
    return rows | {len(found) for found in lists if isinstance(found, list)}
