"""Divides data between the ranks."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat.numbers import switch, whole_number
from hvdtape._compat.types import Nest
from hvdtape._data.files import Files
from hvdtape._data.parts import part_of
from hvdtape._data.patterns import Paths
from hvdtape._data.records import Records
from hvdtape._ops.arguments import Among
from hvdtape._ops.tensors import allgather_over


@tf.autograph.experimental.do_not_convert
def shard(dataset: Nest, *, process_set: Among = None) -> Nest:
    """This rank's part: every `size()`-th row or element, starting at `rank()`.

    Every rank must pass the same data in the same order, or the job stops. So shard before you
    shuffle. A `tf.distribute` strategy divides each batch by itself, so its replicas and workers
    do not count here.

    Args:
        dataset: What `fit` takes: an array, a pandas object, a dataset of `tf.data` or Grain, a
            `PyDataset` or a generator, or a tuple or dict of those. A list is divided like an
            array, unless it stands in a tuple or dict whose arrays all have the same number of
            rows. It is then a model's inputs or outputs, and each of its arrays is divided.
        process_set: The ranks among which it is divided, if not all.

    Returns:
        This rank's part, as the same kind of object.

    Examples:
        >>> hvd.allgather_object(hvd.shard([0, 1, 2, 3, 4]))
        [[0, 2, 4], [1, 3]]
    """
    processes = current.processes(process_set=process_set)
    is_seen = isinstance(processes, ProcessCommunicator) and processes.size > 1
    log = processes.shard_log if is_seen and tf.executing_eagerly() else None  # type: ignore[attr-defined]
    return part_of(dataset, processes.rank, processes.size, log)


@tf.autograph.experimental.do_not_convert
def shard_files(
    files: Paths,
    read: Callable[[tf.Tensor], tf.data.Dataset] = tf.data.TFRecordDataset,
    *,
    shuffle: bool = False,
    seed: int = 0,
    process_set: Among = None,
) -> tf.data.Dataset:
    """This rank's records. In each pass, the ranks together see every record once.

    Every rank calls it, with the same files. Each reads little more than its share of them.

    Args:
        files: A pattern or path as `tf.io.gfile` takes it, or several, also as a tensor.
        read: Makes a dataset of one file's records, always in the same order, from a tensor with
            its path.
        shuffle: Whether each pass deals the files anew. For the records, call `shuffle` after it.
        seed: For that, and for each later `shuffle` that is given none. All ranks need the same.
        process_set: The ranks among which the records are divided, if not all.

    Returns:
        A `tf.data.Dataset`, in which `fit` keeps its place even if the number of ranks changes.

    Examples:
        >>> if hvd.rank() == 0:
        ...     _ = tf.io.write_file("letters.txt", "a\\nb\\nc\\nd")
        >>> hvd.barrier()
        >>> lines = hvd.shard_files("letters.*", tf.data.TextLineDataset)
        >>> hvd.allgather_object([line.numpy().decode() for line in lines])
        [['a', 'b'], ['c', 'd']]
    """
    if not tf.executing_eagerly():
        raise RuntimeError("hvd.shard_files looks at the files. Call it outside the tf.function.")
    seed, processes = whole_number("seed", seed, 0), current.processes(process_set=process_set)
    return Records(Files(files, read, switch("shuffle", shuffle), seed % 2**32, processes))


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
        if processes.is_alone:
            return own
        (rows,), counts = allgather_over(current.route_over(processes), [own])
        # Rank r's k-th row was number k * size + r.
        turns = tf.ragged.range(counts[:, 0])
        places = turns.values * processes.size + turns.value_rowids()
        return tf.gather(rows, tf.argsort(places))

    return join(tensor) if isinstance(tensor, list) else tf.nest.map_structure(join, tensor)
