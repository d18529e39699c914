"""The collectives that give every rank the same rows. They are differentiable."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Tensors
from hvdtape._comm.job import current
from hvdtape._comm.route import Route
from hvdtape._comm.weights import weigh
from hvdtape._compat.ops import Sum
from hvdtape._compat.types import Gradient, Keyword
from hvdtape._compat.variables import is_variable
from hvdtape._ops import cotangents
from hvdtape._ops.arguments import Among, TensorLike
from hvdtape._ops.collectives import tensors as moves


@tf.autograph.experimental.do_not_convert
def allgather(tensor: TensorLike, name: str | None = None, **options: Keyword) -> tf.Tensor:
    """Joins the ranks' tensors along the first axis, whose length may differ between them.

    Args:
        tensor: This rank's rows. A scalar counts as a vector of one.
        name: Lets the ranks notice that they have swapped two calls.
        **options: Those of `grouped_allgather`.

    Returns:
        All ranks' rows, in rank order.

    Examples:
        >>> print(hvd.allgather(tf.range(hvd.rank() + 1)).numpy())
        [0 0 1]
    """
    return grouped_allgather([tensor], name, **options)[0]


@tf.autograph.experimental.do_not_convert
def grouped_allgather(
    tensors: Sequence[TensorLike],
    name: str | None = None,
    *,
    process_set: Among = None,
) -> list[tf.Tensor]:
    """Does an `allgather` of each tensor, in one call.

    Args:
        tensors: This rank's rows of each.
        name: Lets the ranks notice that they have swapped two calls.
        process_set: The ranks that take part, if not all do.

    Returns:
        All ranks' rows of each.

    Examples:
        >>> [rows.numpy().tolist() for rows in hvd.grouped_allgather([hvd.rank(), 7])]
        [[0, 1], [7, 7]]
    """
    tensors = list(tensors)
    values = [t[None] if t.shape.rank == 0 else t for t in map(tf.convert_to_tensor, tensors)]
    route = current.route(process_set)
    pairs = zip(tensors, values, strict=True)
    values = [value if is_variable(given) else route.counted_rows(value) for given, value in pairs]
    return allgather_over(route, values, name)[0] if values and route.hops else values


def allgather_over(
    route: Route, tensors: Tensors, name: str | None = None
) -> tuple[Tensors, tf.Tensor]:
    """Returns the gathered tensors, and the row counts of the last hop, with a column for each."""

    def gather(own: Tensors, name: str | None = None) -> tuple[Tensors, list[tf.Tensor]]:
        tables = []
        for hop in route.hops:
            own, counts = moves.allgather(hop, own, name)
            tables.append(counts)
        return own, tables

    gathered, tables = gather(tensors, name)

    def own_rows(wholes: list[Gradient]) -> list[Gradient]:
        totals = cotangents.reducing(route, Sum)(wholes)
        pairs = zip(tables, route.hops, strict=True)
        starts = tf.add_n([tf.cumsum(n, exclusive=True)[hop.engine.rank] for n, hop in pairs])
        return [
            total if total is None else _rows_like(own, total, starts[index])
            for index, (own, total) in enumerate(zip(tensors, totals, strict=True))
        ]

    again = cotangents.on_present(lambda own: gather(own)[0])
    return cotangents.linear(route, again, own_rows, tensors, gathered), tables[-1]


def _rows_like(like: tf.Tensor, whole: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(like, tf.int64)
    return tf.slice(whole, tf.pad(start[None], [[0, tf.size(shape) - 1]]), shape)


@tf.autograph.experimental.do_not_convert
def broadcast(
    tensor: TensorLike,
    root_rank: int = 0,
    name: str | None = None,
    *,
    process_set: Among = None,
) -> tf.Tensor:
    """Sends one rank's tensor to all.

    Args:
        tensor: Every rank passes one of the same shape and dtype.
        root_rank: The rank whose value counts.
        name: Lets the ranks notice that they have swapped two calls.
        process_set: The ranks that take part, if not all do.

    Returns:
        The tensor of `root_rank`.

    Examples:
        >>> int(hvd.broadcast(hvd.rank(), root_rank=1))
        1
    """
    tensor, route = tf.convert_to_tensor(tensor), current.route(process_set)
    root = current.place_of_root(root_rank, (route.hops or [route.workers])[-1], process_set)
    roots = [(hop, root if hop is route.hops[-1] else 0) for hop in route.hops]

    def send(own: list[Gradient]) -> list[Gradient]:
        for hop, place in roots:
            own = [moves.broadcast(hop, own[0], place, name)]
        return own

    def sum_on_root(own: list[Gradient]) -> list[Gradient]:
        (total,) = cotangents.reducing(route, Sum)(own)
        is_root = tf.reduce_all([tf.equal(hop.engine.rank, place) for hop, place in roots])
        return [weigh(total, tf.cast(is_root, tf.float32))]

    return cotangents.linear(route, send, sum_on_root, [tensor])[0] if roots else tensor


@tf.autograph.experimental.do_not_convert
def barrier(*, process_set: Among = None) -> None:
    """Waits until every rank has called it.

    Args:
        process_set: The ranks that take part, if not all do.

    Examples:
        >>> hvd.barrier()
    """
    call = Call("barrier", on_host=True)
    for communicator in current.route(process_set).hops:
        communicator.run(call, lambda wire, _: [wire.allreduce(tf.ones([1]), Sum).done()], [])
