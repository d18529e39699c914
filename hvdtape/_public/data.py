"""Divides data between the ranks, and keeps their loops in step."""

import itertools
import types
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

import keras
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Nest
from hvdtape._communicator.communicator import Communicator
from hvdtape._job import current
from hvdtape._public.arguments import Among
from hvdtape._public.tensors import allgather_over

Element = TypeVar("Element")
_END = object()


@tf.autograph.experimental.do_not_convert
def shard(dataset: Nest, *, process_set: Among = None) -> Nest:
    """This rank's part: every `size()`-th row or element, starting at `rank()`.

    Shard before you shuffle. A `tf.distribute` strategy divides each batch by itself, so its
    replicas and workers do not count here.

    Args:
        dataset: What `fit` takes: an array, a pandas object, a `tf.data.Dataset`, a `PyDataset` or
            a generator, or a tuple or dict of those. A list is divided like an array, unless it
            stands in a tuple or dict whose arrays all have the same number of rows. It is then a
            model's inputs or outputs, and each of its arrays is divided.
        process_set: The ranks among which it is divided, if not all.

    Returns:
        This rank's part, as the same kind of object.

    Examples:
        >>> hvd.allgather_object(hvd.shard([0, 1, 2, 3, 4]))
        [[0, 2, 4], [1, 3]]
    """
    processes = current.processes(process_set=process_set)
    rank, size = (processes.rank, processes.size) if processes else (0, 1)
    rows = {_row_count(part) for part in _parts(dataset) if part is not None}
    opens_lists = not isinstance(dataset, list) and len(rows) == 1 and None not in rows

    def divide(data: Nest) -> Nest:
        if isinstance(data, dict):
            return {name: divide(part) for name, part in data.items()}
        if isinstance(data, tuple) or (opens_lists and isinstance(data, list)):
            parts = list(map(divide, data))
            return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
        return _part_of(data, rank, size)

    return divide(dataset)


def _parts(data: Nest) -> Iterator[Nest]:
    if isinstance(data, dict | tuple | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _parts(part)
    else:
        yield data


def _row_count(data: Nest) -> int | None:
    shape = getattr(data, "shape", ())
    return next(iter(shape), None)


def _part_of(data: Nest, rank: int, size: int) -> Nest:
    if data is None:
        return None
    if isinstance(data, tf.data.Dataset):
        return data.shard(size, rank) if size > 1 else data
    if isinstance(data, keras.utils.PyDataset):
        return _PyDatasetPart(data, rank, size) if size > 1 else data
    if isinstance(data, types.GeneratorType):
        return (batch for batch in itertools.islice(data, rank, None, size))
    if isinstance(data, tf.SparseTensor):
        own = tf.sparse.retain(data, data.indices[:, 0] % size == rank)
        step = tf.one_hot(0, data.shape.rank, size, 1, dtype=tf.int64)
        rows = len(range(rank, data.shape[0], size))
        return tf.SparseTensor(own.indices // step, own.values, [rows, *data.shape[1:]])
    try:
        return (data.iloc if hasattr(data, "iloc") else data)[rank::size]
    except TypeError:
        raise TypeError(
            f"A {type(data).__name__} cannot be sharded. Pass a tf.data.Dataset, a PyDataset, an "
            "array or a list, or pick this rank's part with hvd.rank() and hvd.size()."
        ) from None


class _PyDatasetPart(keras.utils.PyDataset):
    def __init__(self, whole: keras.utils.PyDataset, rank: int, size: int) -> None:
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self._whole, self._rank, self._size = whole, rank, size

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

    def on_epoch_end(self) -> None:
        self._whole.on_epoch_end()


def is_sharded_by_batch(data: Nest) -> bool:
    """Whether `shard` dealt out whole batches of it, and not rows."""
    while isinstance(data, tf.data.Dataset):
        kind = type(data).__name__
        if "Shard" in kind or "Batch" in kind:
            return "Shard" in kind
        data = next(iter(compat.get(data, "Dataset._inputs")()), None)
    return isinstance(data, keras.utils.PyDataset | types.GeneratorType)


@tf.autograph.experimental.do_not_convert
def unshard(tensor: Nest, *, process_set: Among = None) -> Nest:
    """Undoes `shard`: returns all ranks' rows on every rank, in their first order.

    Args:
        tensor: This rank's rows, or a tuple or dict of such tensors. There may be none.
        process_set: As for `shard`.

    Returns:
        A tensor, or a tuple or dict of tensors like the one given.

    Examples:
        >>> print(hvd.unshard(hvd.shard(np.arange(5))).numpy())
        [0 1 2 3 4]
    """
    processes = current.processes(process_set=process_set)

    def join(own: tf.Tensor) -> tf.Tensor:
        own = tf.convert_to_tensor(own)
        if own.shape.rank == 0:
            raise ValueError("hvd.unshard needs rows, but got a scalar. Use hvd.allgather.")
        if processes is None:
            return own
        (rows,), counts = allgather_over(current.route_over(processes), processes, [own])
        # Rank r's k-th row was number k * size + r.
        turns = tf.ragged.range(counts[:, 0])
        places = turns.values * processes.size + turns.value_rowids()
        return tf.gather(rows, tf.argsort(places))

    return join(tensor) if isinstance(tensor, list) else tf.nest.map_structure(join, tensor)


def lockstep(iterable: Iterable[Element], *, process_set: Among = None) -> Iterator[Element]:
    """Ends a loop on every rank as soon as it ends on one, for a small message in each turn.

    Args:
        iterable: This rank's batches.
        process_set: The ranks that take part, if not all do.

    Returns:
        An iterator over them.

    Examples:
        >>> list(hvd.lockstep(range(2 + hvd.rank())))
        [0, 1]
    """
    if tf.inside_function():
        raise RuntimeError("hvd.lockstep is a Python loop. Use it outside the tf.function.")
    workers = current.workers(process_set=process_set)
    return _in_step(iter(iterable), workers) if workers else iter(iterable)


def _in_step(iterator: Iterator[Element], workers: Communicator) -> Iterator[Element]:
    while True:
        element = next(iterator, _END)
        if any(workers.exchange_json("lockstep", element is _END)):
            return
        yield cast(Element, element)
