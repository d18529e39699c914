"""8 bits a value, rounded at random so that the expected error is zero."""

import tensorflow as tf
from tensorflow import bitwise

from hvdtape._comm.wire import Wire
from hvdtape._ops.codecs.scaled import ScaledCodec, from_bits, peak_bits


class Int8(ScaledCodec):
    """A byte per value, then the row's scale as the two bytes of a bfloat16."""

    _LARGEST, _INFINITY, _NAN = 126.0, 127.0, -128.0
    _SCALE_RANGE = (0x0080, 0x7C01)  # Normal numbers, which times 126 are still finite.

    def seed(self, wire: Wire, bucket: int) -> tf.Tensor:
        return _mix(wire.call_number()) + bucket

    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        exact = tf.cast(tf.bitcast(from_bits(peak_bits(rows)) / self._LARGEST, tf.int32), tf.int64)
        # Rounded up, so that the peak fits.
        bits = tf.clip_by_value(bitwise.right_shift(exact, 16) + 1, *self._SCALE_RANGE)
        steps = rows * (1 / from_bits(bitwise.left_shift(bits, 16)))
        # Rounding up as often as the fraction says makes the expected error zero.
        codes = tf.floor(steps + _uniform_like(rows, seed))
        limit = tf.where(tf.math.is_inf(rows), self._INFINITY, self._LARGEST)
        codes = tf.where(tf.math.is_nan(rows), self._NAN, tf.clip_by_value(codes, -limit, limit))
        columns = [codes, bitwise.right_shift(bits, 8), (bits & 0xFF) - 128]
        return tf.concat([tf.cast(column, tf.int8) for column in columns], axis=1)

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        codes = tf.cast(encoded[:, :-2], tf.float32)
        high, low = (tf.cast(byte, tf.int64) for byte in (encoded[:, -2:-1], encoded[:, -1:]))
        scale = from_bits(bitwise.left_shift(high * 256 + low + 128, 16))
        special = tf.where(codes == self._NAN, float("nan"), codes * float("inf"))
        return tf.where(tf.abs(codes) > self._LARGEST, special, codes * scale)


def _uniform_like(rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Noise in [0, 1), uniform over seeds. Far cheaper than a general random generator."""
    shape = tf.shape(rows, tf.int64)
    row, column = (tf.cast(tf.range(shape[axis]), tf.uint32) for axis in (0, 1))
    # Each row starts at a point of its own and walks on by the golden ratio.
    walk = _mix(row + _mix(seed))[:, None] + column * 0x9E3779B9
    return tf.cast(tf.bitcast(bitwise.right_shift(walk, 8), tf.int32), tf.float32) * 2.0**-24


def _mix(value: tf.Tensor) -> tf.Tensor:
    """Scrambles a uint32."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        value = (value ^ bitwise.right_shift(value, 15)) * multiplier
    return value ^ bitwise.right_shift(value, 16)
