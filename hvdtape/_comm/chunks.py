"""Splits what is too large into messages that an engine can count."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._comm.engines.protocol import MAX_COUNTED_BYTES, Engine
from hvdtape._compat.placement import HOST


def cut(length: int, item_bytes: int, max_bytes: int = MAX_COUNTED_BYTES) -> list[slice]:
    """Splits a length that is known at trace time into slices of at most `max_bytes`."""
    step = max_bytes // item_bytes
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def allgather(engine: Engine, tensor: tf.Tensor, key: str, incoming: tf.Tensor) -> tf.Tensor:
    """Gathers rows whose number is known only at run time. `incoming` has each member's count."""
    flat = _flatten(tensor)
    with tf.device(HOST):
        longest = tf.reduce_max(incoming)

    def send(part: slice | None) -> tf.Tensor:
        return engine.allgather(flat if part is None else flat[part], key)

    return _in_pieces(engine, tensor, incoming, longest, send)


def alltoall(
    engine: Engine,
    tensor: tf.Tensor,
    key: str,
    outgoing: tf.Tensor,
    incoming: tf.Tensor,
    longest: tf.Tensor,
) -> tf.Tensor:
    """Exchanges rows. `outgoing` and `incoming` count them, and `longest` is the most that any
    member sends to any other."""
    flat, width = _flatten(tensor), _width(tensor)
    with tf.device(HOST):
        lengths = outgoing * width

    def send(part: slice | None) -> tf.Tensor:
        if part is None:
            return engine.alltoall(flat, key, lengths)
        parts = [whole[part] for whole in tf.split(flat, lengths, num=engine.size)]
        return engine.alltoall(tf.concat(parts, 0), key, _within(lengths, part))

    return _in_pieces(engine, tensor, incoming, longest, send)


def _in_pieces(
    engine: Engine,
    like: tf.Tensor,
    incoming: tf.Tensor,
    longest: tf.Tensor,
    send: Callable[[slice | None], tf.Tensor],
) -> tf.Tensor:
    """Calls `send` once, or once for each slice of the values if they are too many for the
    engine."""
    shape = tf.shape(like, tf.int64)
    with tf.device(HOST):
        result_shape = tf.concat([tf.reduce_sum(incoming, keepdims=True), shape[1:]], 0)
    if not engine.max_bytes:
        return tf.reshape(send(None), result_shape)
    step, width = engine.max_bytes // engine.size // like.dtype.size, _width(like)
    with tf.device(HOST):
        lengths, rounds = incoming * width, tf.cast(-(-longest * width // step), tf.int32)
        fits = rounds <= 1

    def send_one(index: tf.Tensor, found: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        start = tf.cast(index, tf.int64) * step
        part = slice(start, start + step)
        pieces = tf.split(send(part), _within(lengths, part), num=engine.size)
        for source, piece in enumerate(pieces):
            found = found.write(source * rounds + index, piece)
        return index + 1, found

    def send_many() -> tf.Tensor:
        empty = tf.TensorArray(
            like.dtype, engine.size * rounds, infer_shape=False, element_shape=[None]
        )
        _, found = tf.while_loop(
            lambda index, _: index < rounds, send_one, [0, empty], parallel_iterations=1
        )
        return found.concat()

    return tf.reshape(tf.cond(fits, lambda: send(None), send_many), result_shape)


def _within(lengths: tf.Tensor, part: slice) -> tf.Tensor:
    with tf.device(HOST):
        return tf.clip_by_value(lengths, part.start, part.stop) - part.start


def _flatten(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, tf.constant([-1], tf.int64))


def _width(tensor: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(tensor, tf.int64)
    with tf.device(HOST):
        return tf.reduce_prod(shape[1:])
