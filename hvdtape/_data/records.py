"""The dataset that `shard_files` returns. It remembers what is done to it."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Keyword, Nest
from hvdtape._data.deal import Run
from hvdtape._data.files import Files, as_function
from hvdtape._data.stages import Dataset, Stage, compose

_MAPS = ("map", "prefetch")
_BATCHES = ("batch", "padded_batch", "ragged_batch")
_BY_POSITION = ("skip", "take", "take_while")
_OTHERS = (
    *("bucket_by_sequence_length", "enumerate", "filter", "flat_map", "group_by_window"),
    *("ignore_errors", "interleave", "rebatch", "scan", "unbatch", *_BY_POSITION),
)


class _Counter:
    def __init__(self) -> None:
        self.number = 0

    def take(self) -> int:
        self.number += 1
        return self.number - 1


class Records(Dataset):
    def __init__(
        self, files: Files, stages: Sequence[Stage] = (), options: Sequence[tf.data.Options] = ()
    ) -> None:
        self.files, self.stages, self._given_options = files, stages, options
        self.passes = _Counter()
        """Numbers the passes. A pass takes its number when it is first read."""
        take = self.passes.take

        @tf.autograph.experimental.do_not_convert
        def take_number(_: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.numpy_function(take, [], tf.int64), [])

        @tf.autograph.experimental.do_not_convert
        def one_pass(number: tf.Tensor) -> Dataset:
            return _compose(files, stages, number, None)

        with tf.device(HOST):
            self._whole = self._with_options(Dataset.range(1).map(take_number).flat_map(one_pass))
        super().__init__(tf.data.experimental.to_variant(self._whole))

    def _inputs(self) -> list[Dataset]:
        return [self._whole]

    @property
    def element_spec(self) -> Nest:
        return self._whole.element_spec

    def __iter__(self) -> tf.data.Iterator:
        return _Iterator(self) if tf.executing_eagerly() else super().__iter__()

    def one_pass(self, number: int, rest: Sequence[Run] | None = None) -> Dataset:
        """Returns the pass with this number. With `rest`, it reads only those runs."""
        with tf.device(HOST):
            return self._with_options(_compose(self.files, self.stages, number, rest))

    def agree_on_next_pass(self) -> None:
        """Gives all ranks one pass number, in case one has read from the dataset alone."""
        self.passes.number = max(self.files.exchange(self.passes.number))

    def shuffle(
        self,
        buffer_size: int,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> "Records":
        seed = self.files.seed if seed is None else int(seed)
        values = [int(buffer_size), seed, reshuffle_each_iteration is not False]
        return self._then(Stage("shuffle", values))

    def repeat(self, count: int | None = None, name: str | None = None) -> "Records":
        count = None if count is None or count < 0 else int(count)
        # A rank that has no record would search for one forever.
        return self._then(Stage("repeat", [count if self.files.hand(0) else 1]))

    def cache(self, filename: str = "", name: str | None = None) -> "Records":
        path, files = os.fsdecode(filename), self.files
        if path and files.size > 1:
            path = f"{path}.rank{files.rank}of{files.size}"
        cached = self.one_pass(0).cache(path, name)
        return self._then(Stage("cache", apply=lambda _: cached))

    def with_options(self, options: tf.data.Options, name: str | None = None) -> "Records":
        unordered = [Stage("other", apply=lambda same: same)] * (options.deterministic is False)
        return Records(self.files, [*self.stages, *unordered], [*self._given_options, options])

    def _then(self, stage: Stage) -> "Records":
        return Records(self.files, [*self.stages, stage], self._given_options)

    def _with_options(self, dataset: Dataset) -> Dataset:
        return functools.reduce(Dataset.with_options, self._given_options, dataset)

    def _remember(self, name: str, *args: Keyword, **kwargs: Keyword) -> "Records":
        method = getattr(Dataset, name)
        given = inspect.signature(method).bind(self, *args, **kwargs).arguments
        if name in _BY_POSITION and self.files.size > 1:
            self._require_no_position(name, given.get("count"))
        spec = tf.data.DatasetSpec(self.element_spec)
        apply = as_function(lambda dataset: method(dataset, *args, **kwargs), spec)
        if name in _OTHERS or given.get("deterministic") is False:
            return self._then(Stage("other", apply=apply))
        if name in _MAPS:
            return self._then(Stage("map", apply=apply))
        values = [int(given["batch_size"]), bool(given.get("drop_remainder"))]
        return self._then(Stage("batch", values, apply))

    def _require_no_position(self, name: str, count: int | None) -> None:
        is_look = name == "take" and count == 1 and any(s.kind == "batch" for s in self.stages)
        if not (is_look or self._is_endless or count == (-1 if name == "take" else 0)):
            raise ValueError(
                f"`{name}` after hvd.shard_files would count each rank's own records, and not "
                "those of all. Call it inside `read` for each file, as for a header, or pass fewer "
                "files. To look at a record, use next(iter(records))."
            )

    @property
    def _is_endless(self) -> bool:
        """Whether it repeats forever. A rank with no record does not, but must answer as the others
        do."""
        repeats = [stage.values for stage in self.stages if stage.kind == "repeat"]
        return [None] in repeats or bool(repeats and not self.files.hand(0))


def _remembering(name: str) -> Callable[..., Dataset]:
    stock = getattr(Dataset, name)

    @functools.wraps(stock)
    def method(self: Records, *args: Keyword, **kwargs: Keyword) -> Dataset:
        if tf.executing_eagerly():
            return self._remember(name, *args, **kwargs)
        return stock(self, *args, **kwargs)

    return method


for _name in (*_MAPS, *_BATCHES, *_OTHERS):
    setattr(Records, _name, _remembering(_name))


class _Iterator(tf_compat.owned_iterator_class()):  # type: ignore[misc]
    def __init__(self, records: Records) -> None:
        super().__init__(records)
        self._files = records.files

    def __next__(self) -> Nest:
        with self._files.naming_damage():
            return super().__next__()


@contextlib.contextmanager
def reading_together(*datasets: object) -> Iterator[None]:
    """Starts a pass of each dataset from `shard_files`, on all ranks together."""
    with contextlib.ExitStack() as stack:
        for records in (found for found in datasets if isinstance(found, Records)):
            records.agree_on_next_pass()
            stack.enter_context(records.files.naming_damage())
        yield


def _compose(
    files: Files, stages: Sequence[Stage], number: int | tf.Tensor, rest: Sequence[Run] | None
) -> Dataset:
    def read(number: tf.Tensor, is_rest: bool) -> Dataset:
        return files.read((lambda _: rest or ()) if is_rest else files.hand, number)

    return compose(read, stages, files.rank, number, rest is not None)
