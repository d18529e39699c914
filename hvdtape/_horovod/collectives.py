"""The collectives of `horovod.tensorflow`."""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence

import cloudpickle
import tensorflow as tf

from hvdtape._comm.calls import JOIN_WITH_ZEROS
from hvdtape._comm.job import current
from hvdtape._comm.job import start as _start
from hvdtape._comm.job.process_sets import global_process_set
from hvdtape._compat import not_offered
from hvdtape._compat.numbers import switch
from hvdtape._compat.ops import Average, ReduceOp, Sum, parse_op
from hvdtape._compat.types import Gradient, Variable
from hvdtape._horovod.compression import Compression
from hvdtape._horovod.conventions import (
    horovod_style,
    member_count,
    reduce_floats,
    reduce_integers,
    refuse_session,
    with_gradient_times,
)
from hvdtape._ops import allreduce as reductions
from hvdtape._ops import exchanges, objects
from hvdtape._ops import tensors as moves
from hvdtape._ops.allreduce import Reducible
from hvdtape._ops.arguments import Among, TensorLike
from hvdtape._ops.codecs import CompressionLike
from hvdtape._ops.objects import Object
from hvdtape._training import variables as assignments


def init(comm: _start.Comm = None, process_sets: _start.ProcessSets = None) -> None:
    """Joins the job that a launcher started.

    It takes the arguments of `hvdtape.init`. HVDTAPE_BACKEND and HVDTAPE_TIMEOUT replace its
    `backend` and `timeout`.

    Examples:
        >>> hvd.init()
        >>> hvd.size()
        2
    """
    _start.init(comm=comm, process_sets=process_sets)


@horovod_style
def allreduce(
    tensor: Reducible,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: Among = global_process_set,
    ignore_name_scope: bool = False,
) -> Gradient:
    """Reduces `tensor` over all ranks. Integers can be scaled, and are rounded towards zero.

    It takes the arguments of `hvdtape.grouped_allreduce`, and `average` in place of `op`. It
    ignores `device_dense`, `device_sparse` and `ignore_name_scope`.

    Returns:
        The same value on every rank.

    Examples:
        >>> int(hvd.allreduce(-1 - hvd.rank()))
        -1
    """
    factors = prescale_factor, postscale_factor
    return grouped_allreduce(
        [tensor], average, "", "", compression, op, *factors, process_set, name=name
    )[0]


@horovod_style
def grouped_allreduce(
    tensors: Sequence[Reducible],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: CompressionLike = Compression.none,
    op: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Among = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Gradient]:
    """Does an `allreduce` of each tensor, in one call.

    It takes the arguments of `hvdtape.grouped_allreduce`, and `average` in place of `op`. It
    ignores `device_dense`, `device_sparse` and `ignore_name_scope`.

    Returns:
        The results, which are the same on every rank.

    Examples:
        >>> [int(total) for total in hvd.grouped_allreduce([1, hvd.rank()], op=hvd.Sum)]
        [2, 1]
    """
    if op is not None and average is not None:
        raise ValueError("`op` and `average` say the same thing. Pass only `op`.")
    if op is None:
        op = Average if average is None or switch("average", average) else Sum
    chosen = parse_op(op)
    if chosen not in (Sum, Average) and any(isinstance(t, tf.IndexedSlices) for t in tensors):
        raise NotImplementedError(f"{chosen.value} needs dense tensors. Use tf.convert_to_tensor.")
    reduce = functools.partial(reductions.grouped_allreduce, compression=compression, name=name)
    return _by_kind(reduce, tensors, chosen, prescale_factor, postscale_factor, process_set)


