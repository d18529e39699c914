"""Wire formats for gradients. Each is one object, which says how its buckets travel."""

from typing import TypeAlias

import tensorflow as tf

from hvdtape._compat.numbers import whole_number
from hvdtape._ops.codecs.codec import UNCOMPRESSED, Codec
from hvdtape._ops.codecs.compressor import Compressor, CompressorCodec
from hvdtape._ops.codecs.half import HalfPrecision
from hvdtape._ops.codecs.int8 import Int8
from hvdtape._ops.codecs.powersgd import PowerSGD

CompressionLike: TypeAlias = Codec | Compressor | str | None


class Compression:
    """The formats in which gradients travel. Their names work too, as in `compression="fp16"`.

    Examples:
        >>> float(hvd.allreduce(2.0**100, compression=hvd.Compression.fp16)) == 2.0**100
        True
    """

    none = UNCOMPRESSED
    """Sends gradients as they are. Half-precision ones are summed in float32."""
    fp16 = HalfPrecision("fp16", tf.float16, "fp16")
    """Half the bytes, with an error below 1e-3 at any magnitude; on NCCL, 1e-4 for each rank."""
    bf16 = HalfPrecision("bf16", tf.bfloat16, "bf16")
    """Half the bytes, with an error below 8e-3."""
    int8 = Int8("int8", "int8")
    """A quarter of the bytes, with rounding noise whose mean is zero."""

    @staticmethod
    def powersgd(rank: int = 4, start_step: int = 100) -> Codec:
        """Sends each matrix as two thin factors, and what those miss in later steps. It is lossy.

        The object holds the state, so make it once, and pass it to the tape of every step.

        Args:
            rank: How many columns each factor has. More lose less, and send more.
            start_step: How many reductions at the start are not compressed.

        Returns:
            What to pass as `compression` to the tape, the hook or `distribute`.

        Examples:
            >>> codec = hvd.Compression.powersgd(rank=1, start_step=0)
            >>> w, before = tf.Variable(tf.zeros([100, 100])), hvd.stats().bytes_sent
            >>> with hvd.DistributedGradientTape(compression=codec) as tape:
            ...     loss = tf.reduce_sum(w)
            >>> np.allclose(tape.gradient(loss, w), 1), hvd.stats().bytes_sent - before < 1000
            (True, True)
        """
        return PowerSGD(whole_number("rank", rank), whole_number("start_step", start_step, least=0))


BY_NAME: dict[str, Codec] = {
    **{name: value for name, value in vars(Compression).items() if isinstance(value, Codec)},
    "powersgd": Compression.powersgd(),
}
NAMES = tuple(BY_NAME)


def parse_compression(compression: CompressionLike) -> Codec:
    if compression is None:
        return Compression.none
    if isinstance(compression, Codec):
        return compression
    if isinstance(compression, type) and isinstance(own := vars(compression).get("codec"), Codec):
        # One of Horovod's classes. A subclass may override its methods, so is not matched.
        return own
    if isinstance(compression, Compressor):
        return CompressorCodec(compression)
    if isinstance(compression, str) and compression in NAMES:
        return BY_NAME[compression]
    raise ValueError(
        f"compression={compression!r} is unknown. Use one of {', '.join(map(repr, NAMES))}, or "
        "a class with compress and decompress methods."
    )
