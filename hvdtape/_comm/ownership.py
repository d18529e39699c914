"""Which member owns which values, and how those are laid out in one message for all members."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

Wholes = Mapping[int, tf.Tensor]
"""Tensors of one dtype, by the numbers that `Piece.whole` refers to."""


class Piece(NamedTuple):
    """A range of values in a flattened tensor."""

    whole: int
    start: int
    size: int


class Part(NamedTuple):
    """Pieces that their owner holds as one vector. Lists of parts are sorted by owner."""

    owner: int
    pieces: tuple[Piece, ...]
    is_flat: bool = False
    """Whether the owner keeps it in a separate flat variable. Otherwise it is one whole tensor."""

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


def pieces_by_owner(parts: Sequence[Part], members: int) -> list[list[Piece]]:
    rows: list[list[Piece]] = [[] for _ in range(members)]
    for part in parts:
        rows[part.owner] += part.pieces
    return rows


def sizes_by_owner(parts: Sequence[Part], members: int) -> list[int]:
    return [sum(piece.size for piece in row) for row in pieces_by_owner(parts, members)]


def is_even(parts: Sequence[Part], members: int) -> bool:
    """Whether it pays to pad all members' shares to the largest."""
    sizes = sizes_by_owner(parts, members)
    return max(sizes) * members <= 1.25 * sum(sizes) + 1024 * members


def awaited_by(member: int, parts: Sequence[Part]) -> dict[int, list[Piece]]:
    """Returns the pieces that a member needs of each tensor, in order. It leaves out the tensors
    that the member updates in place."""
    kept = {p.pieces[0].whole for p in parts if p.owner == member and not p.is_flat}
    found: dict[int, list[Piece]] = {}
    for piece in itertools.chain(*(part.pieces for part in parts)):
        if piece.whole not in kept:
            found.setdefault(piece.whole, []).append(piece)
    return {whole: sorted(pieces) for whole, pieces in found.items()}


def in_rows(rows: Sequence[Sequence[Piece]], wholes: Wholes, block: int) -> tf.Tensor:
    """Packs pieces into a matrix. Zeros pad each piece to whole blocks, and each row to one
    width."""
    dtype, flat = next(iter(wholes.values())).dtype, []
    width = max(sum(_padded(row, block)) for row in rows)
    for row in rows:
        for piece in row:
            flat += [values_of(piece, wholes[piece.whole]), *zeros(-piece.size % block, dtype)]
        flat += zeros(width - sum(_padded(row, block)), dtype)
    return tf.reshape(join(flat), [len(rows), width])


def out_of_row(vector: tf.Tensor, row: Sequence[Piece], block: int = 1) -> dict[Piece, tf.Tensor]:
    """Undoes `in_rows` for one row."""
    sizes = _padded(row, block)
    found = tf.split(vector, [*sizes, vector.shape[0] - sum(sizes)])
    return {p: values_of(p._replace(start=0), v) for p, v in zip(row, found, strict=False)}


def values_of(piece: Piece, whole: tf.Tensor) -> tf.Tensor:
    vector = whole if whole.shape.rank == 1 else tf.reshape(whole, [-1])
    is_all = piece.size == vector.shape[0]
    return vector if is_all else vector[piece.start : piece.start + piece.size]


def join(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    return vectors[0] if len(vectors) == 1 else tf.concat(vectors, 0)


def zeros(count: int, dtype: tf.DType) -> list[tf.Tensor]:
    return [tf.zeros([count], dtype)] if count else []


def _padded(row: Sequence[Piece], block: int) -> list[int]:
    return [piece.size + -piece.size % block for piece in row]