@horovod_style
def reducescatter(
    tensor: TensorLike,
    device_dense: str = "",
    compression: CompressionLike = Compression.none,
    op: str = Average,
    name: str | None = None,
    process_set: Among = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Reduces `tensor`, and gives each rank its part of the rows.

    It takes the arguments of `hvdtape.grouped_reducescatter`, and ignores `device_dense` and
    `ignore_name_scope`. Its gradient is that function's times the number of ranks.

    Returns:
        This rank's rows.

    Examples:
        >>> part = hvd.reducescatter([1.0, 2.0 * hvd.rank()])
        >>> print(hvd.allgather(part).numpy())
        [1. 1.]
    """
    factors = prescale_factor, postscale_factor
    return _reducescatter([tensor], compression, op, process_set, *factors, name)[0]


@horovod_style
def grouped_reducescatter(
    tensors: Sequence[TensorLike],
    device_dense: str = "",
    compression: CompressionLike = Compression.none,
    op: str = Average,
    process_set: Among = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """Does a `reducescatter` of each tensor, in one call.

    It takes the arguments of `hvdtape.grouped_reducescatter`, and ignores `device_dense`.

    Returns:
        This rank's rows of each result.

    Examples:
        >>> [len(part) for part in hvd.grouped_reducescatter([tf.ones(2), tf.ones(4)])]
        [1, 2]
    """
    return _reducescatter(tensors, compression, op, process_set, prescale_factor, postscale_factor)


def _reducescatter(
    tensors: Sequence[TensorLike],
    compression: CompressionLike,
    op: str,
    process_set: Among,
    prescale_factor: float,
    postscale_factor: float,
    name: str | None = None,
) -> list[tf.Tensor]:
    values = [with_gradient_times(tensor, float(member_count(process_set))) for tensor in tensors]
    reduce = functools.partial(exchanges.grouped_reducescatter, compression=compression, name=name)
    return _by_kind(reduce, values, parse_op(op), prescale_factor, postscale_factor, process_set)


def _by_kind(
    reduce: Callable[..., list[Gradient]],
    tensors: Sequence[Reducible],
    op: ReduceOp,
    prescale_factor: float,
    postscale_factor: float,
    process_set: Among,
) -> list[Gradient]:
    values = [t if isinstance(t, tf.IndexedSlices) else tf.convert_to_tensor(t) for t in tensors]
    floats = [value for value in values if not value.dtype.is_integer]
    integers = [value for value in values if value.dtype.is_integer]
    reduce = functools.partial(reduce, process_set=process_set)
    exact_op, divisor = (Sum, member_count(process_set)) if op is Average else (op, None)
    exact = functools.partial(reduce, op=exact_op)
    results = (
        iter(
            reduce_floats(
                functools.partial(reduce, op=op), floats, prescale_factor, postscale_factor
            )
        ),
        iter(reduce_integers(exact, integers, prescale_factor, postscale_factor, divisor)),
    )
    return [next(results[value.dtype.is_integer]) for value in values]


@horovod_style
def allgather(
    tensor: TensorLike,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> tf.Tensor:
    """Joins the ranks' tensors along the first axis.

    It takes the arguments of `hvdtape.grouped_allgather` for one `tensor`, and ignores
    `ignore_name_scope`. Its gradient is the average over the ranks, not the sum.

    Returns:
        The rows of all ranks, in their order.

    Examples:
        >>> print(hvd.allgather([hvd.rank()]).numpy())
        [0 1]
    """
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@horovod_style
def grouped_allgather(
    tensors: Sequence[TensorLike],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> list[tf.Tensor]:
    """Does an `allgather` of each tensor, in one call.

    It takes the arguments of `hvdtape.grouped_allgather`, and ignores `ignore_name_scope`.

    Returns:
        The rows of all ranks, for each tensor.

    Examples:
        >>> [len(rows) for rows in hvd.grouped_allgather([tf.ones(1), tf.ones(hvd.rank())])]
        [2, 1]
    """
    values = [with_gradient_times(tensor, 1 / member_count(process_set)) for tensor in tensors]
    return moves.grouped_allgather(values, name, process_set=process_set)


@horovod_style
def broadcast(
    tensor: TensorLike,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> tf.Tensor:
    """Sends one rank's tensor to all.

    It takes the arguments of `hvdtape.broadcast`, and ignores `ignore_name_scope`. Its gradient is
    the average over the ranks, not the sum.

    Returns:
        The tensor of `root_rank`.

    Examples:
        >>> int(hvd.broadcast(hvd.rank(), root_rank=1))
        1
    """
    value = with_gradient_times(tensor, 1 / member_count(process_set))
    return moves.broadcast(value, root_rank, name, process_set=process_set)


@horovod_style
def alltoall(
    tensor: TensorLike,
    splits: TensorLike | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Sends each rank some of the tensor's rows.

    It takes the arguments of `hvdtape.alltoall`, and ignores `ignore_name_scope`.

    Returns:
        The rows received. With `splits`, a pair of those and of how many came from each rank.

    Examples:
        >>> rows, counts = hvd.alltoall(tf.fill([2], hvd.rank()), splits=[1, 1])
        >>> print(rows.numpy(), counts.numpy())
        [0 1] [1 1]
    """
    return exchanges.alltoall(tensor, splits, name, process_set=process_set)


@horovod_style
def broadcast_(
    variables: Iterable[Variable],
    root_rank: int,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> list[tf.Tensor]:
    """Does what `broadcast_variables` does, and returns the values.

    It takes the arguments of `hvdtape.broadcast_`.

    Returns:
        The variables' new values.

    Examples:
        >>> int(hvd.broadcast_([tf.Variable(hvd.rank())], 0)[0])
        0
    """
    return assignments.broadcast_(variables, root_rank, process_set=process_set)


@horovod_style
def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int,
    process_set: Among = global_process_set,
    inplace: bool = False,
) -> None:
    """Assigns the values of `root_rank` to every rank's variables.

    It takes the arguments of `hvdtape.broadcast_variables`.

    Examples:
        >>> w = tf.Variable(hvd.rank())
        >>> hvd.broadcast_variables([w], root_rank=1)
        >>> int(w)
        1
    """
    assignments.broadcast_variables(variables, root_rank, process_set=process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Raises, as in Horovod on TensorFlow 2, which has no global variables for `root_rank` to send.

    Examples:
        >>> hvd.broadcast_global_variables(0)
        Traceback (most recent call last):
        RuntimeError: Horovod's `broadcast_global_variables` belongs to TensorFlow 1. ...
    """
    raise RuntimeError(*not_offered.error(__name__, "broadcast_global_variables").args)


@horovod_style
def join() -> tf.Tensor:
    """Says that this rank's data has ended, and waits until every rank has said so.

    Meanwhile it adds zeros to the others' reductions, and an average still divides by all ranks.

    Returns:
        The last rank that joined.

    Examples:
        >>> if hvd.rank() == 1:
        ...     assert hvd.allreduce(3.0, op=hvd.Sum) == 3
        >>> int(hvd.join())
        1
    """
    return reductions.join_as(JOIN_WITH_ZEROS, None)


@horovod_style
def broadcast_object(
    obj: Object,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> Object:
    """Sends anything that cloudpickle takes from one rank to all.

    It takes the arguments of `hvdtape.broadcast_object`, and ignores `name`. `session` belongs to
    TensorFlow 1, and must be left out.

    Returns:
        The object of `root_rank`.

    Examples:
        >>> hvd.broadcast_object(lambda x, offset=hvd.rank(): x + offset, root_rank=1)(2)
        3
    """
    refuse_session(session)
    data = cloudpickle.dumps(obj) if current.job().topology.rank == root_rank else b""
    return pickle.loads(objects.broadcast_object(data, root_rank, process_set=process_set))


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> Callable[[Object], Object]:
    """Prepares a `broadcast_object`.

    It takes the arguments of `hvdtape.broadcast_object`, and ignores `name`. `session` belongs
    to TensorFlow 1, and must be left out.

    Returns:
        A function that takes the object, and broadcasts it.

    Examples:
        >>> hvd.broadcast_object_fn(root_rank=1)(hvd.rank())
        1
    """
    refuse_session(session)
    return functools.partial(broadcast_object, root_rank=root_rank, process_set=process_set)


@horovod_style
def allgather_object(
    obj: Object,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> list[Object]:
    """Gathers anything that cloudpickle takes from every rank.

    It takes the arguments of `hvdtape.allgather_object`, and ignores `name`. `session` belongs to
    TensorFlow 1, and must be left out.

    Returns:
        The ranks' objects, in their order.

    Examples:
        >>> hvd.allgather_object({"rank": hvd.rank()})
        [{'rank': 0}, {'rank': 1}]
    """
    refuse_session(session)
    pickled = objects.allgather_object(cloudpickle.dumps(obj), process_set=process_set)
    return list(map(pickle.loads, pickled))
