"""The collectives of `horovod.tensorflow`. The top-level names describe the arguments."""

import functools
import pickle
from collections.abc import Callable, Iterable, Sequence

import cloudpickle
import tensorflow as tf

from hvdtape._codecs import CompressionLike
from hvdtape._horovod.compression import Compression
from hvdtape._horovod.conventions import (
    horovod_style,
    member_count,
    reduce_scaled,
    refuse_session,
    with_gradient_times,
)
from hvdtape._job import current, lifecycle
from hvdtape._job.process_sets import global_process_set
from hvdtape._ops import Average, ReduceOp, Sum, parse_op
from hvdtape._public import exchanges, objects, reductions
from hvdtape._public import tensors as moves
from hvdtape._public import variables as assignments
from hvdtape._public.arguments import Among, TensorLike
from hvdtape._public.objects import Object
from hvdtape._public.reductions import Reducible
from hvdtape._types import Gradient, Variable


def init(comm: lifecycle.Comm = None, process_sets: lifecycle.ProcessSets = None) -> None:
    """Joins the job. HVDTAPE_BACKEND and HVDTAPE_TIMEOUT choose the engine and the deadline."""
    lifecycle.init(comm=comm, process_sets=process_sets)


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
    """Integers can be scaled, and are rounded towards zero."""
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
    """As `allreduce` for each tensor."""
    if op is not None and average is not None:
        raise ValueError("`op` and `average` say the same thing. Pass only `op`.")
    chosen = parse_op(op) if op is not None else Sum if average is False else Average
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
    """Its gradient is that of the top-level name times the number of ranks."""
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
    """As `reducescatter` for each tensor."""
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
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    exact_op, divisor = (Sum, member_count(process_set)) if op is Average else (op, 1)
    exact = functools.partial(reduce, op=exact_op)
    results = (
        iter(reduce(floats, op=op, **factors)),
        iter(reduce_scaled(exact, integers, prescale_factor, postscale_factor, divisor)),
    )
    return [next(results[value.dtype.is_integer]) for value in values]


@horovod_style
def allgather(
    tensor: TensorLike,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> tf.Tensor:
    """Its gradient is the average over the ranks, not the sum."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@horovod_style
def grouped_allgather(
    tensors: Sequence[TensorLike],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: Among = global_process_set,
) -> list[tf.Tensor]:
    """As `allgather` for each tensor."""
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
    """Its gradient is the average over the ranks, not the sum."""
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
    """Sends each rank some of the rows."""
    return exchanges.alltoall(tensor, splits, name, process_set=process_set)


@horovod_style
def broadcast_(
    variables: Iterable[Variable],
    root_rank: int,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> list[tf.Tensor]:
    """Assigns the values of `root_rank`, and returns them."""
    return assignments.broadcast_(variables, root_rank, process_set=process_set)


@horovod_style
def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int,
    process_set: Among = global_process_set,
    inplace: bool = False,
) -> None:
    """Assigns the values of `root_rank`."""
    assignments.broadcast_variables(variables, root_rank, process_set=process_set)


@horovod_style
def join() -> tf.Tensor:
    """Waits for every rank to call it, and returns the last that did."""
    return reductions.join()


@horovod_style
def broadcast_object(
    obj: Object,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> Object:
    """Returns the object of `root_rank`."""
    refuse_session(session)
    data = cloudpickle.dumps(obj) if current.job().topology.rank == root_rank else b""
    return pickle.loads(objects.broadcast_object(data, root_rank, process_set=process_set))


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> Callable[[Object], Object]:
    """Returns a function that calls `broadcast_object` with these arguments."""
    refuse_session(session)
    return functools.partial(broadcast_object, root_rank=root_rank, process_set=process_set)


@horovod_style
def allgather_object(
    obj: Object,
    session: None = None,
    name: str | None = None,
    process_set: Among = global_process_set,
) -> list[Object]:
    """Returns every rank's object."""
    refuse_session(session)
    pickled = objects.allgather_object(cloudpickle.dumps(obj), process_set=process_set)
    return list(map(pickle.loads, pickled))
