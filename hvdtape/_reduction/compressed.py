"""The compressed allreduce.

Each member gets one part of every member's encoded bucket, sums it in float32, encodes the sum
and sends it to all. So values are rounded twice, however many members there are; the bytes per
member are those of a ring; and all decode the same bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdtape._compression import Codec, mix
from hvdtape._runtime.ledger import ledger
from hvdtape._runtime.uncompiled import outside_xla, will_be_split
from hvdtape._runtime.wire import Wire

BLOCK = 256
"""How many values share a scale."""


def rounding_seed(wire: Wire) -> tf.Tensor:
    """Differs between members, and from one call to the next."""
    with outside_xla():
        calls = (
            ledger.read().finished if tf.executing_eagerly() else ledger.read_in_graph("finished")
        )
        return mix(tf.cast(calls, tf.uint32) * wire.size + tf.cast(wire.engine.rank, tf.uint32))


def scatter(wire: Wire, codec: Codec, vector: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The first half: returns every member's encoding of this member's part."""
    return wire.alltoall(_compiled(_encode, codec, wire.size)(vector, seed))


def gather(wire: Wire, codec: Codec, parts: tf.Tensor, seed: tf.Tensor, divisor: int) -> tf.Tensor:
    """The second half: returns the encoding of the whole sum."""
    total = _compiled(_sum, codec, wire.size, divisor)(parts, seed)
    return wire.allgather(total, rows=parts.shape[0])


def decode(codec: Codec, encoded: tf.Tensor, size: int) -> tf.Tensor:
    return _compiled(_decode, codec, size)(encoded)


def _encode(codec: Codec, members: int, vector: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    size = tf.size(vector) if vector.shape[0] is None else vector.shape[0]
    padded = tf.pad(vector, [[0, -size % (members * BLOCK)]])
    return codec.encode(tf.reshape(padded, [-1, BLOCK]), seed)


def _sum(codec: Codec, members: int, divisor: int, parts: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    if members <= 8:  # On a CPU, XLA adds a few terms much faster than it reduces an axis.
        total = tf.add_n([codec.decode(part) for part in tf.split(parts, members)])
    else:
        total = tf.reduce_sum(tf.reshape(codec.decode(parts), [members, -1, BLOCK]), axis=0)
    return codec.encode(total / divisor, ~seed)


def _decode(codec: Codec, size: int, encoded: tf.Tensor) -> tf.Tensor:
    return tf.reshape(codec.decode(encoded), [-1])[:size]


def _compiled(stage: Callable[..., tf.Tensor], *constants: Any) -> Callable[..., tf.Tensor]:
    if will_be_split():  # It is compiled with the code around it.
        return functools.partial(stage, *constants)

    def call(*tensors: tf.Tensor) -> tf.Tensor:
        specs = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        return _trace(stage, constants, specs)(*tensors)

    return call


@functools.lru_cache(maxsize=1024)
def _trace(stage: Callable[..., tf.Tensor], constants: Any, specs: Any) -> Any:
    function = tf.function(
        lambda *tensors: stage(*constants, *tensors), jit_compile=True, autograph=False
    )
    with tf.init_scope():
        return function.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs))


def allreduce_any_size(wire: Wire, codec: Codec, vector: tf.Tensor, divisor: int) -> tf.Tensor:
    """The same steps without XLA, for a vector whose size is known only at run time."""
    seed = rounding_seed(wire)
    parts = wire.alltoall(_encode(codec, wire.size, tf.cast(vector, tf.float32), seed))
    total = wire.allgather(_sum(codec, wire.size, divisor, parts, seed))
    return tf.cast(_decode(codec, tf.size(vector), total), vector.dtype)
