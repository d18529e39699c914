"""Horovod's compressions. Its methods only cast; a collective uses the scaled `codec` instead."""

import tensorflow as tf

from hvdtape import _codecs


class Compressor:
    """What a compression of one's own derives from."""

    @staticmethod
    def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        """Returns what is to be sent, and what `decompress` needs."""
        return tensor, None

    @staticmethod
    def decompress(tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        return tensor


class NoneCompressor(Compressor):
    codec = _codecs.Compression.none


class FP16Compressor(Compressor):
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
    none = NoneCompressor
    fp16 = FP16Compressor
