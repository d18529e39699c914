"""The collectives that give each rank a result of its own: `alltoall` and `reducescatter`."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.ownership import Part, Piece, Wholes
from hvdtape._comm.payloads import Terms
from hvdtape._comm.wire import Wire, reducible
from hvdtape._compat.checks import require
from hvdtape._compat.ops import Average, ReduceOp
from hvdtape._compat.placement import HOST, outside_xla, outside_xla_if_split
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.collectives.tensors import any_rows_of, describe, describe_rows
from hvdtape._ops.reduction.owners import to_owners
from hvdtape._ops.reduction.pipeline import run_in_waves
from hvdtape._ops.reduction.plan import DEFAULT_BUCKET_BYTES

_BAD_SPLITS = (
    "The `splits` of alltoall do not fit on these ranks: ",
    ". Give each rank of the collective a number of rows, 0 or more, that add up to all of them. "
    "Without `splits`, the rows must divide evenly.",
)


def alltoall(
    communicator: Communicator,
    tensor: tf.Tensor,
    splits: tf.Tensor | None,
    name: str | None,
    on_host: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the rows received, and how many of them came from each member."""
    if communicator.is_alone:  # A lone rank's step may be compiled whole.
        with outside_xla_if_split():
            outgoing, is_bad = _outgoing(tensor, splits, 1)
            checks = _require_good_splits(is_bad[None], [0])
        with tf.control_dependencies(checks):
            return tf.identity(tensor), outgoing

    def send(wire: Wire, inputs: Tensors) -> Tensors:
        rows, *given = inputs
        with outside_xla():
            outgoing, is_bad = _outgoing(rows, given[0] if given else None, wire.size)
            with tf.device(HOST):
                facts = tf.tile([[tf.reduce_max(outgoing), is_bad]], [wire.size, 1])
                own = tf.concat([outgoing[:, None], facts], 1)
                incoming, longest, bad = tf.unstack(
                    wire.exchange_counts("alltoall", own, rows), axis=1
                )
                with tf.control_dependencies(_require_good_splits(bad, communicator.members)):
                    counts = [tf.identity(outgoing), incoming, tf.reduce_max(longest)]
        return [wire.alltoall(rows, counts).done(), incoming]

    def run(inputs: Tensors) -> Tensors:
        call = Call("alltoall", tensors=(describe_rows(inputs[0]),), on_host=on_host).named(name)
        return communicator.run(call, send, inputs)

    inputs = [tensor] if splits is None else [tensor, splits]
    if tensor.shape[1:].is_fully_defined():
        received, incoming = run(inputs)
    else:
        specs = [any_rows_of(tensor), tf.TensorSpec([communicator.size], tf.int64)]
        received, incoming = communicator.with_known_shapes(run, inputs, specs)
    return received, incoming


def _outgoing(
    tensor: tf.Tensor, splits: tf.Tensor | None, size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the row count for each member, and 1 if the splits are bad. That flag is sent along,
    so that all members raise."""
    shape = tf.shape(tensor, tf.int64)
    with tf.device(HOST):
        rows = shape[0]
        given = tf.fill([size], rows // size) if splits is None else tf.cast(splits, tf.int64)
        given = tf.reshape(given, [-1])
        fits = (tf.size(given) == size) & tf.reduce_all(given >= 0) & (tf.reduce_sum(given) == rows)
        return tf.reshape(tf.pad(given, [[0, size]])[:size], [size]), tf.cast(~fits, tf.int64)


def _require_good_splits(is_bad: tf.Tensor, members: Sequence[int]) -> list[tf.Operation]:
    if len(members) == 1:  # A lone rank's step may be compiled whole, and XLA has no string ops.
        message = tf.constant(str(members[0]).join(_BAD_SPLITS))
    else:
        names = tf.strings.as_string(tf.boolean_mask(np.array(members), is_bad > 0))
        listed = tf.strings.reduce_join(names, separator=", ")
        message = tf.strings.join([_BAD_SPLITS[0], listed, _BAD_SPLITS[1]])
    return require(tf.reduce_all(is_bad == 0), message)


def reducescatter(
    communicator: Communicator, tensors: Tensors, op: ReduceOp, codec: Codec, name: str | None
) -> Tensors:
    """Reduces the tensors, and gives each member its share of the rows. If those do not divide
    evenly, the first members get one more."""
    size, rank = communicator.size, communicator.rank
    terms = Terms(divisor=size if op is Average else 1)

    def rows_of(member: int, tensor: tf.Tensor) -> range:
        rows, longer = divmod(tensor.shape[0], size)
        return range(*(rows * place + min(place, longer) for place in (member, member + 1)))

    def parts_of(wholes: Wholes) -> list[Part]:
        parts = []
        for member, (number, tensor) in itertools.product(range(size), wholes.items()):
            rows, width = rows_of(member, tensor), tensor.shape[1:].num_elements()
            if rows:
                parts.append(Part(member, (Piece(number, rows.start * width, len(rows) * width),)))
        return parts

    def send(wire: Wire, inputs: Tensors) -> Tensors:
        groups: dict[tf.DType, dict[int, tf.Tensor]] = collections.defaultdict(dict)
        for number, tensor in enumerate(inputs):
            if tensor.shape.num_elements():
                groups[reducible(tensor.dtype)][number] = tf.cast(tensor, reducible(tensor.dtype))
        plans = [(parts_of(wholes), wholes) for wholes in groups.values()]
        transfers = [to_owners(wire, codec, parts, wholes, terms) for parts, wholes in plans]
        own = (part for parts, _ in plans for part in parts if part.owner == rank)
        sums = itertools.chain(*run_in_waves(wire, transfers, DEFAULT_BUCKET_BYTES))
        found = {p.pieces[0].whole: wire.confirm(s) for p, s in zip(own, sums, strict=True)}
        return [
            tf.reshape(
                tf.cast(found.get(number, []), tensor.dtype),
                [len(rows_of(rank, tensor)), *tensor.shape[1:]],
            )
            for number, tensor in enumerate(inputs)
        ]

    def run(inputs: Tensors) -> Tensors:
        settings = (("op", op.value), ("compression", repr(codec)))
        call = Call("reducescatter", settings, tuple(map(describe, inputs)), is_static=True)
        call = call.named(name)
        return communicator.run(call, send, inputs, is_reduction=True)

    if all(tensor.shape.is_fully_defined() for tensor in tensors):
        return run(tensors)
    return communicator.with_known_shapes(run, tensors, list(map(any_rows_of, tensors)))
