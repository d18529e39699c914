"""Horovod's compressions. Its methods only cast; a collective uses the scaled `codec` instead."""

import tensorflow as tf

from hvdtape._ops import codecs as _codecs


class Compressor:
    """The base of a compression of your own, which overrides both methods.

    Examples:
        >>> class Halved(hvd.compression.Compressor):
        ...     compress = staticmethod(lambda tensor: (tensor / 2, None))
        ...     decompress = staticmethod(lambda tensor, ctx: tensor * 2)
        >>> float(hvd.allreduce(float(hvd.rank()), compression=Halved))
        0.5
    """

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        """Returns what is to be sent, and what `decompress` needs."""
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        """Returns the reduced tensor in its first form."""
        return tensor


class NoneCompressor(Compressor):
    """`Compression.none`."""

    codec = _codecs.Compression.none


class FP16Compressor(Compressor):
    """`Compression.fp16`."""

    codec = _codecs.Compression.fp16

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        tensor = tf.convert_to_tensor(tensor)
        return tf.cast(
            tensor, tf.float16 if tensor.dtype.is_floating else tensor.dtype
        ), tensor.dtype

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        return tf.cast(tensor, ctx)


class Compression:
    """Holds `none` and `fp16`. In a collective, `fp16` is scaled, so that it cannot overflow.

    Examples:
        >>> float(hvd.allreduce(2.0**100, compression=hvd.Compression.fp16)) == 2.0**100
        True
    """

    none = NoneCompressor
    fp16 = FP16Compressor
