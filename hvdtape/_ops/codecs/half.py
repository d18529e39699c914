"""16 bits a value, with a power of two as each block's scale."""

import functools

import tensorflow as tf
from tensorflow import bitwise

from hvdtape._comm.payloads import Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Max, Sum
from hvdtape._native.ops import Encoding
from hvdtape._ops.codecs.codec import Move
from hvdtape._ops.codecs.scaled import ScaledCodec, blocks, from_bits, peak_bits, unpad, weighted

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_PEAK_EXPONENT = 14  # A peak lands in [2**14, 2**15), so it cannot round up to inf.


class HalfPrecision(ScaledCodec):
    """An encoded row holds a 16-bit float per value, then the exponent of its scale."""

    def __init__(
        self,
        name: str,
        dtype: tf.DType,
        encoding: Encoding | None = None,
        by_allreduce: bool | None = None,
    ) -> None:
        """`by_allreduce` forces one of the two exchanges. By default the backend picks the
        faster."""
        super().__init__(name, encoding)
        self._by_allreduce = by_allreduce
        self._dtype = dtype

    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        exponent = _scale_exponent(_peak_exponent(rows), members=1)
        values = tf.cast(rows * _power_of_two(-exponent), self._dtype)
        return tf.concat([tf.bitcast(values, tf.int16), tf.cast(exponent, tf.int16)], axis=1)

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        values = tf.cast(tf.bitcast(encoded[:, :-1], self._dtype), tf.float32)
        return values * _power_of_two(tf.cast(encoded[:, -1:], tf.int64))

    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        if not self._backend_sums(wire):
            return super().reduce(wire, values, terms)
        add = functools.partial(wire.allreduce, op=Sum, narrow=True)
        peaks, total = _in_float16(wire, values, terms, add)
        expand = wire.compiled(_expand, wire.size, terms.divisor)
        return total.then(lambda rows: unpad(expand(peaks.done(), rows), values))

    def reduce_to_owners(self, wire: Wire, vector: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        if not (self._backend_sums(wire) and wire.sums_float16):
            return super().reduce_to_owners(wire, vector, terms)
        peaks, total = _in_float16(wire, vector, terms, wire.reducescatter)
        own = peaks.then(lambda all_peaks: tf.split(all_peaks, wire.size)[wire.rank])
        expand = wire.compiled(_expand, wire.size, terms.divisor)
        return total.then(lambda rows: tf.reshape(expand(own.done(), rows), [-1]))

    def _backend_sums(self, wire: Wire) -> bool:
        return wire.prefers_allreduce if self._by_allreduce is None else self._by_allreduce


def error_of_float16_sum(members: int) -> float:
    """Returns the error bound where the backend sums in float16, and so rounds once per member.

    An `alltoall` would round only twice, but would send several times a ring's bytes between hosts
    with many GPUs.
    """
    return max(1e-3, members * 1e-4)


def _in_float16(
    wire: Wire, vector: tf.Tensor, terms: Terms, add: Move
) -> tuple[Pending[tf.Tensor], Pending[tf.Tensor]]:
    """The members agree on each block's peak, and then `add` sums the values as they are.

    The peaks are the maximum of integers, which cannot drop a NaN, and inf and NaN also stay in
    the values. bfloat16 travels as the finer float16 too, since each addition rounds.
    """
    inputs, shrink = weighted(vector, terms), wire.compiled(_shrink, wire.size)
    peaks = wire.allreduce(wire.compiled(_peaks)(*inputs), Max, narrow=True)
    return peaks, peaks.followed_by(lambda found: add(shrink(found, *inputs)))


def _peaks(vector: tf.Tensor, factor: tf.Tensor | None = None) -> tf.Tensor:
    return tf.cast(_peak_exponent(blocks(vector, factor)), tf.uint8)


def _shrink(
    members: int, peaks: tf.Tensor, vector: tf.Tensor, factor: tf.Tensor | None = None
) -> tf.Tensor:
    exponent = _scale_exponent(tf.cast(peaks, tf.int64), members)
    return tf.cast(blocks(vector, factor) * _power_of_two(-exponent), tf.float16)


def _expand(members: int, divisor: int, peaks: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    exponent = _scale_exponent(tf.cast(peaks, tf.int64), members)
    # Multiply by the reciprocal, because devices may round a division differently.
    return tf.cast(total, tf.float32) * (1 / divisor) * _power_of_two(exponent)


def _peak_exponent(rows: tf.Tensor) -> tf.Tensor:
    """Returns each row's largest biased exponent, from 0 to 255. The last stands for inf and
    NaN."""
    return bitwise.right_shift(peak_bits(rows), _MANTISSA_BITS)


def _scale_exponent(peak: tf.Tensor, members: int) -> tf.Tensor:
    """Returns the exponent of a block's scale, which leaves room to sum all members' values."""
    exponent = peak - (_EXPONENT_BIAS + _PEAK_EXPONENT - (members - 1).bit_length())
    return tf.clip_by_value(exponent, 1 - _EXPONENT_BIAS, _EXPONENT_BIAS - 1)


def _power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    return from_bits(bitwise.left_shift(exponent + _EXPONENT_BIAS, _MANTISSA_BITS))
