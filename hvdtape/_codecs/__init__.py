"""Wire formats for gradients. Each is one object, which says how its buckets travel."""

from typing import TypeAlias

import tensorflow as tf

from hvdtape._codecs.codec import Codec, Uncompressed
from hvdtape._codecs.compressor import Compressor, CompressorCodec
from hvdtape._codecs.half import HalfPrecision
from hvdtape._codecs.int8 import Int8

CompressionLike: TypeAlias = Codec | Compressor | str | None


class Compression:
    """The wire formats. Their names work too, as in `compression="fp16"`."""

    none = Uncompressed("none")
    """Sends gradients as they are. Half-precision ones are summed in float32."""
    fp16 = HalfPrecision("fp16", tf.float16)
    """Half the bytes, with an error below 1e-3 at any magnitude."""
    bf16 = HalfPrecision("bf16", tf.bfloat16)
    """Half the bytes, with an error below 8e-3."""
    int8 = Int8("int8")
    """A quarter of the bytes, with rounding noise whose mean is zero."""


NAMES = tuple(name for name, value in vars(Compression).items() if isinstance(value, Codec))


def parse_compression(compression: CompressionLike) -> Codec:
    if compression is None:
        return Compression.none
    if isinstance(compression, Codec):
        return compression
    if isinstance(compression, type) and isinstance(own := vars(compression).get("codec"), Codec):
        return own  # One of Horovod's classes. A subclass has its own methods in mind.
    if isinstance(compression, Compressor):
        return CompressorCodec(compression)
    if isinstance(compression, str) and compression in NAMES:
        return getattr(Compression, compression)
    raise ValueError(
        f"compression={compression!r} is unknown. Use one of {', '.join(map(repr, NAMES))}, or "
        "a class with compress and decompress methods."
    )
