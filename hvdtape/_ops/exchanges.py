"""The collectives that give each rank rows of its own. They are differentiable."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.communicator import Tensors
from hvdtape._comm.job import current
from hvdtape._comm.wire import reducible
from hvdtape._compat import tf_compat
from hvdtape._compat.errors import bad_argument
from hvdtape._compat.ops import Average, Sum, parse_op
from hvdtape._compat.types import Gradient, Keyword
from hvdtape._ops import integers
from hvdtape._ops.arguments import Among, TensorLike, times
from hvdtape._ops.codecs import Compression, CompressionLike, parse_compression
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.collectives import exchanges
from hvdtape._ops.collectives.tensors import allgather
from hvdtape._ops.cotangents import linear, on_present
from hvdtape._ops.reduction.reducer import scale


@tf.autograph.experimental.do_not_convert
def alltoall(
    tensor: TensorLike,
    splits: TensorLike | None = None,
    name: str | None = None,
    *,
    process_set: Among = None,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Sends each rank some of the tensor's rows, in rank order, and joins the rows received.

    Args:
        tensor: Its other axes and its dtype are the same on every rank.
        splits: How many rows go to each rank. By default, all get equally many.
        name: Lets the ranks notice that they have swapped two calls.
        process_set: The ranks that take part, if not all do.

    Returns:
        The rows. With `splits`, a pair of those and of how many came from each rank, as int32.

    Examples:
        >>> received = hvd.alltoall(tf.constant([0, 1]) + 10 * hvd.rank())
        >>> hvd.allgather_object(received.numpy().tolist())
        [[0, 10], [1, 11]]
    """
    rows = _with_rows("alltoall", tensor)
    given = None if splits is None else tf.convert_to_tensor(splits)
    if given is not None and not given.dtype.is_integer:
        raise bad_argument(f"`splits` holds {given.dtype.name}. Pass whole numbers of rows.")
    processes = current.processes_only("alltoall", process_set)
    received, incoming = exchanges.alltoall(processes, rows, given, name)

    def send(own: list[Gradient]) -> list[Gradient]:
        return [exchanges.alltoall(processes, own[0], given, None)[0]]

    def send_back(own: list[Gradient]) -> list[Gradient]:
        returned, _ = exchanges.alltoall(processes, own[0], incoming, None)
        return [tf.reshape(returned, tf.shape(rows))]

    if not processes.is_alone:
        route = current.route_over(processes)
        (received,) = linear(route, send, send_back, [rows], [received], may_drop=False)
    return received if splits is None else (received, tf.cast(incoming, tf.int32))


@tf.autograph.experimental.do_not_convert
def reducescatter(tensor: TensorLike, **options: Keyword) -> tf.Tensor:
    """Reduces a tensor, and gives each rank its part of the rows, for half an allreduce's bytes.

    Args:
        tensor: It has the same shape and dtype on every rank.
        **options: Those of `grouped_reducescatter`.

    Returns:
        This rank's rows. If they do not divide evenly, the first ranks get one more.

    Examples:
        >>> part = hvd.reducescatter([1, 2, 3], op=hvd.Sum)
        >>> hvd.allgather_object(part.numpy().tolist())
        [[2, 4], [6]]
    """
    return grouped_reducescatter([tensor], **options)[0]


@tf.autograph.experimental.do_not_convert
def grouped_reducescatter(
    tensors: Sequence[TensorLike],
    *,
    op: str = Average,
    compression: CompressionLike = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Among = None,
) -> list[tf.Tensor]:
    """Does a `reducescatter` of each tensor, in one call.

    Args:
        tensors: They have the same shapes and dtypes on every rank.
        op: `Average` or `Sum`.
        compression: The wire format of floats that are summed or averaged.
        prescale_factor: Multiplies each tensor before the reduction.
        postscale_factor: Multiplies each result.
        name: Lets the ranks notice that they have swapped two calls.
        process_set: The ranks that take part, if not all do.

    Returns:
        This rank's rows of each.

    Examples:
        >>> [len(part) for part in hvd.grouped_reducescatter([tf.ones([2]), tf.ones([6])])]
        [1, 3]
    """
    parsed, codec = parse_op(op, (Sum, Average)), parse_compression(compression)
    values = [_with_rows("reducescatter", tensor) for tensor in tensors]
    for value in values:
        reducible(value.dtype)
    values = [times(value, prescale_factor) for value in values]
    processes = current.processes_only("reducescatter", process_set)
    if processes.is_alone or not values:
        return [times(value, postscale_factor) for value in values]
    route = current.route_over(processes)
    weight = route.weight(parsed)
    given = [scale(value, weight and weight.factor) for value in values]
    values = integers.widen(given, route.size) if parsed is Average else given

    def scatter(own: Tensors, codec: Codec = Compression.none, name: str | None = None) -> Tensors:
        return exchanges.reducescatter(processes, own, parsed, codec, name)

    def gather(own: list[Gradient]) -> list[Gradient]:
        wholes = on_present(lambda parts: allgather(processes, parts)[0])(own)
        divisor = processes.size if parsed is Average else 1
        return [
            whole if whole is None else tf.reshape(whole, tf.shape(value)) / divisor
            for whole, value in zip(wholes, values, strict=True)
        ]

    with tf_compat.stop_recording():
        parts = scatter(values, codec, name)
    parts = linear(route, on_present(scatter), gather, values, parts)
    parts = integers.narrow(parts, given, route) if parsed is Average else parts
    return [times(part, postscale_factor) for part in parts]


def _with_rows(collective: str, value: TensorLike) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank == 0:
        raise bad_argument(f"{collective} divides rows, but got a scalar. Give it an axis.")
    return tensor
