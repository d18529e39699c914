"""An allreduce's two halves: sums go to the owners of a round's parts, and values come back."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from hvdtape._base.ops import Sum
from hvdtape._codecs import Compression
from hvdtape._codecs.codec import Codec, Gradients, Payload
from hvdtape._communicator import pieces
from hvdtape._communicator.wire import Wire, reducible
from hvdtape._engines.protocol import MAX_COUNTED_BYTES
from hvdtape._native import ops
from hvdtape._reduction.packing import cast
from hvdtape._training.sharded.plan import Part, Piece, Round

Tensors = Mapping[int, tf.Tensor]
"""By the numbers of their weights."""


def scatter(
    wire: Wire, codec: Codec, round_: Round, tensors: Tensors, gradients: Gradients, number: int
) -> list[tf.Tensor]:
    """For each of this rank's parts, a vector with its pieces' sums. `number` is the round's."""
    dtype = next(iter(tensors.values())).dtype
    codec = codec if codec.layout(dtype) else Compression.none
    layout = codec.layout(dtype)
    assert layout
    wide = {index: cast(tensor, layout.dtype) for index, tensor in tensors.items()}
    rank, weight = int(wire.engine.rank), gradients.weight
    own = [part for part in round_.parts if part.owner == rank]
    if wire.locality.is_one_host and wire.locality.group and codec.encoding:
        salt = number * wire.size + rank
        reduction = ops.Reduction(codec.encoding, layout.dtype, Sum, gradients.divisor, salt)
        settings = reduction.settings(wire.ledger.number, wire.locality.group.number)
        places = {index: place for place, index in enumerate(wide)}
        run = functools.partial(
            ops.run,
            "Reduce",
            settings=settings + _describe(round_, places, rank, layout.dtype),
            inputs=[weight.factor if weight else tf.constant(1.0), *wide.values()],
            results=[tf.TensorSpec([part.size], layout.dtype) for part in own],
        )
        wire.count_bytes(reduction.encoded_bytes(_size(round_.parts) - _size(own)))
        return [cast(total, dtype) for total in wire.among_host(run, list(tensors.values()))]

    # No two variables have one scale, unless the codec has none.
    block = 1 if codec is Compression.none else ops.BLOCK
    rows: list[list[Piece]] = [[] for _ in range(wire.size)]
    for part in round_.parts:
        rows[part.owner] += part.pieces
    padded = [[piece.size + -piece.size % block for piece in row] for row in rows]
    width = max(map(sum, padded))
    flat = []
    for row, sizes in zip(rows, padded, strict=True):
        for piece, size in zip(row, sizes, strict=True):
            flat += [values_of(piece, wide[piece.weight]), *_zeros(size - piece.size, layout.dtype)]
        flat += _zeros(width - sum(sizes), layout.dtype)
    matrix, totals = tf.reshape(join(flat), [wire.size, width]), []
    most_bytes = min(layout.max_bytes, MAX_COUNTED_BYTES)
    for span in (
        spans := pieces.cut(width // block, block * wire.size * layout.dtype.size, most_bytes)
    ):
        message = matrix[:, span.start * block : span.stop * block] if len(spans) > 1 else matrix
        vector = tf.reshape(message, [-1])
        payload = Payload(vector, vector.shape, number, Sum, weight, gradients.divisor)
        totals.append(codec.reduce_to_owners(wire, payload))
    found = iter(tf.split(join(totals), [*padded[rank], width - sum(padded[rank])]))
    return [cast(join([next(found)[: p.size] for p in part.pieces]), dtype) for part in own]


def share(wire: Wire, round_: Round, own: Sequence[tf.Tensor], dtype: tf.DType) -> Tensors:
    """From the values of this rank's parts to each weight's, as a vector. It leaves out those that
    are this rank's own parts."""
    rank = int(wire.engine.rank)
    kept = {p.pieces[0].weight for p in round_.parts if p.owner == rank and not p.is_stand_in}
    found: dict[int, list[Piece]] = {index: [] for index in round_.weights if index not in kept}
    for piece in (piece for part in round_.parts for piece in part.pieces):
        found.get(piece.weight, []).append(piece)
    if wire.locality.is_one_host and wire.locality.group:
        wide = reducible(dtype)  # XLA's custom calls take no 16 bits.
        places = {index: place for place, index in enumerate(found)}
        settings = [wire.ledger.number, wire.locality.group.number]
        run = functools.partial(
            ops.run,
            "Share",
            settings=settings + _describe(round_, places, rank, wide),
            inputs=[cast(values, wide) for values in own],
            results=[tf.TensorSpec([sum(p.size for p in row)], wide) for row in found.values()],
        )
        wire.count_bytes(round_.sizes(wire.size)[rank] * wide.size * (wire.size - 1))
        wholes = wire.among_host(run, own)
        return {index: cast(whole, dtype) for index, whole in zip(found, wholes, strict=True)}

    sizes = round_.sizes(wire.size)
    # NCCL has a faster collective for equal lengths.
    lengths = [max(sizes)] * wire.size if round_.is_even(wire.size) else sizes
    flat = [tf.reshape(values, [-1]) for values in own] + _zeros(lengths[rank] - sizes[rank], dtype)
    vector, received = join(flat or [tf.zeros([0], dtype)]), []
    for span in pieces.cut(max(lengths), dtype.size * wire.size):
        counts = [len(range(length)[span]) for length in lengths]
        message = vector if counts == lengths else vector[span]
        received.append(tf.split(wire.allgather(message, rows=sum(counts)), counts))
    values: dict[Piece, tf.Tensor] = {}
    for owner, parts in itertools.groupby(round_.parts, lambda part: part.owner):
        row = [piece for part in parts for piece in part.pieces]
        splits = [*(piece.size for piece in row), lengths[owner] - sizes[owner]]
        values.update(zip(row, tf.split(join([r[owner] for r in received]), splits), strict=False))
    return {index: join([values[piece] for piece in sorted(row)]) for index, row in found.items()}


def values_of(piece: Piece, whole: tf.Tensor) -> tf.Tensor:
    vector = whole if whole.shape.rank == 1 else tf.reshape(whole, [-1])
    is_all = piece.size == vector.shape[0]
    return vector if is_all else vector[piece.start : piece.start + piece.size]


def join(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    return vectors[0] if len(vectors) == 1 else tf.concat(vectors, 0)


def _zeros(count: int, dtype: tf.DType) -> list[tf.Tensor]:
    return [tf.zeros([count], dtype)] if count else []


def _size(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts)


def _describe(round_: Round, places: Mapping[int, int], rank: int, dtype: tf.DType) -> list[int]:
    """The words of each `Piece` in `ops.cc`."""
    words, number = [], 0
    for part in round_.parts:
        offset, is_own = 0, part.owner == rank
        for weight, start, size in part.pieces:
            spans = [dtype.size * count for count in (size, start, offset)]
            words += [part.owner, places.get(weight, -1), number if is_own else -1, *spans]
            offset += size
        number += is_own
    return words
