"""Adasum (Maleki and others, arXiv 2006.02924): orthogonal gradients add, parallel ones average.

Two gradients of one tensor combine as (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b. Neighbouring
members are paired, then neighbouring pairs, and so on; an odd one waits for the next level. Each
member does that for one part of every tensor, so the bytes are those of a ring.
"""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.weights import Weight, weigh
from hvdtape._comm.wire import Wire, reducible
from hvdtape._compat.ops import Sum
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.parts import gather, scatter


def reduce_by_adasum(
    wire: Wire, tensors: Sequence[tf.Tensor], codec: Codec, weight: Weight | None
) -> list[tf.Tensor]:
    def in_parts(tensor: tf.Tensor) -> tf.Tensor:
        vector = tf.cast(tf.reshape(tensor, [-1]), reducible(tensor.dtype))
        length = -(-vector.shape[0] // wire.size)
        padding = length * wire.size - vector.shape[0]
        padded = tf.pad(weigh(vector, weight and weight.factor), [[0, padding]])
        return tf.reshape(padded, [wire.size, length])

    if not tensors:
        return []
    with wire.sending_early():
        parts = scatter(wire, codec, list(map(in_parts, tensors)))
        while parts[0].shape[0] > 1:
            products = wire.allreduce(tf.stack(list(map(_products, parts))), Sum).done()
            parts = list(map(_combine, parts, tf.unstack(products)))
        wholes = gather(wire, codec, parts)
    vectors = (tf.reshape(wire.confirm(whole), [-1]) for whole in wholes)
    return [
        tf.cast(tf.reshape(vector[: like.shape.num_elements()], like.shape), like.dtype)
        for vector, like in zip(vectors, tensors, strict=True)
    ]


def _pairs(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return rows[:-1:2], rows[1::2]


def _products(rows: tf.Tensor) -> tf.Tensor:
    """Returns a.b, a.a and b.b for each pair, in float64, where no float32's square overflows."""
    a, b = _pairs(tf.cast(rows, tf.float64))
    return tf.stack([tf.reduce_sum(terms, 1, keepdims=True) for terms in (a * b, a * a, b * b)])


def _combine(rows: tf.Tensor, products: tf.Tensor) -> tf.Tensor:
    factors = tf.cast(1 - tf.math.divide_no_nan(products[:1], 2 * products[1:]), rows.dtype)
    a, b = _pairs(rows)
    return tf.concat([factors[0] * a + factors[1] * b, rows[2 * a.shape[0] :]], 0)
