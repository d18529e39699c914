"""Codecs whose rows carry their own scale, so that no loss scaling is needed for safety.

Each member gets one part of every member's encoded bucket, sums it in float32, encodes the sum
and sends it to all. So values are rounded twice, however many members there are; the bytes per
member are those of a ring; and all decode the same bits.

These ops serve GPUs, strategies and sparse rows. The native library makes the same rows.
"""

import abc
import functools

import tensorflow as tf

from hvdtape._comm.payloads import BucketLayout, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.weights import weigh
from hvdtape._comm.wire import Wire
from hvdtape._native.ops import BLOCK
from hvdtape._ops.codecs.codec import Codec, Move

_MAX_PIECE_BYTES = 256 << 20  # Eagerly, encoding takes several times a piece's memory.


class ScaledCodec(Codec):
    reduces_to_owners = True

    @abc.abstractmethod
    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Turns a float32 matrix into one of integers. `seed` is a uint32."""

    @abc.abstractmethod
    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        """Turns the integers back into float32 without rounding, so every device gets the same
        bits."""

    def seed(self, wire: Wire, bucket: int) -> tf.Tensor:
        """Returns the seed for a codec that rounds at random."""
        return tf.constant(0, tf.uint32)

    def layout(self, dtype: tf.DType) -> BucketLayout | None:
        return (
            BucketLayout(tf.float32, BLOCK, max_bytes=_MAX_PIECE_BYTES)
            if dtype.is_floating
            else None
        )

    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        seed = self.seed(wire, terms.number)
        add = wire.compiled(self._sum_parts, wire.size, terms.divisor)
        parts = self._send_parts(wire, seed, values, terms)
        encoded = parts.followed_by(lambda found: wire.allgather(add(seed, found)))
        return encoded.then(lambda rows: unpad(wire.compiled(self.decode)(rows), values))

    def reduce_to_owners(self, wire: Wire, vector: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        parts = self._send_parts(wire, self.seed(wire, terms.number), vector, terms)
        add = wire.compiled(self._sum, wire.size, terms.divisor)
        return parts.then(lambda found: tf.reshape(add(found), [-1]))

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        shape = rows.shape[1:]
        if not shape.num_elements():
            return send(rows).done()
        matrix = tf.reshape(tf.cast(rows, tf.float32), [-1, shape.num_elements()])
        decoded = self.decode(send(self.encode(matrix, self.seed(wire, 0))).done())
        return tf.cast(tf.reshape(decoded, [-1, *shape]), rows.dtype)

    def _send_parts(
        self, wire: Wire, seed: tf.Tensor, vector: tf.Tensor, terms: Terms
    ) -> Pending[tf.Tensor]:
        encode = wire.compiled(self._encode_parts, wire.size)
        return wire.alltoall(encode(seed, *weighted(vector, terms)))

    def _encode_parts(
        self, members: int, seed: tf.Tensor, vector: tf.Tensor, factor: tf.Tensor | None = None
    ) -> tf.Tensor:
        return self.encode(blocks(vector, factor, members), seed)

    def _sum_parts(
        self, members: int, divisor: int, seed: tf.Tensor, parts: tf.Tensor
    ) -> tf.Tensor:
        return self.encode(self._sum(members, divisor, parts), ~seed)

    def _sum(self, members: int, divisor: int, parts: tf.Tensor) -> tf.Tensor:
        if members <= 8:  # On a CPU, XLA adds a few terms much faster than it reduces an axis.
            total = tf.add_n([self.decode(part) for part in tf.split(parts, members)])
        else:
            total = tf.reduce_sum(tf.reshape(self.decode(parts), [members, -1, BLOCK]), axis=0)
        return total / divisor


def weighted(vector: tf.Tensor, terms: Terms) -> list[tf.Tensor]:
    """Returns the arguments of `blocks`, so that XLA applies the weight for free while it
    encodes."""
    return [vector, *([terms.weight.factor] if terms.weight else [])]


def blocks(vector: tf.Tensor, factor: tf.Tensor | None, multiple: int = 1) -> tf.Tensor:
    """Weights the values, and pads them into rows of one block each, a `multiple` of rows in
    all."""
    padded = tf.pad(weigh(vector, factor), [[0, -_length(vector) % (multiple * BLOCK)]])
    return tf.reshape(padded, [-1, BLOCK])


def unpad(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    vector = tf.reshape(rows, [-1])
    fits = like.shape[0] is not None and vector.shape[0] == like.shape[0]
    return vector if fits else vector[: _length(like)]


def peak_bits(rows: tf.Tensor) -> tf.Tensor:
    """Returns the bits of each row's largest magnitude, as a column. They are int64, because
    outside XLA, TensorFlow runs int32 arithmetic on the host."""
    bits = tf.cast(tf.bitcast(rows, tf.int32) & 0x7FFFFFFF, tf.int64)
    if rows.shape[1] == BLOCK:  # On a CPU, XLA vectorizes this far better than a reduction.
        bits = functools.reduce(tf.maximum, tf.split(bits, 8, axis=1))
    return tf.reduce_max(bits, axis=1, keepdims=True)


def from_bits(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.cast(bits, tf.int32), tf.float32)


def _length(vector: tf.Tensor) -> int | tf.Tensor:
    return tf.size(vector) if vector.shape[0] is None else vector.shape[0]
