"""Wire formats for gradients.

A codec turns rows of float32 into rows of integers. Each row carries its own scale, so one
tensor's magnitude never affects another's, and no loss scaling is needed for safety.
"""

import abc
from typing import Any

import tensorflow as tf
from tensorflow import bitwise

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


class Codec(abc.ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Compression.{self.name}"

    @abc.abstractmethod
    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Encodes a float32 matrix. `seed` is a uint32 for codecs that round at random."""

    @abc.abstractmethod
    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        """Involves no rounding, so every rank gets the same bits on any device."""


def _peak_bits(rows: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.reduce_max(tf.abs(rows), axis=1, keepdims=True), tf.int32) & 0x7FFFFFFF


def _power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(bitwise.left_shift(exponent + _EXPONENT_BIAS, _MANTISSA_BITS), tf.float32)


class _HalfPrecision(Codec):
    """A 16-bit float per value, then the exponent of the row's scale."""

    _PEAK_EXPONENT = 14  # The peak lands in [2**14, 2**15), so it cannot round up to inf.

    def __init__(self, name: str, dtype: tf.DType) -> None:
        super().__init__(name)
        self._dtype = dtype

    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        peak = bitwise.right_shift(_peak_bits(rows), _MANTISSA_BITS) - _EXPONENT_BIAS
        exponent = tf.maximum(peak - self._PEAK_EXPONENT, 1 - _EXPONENT_BIAS)
        values = tf.cast(rows * _power_of_two(-exponent), self._dtype)
        return tf.concat([tf.bitcast(values, tf.int16), tf.cast(exponent, tf.int16)], axis=1)

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        values = tf.cast(tf.bitcast(encoded[:, :-1], self._dtype), tf.float32)
        return values * _power_of_two(tf.cast(encoded[:, -1:], tf.int32))


class _Int8(Codec):
    """A byte per value, then the row's scale as the two bytes of a bfloat16."""

    _LARGEST, _INFINITY, _NAN = 126.0, 127.0, -128.0
    _SCALE_RANGE = (0x0080, 0x7C01)  # Normal numbers, which times 126 are still finite.

    def encode(self, rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        exact = tf.bitcast(tf.bitcast(_peak_bits(rows), tf.float32) / self._LARGEST, tf.int32)
        # Rounded up, so that the peak fits.
        bits = tf.clip_by_value(bitwise.right_shift(exact, 16) + 1, *self._SCALE_RANGE)
        steps = rows * (1 / tf.bitcast(bitwise.left_shift(bits, 16), tf.float32))
        # Rounding up as often as the fraction says makes the expected error zero.
        codes = tf.floor(steps + _uniform_like(rows, seed))
        limit = tf.where(tf.math.is_inf(rows), self._INFINITY, self._LARGEST)
        codes = tf.where(tf.math.is_nan(rows), self._NAN, tf.clip_by_value(codes, -limit, limit))
        columns = [codes, bitwise.right_shift(bits, 8), (bits & 0xFF) - 128]
        return tf.concat([tf.cast(column, tf.int8) for column in columns], axis=1)

    def decode(self, encoded: tf.Tensor) -> tf.Tensor:
        codes = tf.cast(encoded[:, :-2], tf.float32)
        high, low = (tf.cast(byte, tf.int32) for byte in (encoded[:, -2:-1], encoded[:, -1:]))
        scale = tf.bitcast(bitwise.left_shift(high * 256 + low + 128, 16), tf.float32)
        special = tf.where(codes == self._NAN, float("nan"), codes * float("inf"))
        return tf.where(tf.abs(codes) > self._LARGEST, special, codes * scale)


def _uniform_like(rows: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Noise in [0, 1), uniform over seeds. Far cheaper than a general random generator."""
    shape = tf.shape(rows)
    row, column = (tf.cast(tf.range(shape[axis]), tf.uint32) for axis in (0, 1))
    # Each row starts at a point of its own and walks on by the golden ratio.
    walk = mix(row + mix(seed))[:, None] + column * 0x9E3779B9
    return tf.cast(tf.bitcast(bitwise.right_shift(walk, 8), tf.int32), tf.float32) * 2.0**-24


def mix(value: tf.Tensor) -> tf.Tensor:
    """Scrambles a uint32."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        value = (value ^ bitwise.right_shift(value, 15)) * multiplier
    return value ^ bitwise.right_shift(value, 16)


class _Uncompressed:
    def __repr__(self) -> str:
        return "Compression.none"


class Compression:
    """The wire formats. Their names work too, as in `compression="fp16"`."""

    none: Any = _Uncompressed()
    """Sends gradients as they are. Half-precision ones are summed in float32."""
    fp16: Any = _HalfPrecision("fp16", tf.float16)
    """Half the bytes, with an error below 1e-3 at any magnitude."""
    bf16: Any = _HalfPrecision("bf16", tf.bfloat16)
    """Half the bytes, with an error below 8e-3."""
    int8: Any = _Int8("int8")
    """A quarter of the bytes, with rounding noise whose mean is zero."""


NAMES = ("none", "fp16", "bf16", "int8")


def parse_compression(compression: Any) -> Any:
    """Returns `Compression.none`, a codec, or an object with `compress` and `decompress`."""
    if compression is None:
        return Compression.none
    if isinstance(compression, str) and compression in NAMES:
        return getattr(Compression, compression)
    if isinstance(compression, Codec | _Uncompressed) or is_compressor(compression):
        return compression
    raise ValueError(
        f"compression={compression!r} is unknown. Use one of {', '.join(map(repr, NAMES))}, or "
        "a class with compress and decompress methods."
    )


def is_compressor(compression: Any) -> bool:
    """Whether this has the pair of methods that Horovod's compressors have."""
    return all(callable(getattr(compression, name, None)) for name in ("compress", "decompress"))


def compression_name(compression: Any) -> str:
    """A name that is the same on every rank."""
    if is_compressor(compression):
        return str(getattr(compression, "__name__", type(compression).__name__))
    return repr(compression)
