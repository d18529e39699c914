"""The interface of a codec, and the codec that does not compress."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from hvdtape._comm.payloads import BucketLayout, Terms
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.weights import Weight
from hvdtape._comm.wire import Wire, reducible
from hvdtape._compat.types import Variable
from hvdtape._native.ops import BLOCK, Encoding

# TensorFlow splits a vector with no copy if each part starts at a multiple of 64 bytes.
_ALIGNED_BYTES = 64


class Gradients(NamedTuple):
    """All the gradients that this member contributes to one reduction."""

    dense: Mapping[int, tf.Tensor]
    """The dense gradients, by their index in the call."""
    others: Sequence[tf.Tensor]
    """Gradients that travel in other ways. An overflow in them also makes an optimizer skip."""
    weight: Weight | None
    divisor: int
    weight_sum: tf.Tensor | None
    """If the user gave weights, the scalar by whose weighted mean the results are later divided."""


GroupReduce: TypeAlias = Callable[[Wire, Gradients], dict[int, tf.Tensor]]
"""Reduces dense gradients as a group. Those for which it returns nothing go into buckets."""
MakeCall: TypeAlias = Callable[["Codec", GroupReduce | None], list[tf.Tensor]]
"""Runs the collective call with the given codec and group reduction."""
Move: TypeAlias = Callable[[tf.Tensor], Pending[tf.Tensor]]
"""A collective that passes rows between the members, and leaves each as it is."""


class Codec(abc.ABC):
    """A wire format. Its state lives with the codec, because a tape is made anew for each step."""

    keeps_state = False
    can_be_joined = True
    """Whether a rank that has joined can take part in its calls."""
    reduces_to_owners = False
    """Whether `reduce_to_owners` gives the same sums as `reduce`, as sharded optimizer state
    needs."""

    def __init__(self, name: str, encoding: Encoding | None = None) -> None:
        """With an `encoding`, the native library encodes and reduces tensors in host memory."""
        self.name = name
        self.encoding = encoding

    def __repr__(self) -> str:
        """The name by which the ranks compare their codecs, so it must be the same on all."""
        return f"Compression.{self.name}"

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: MakeCall
    ) -> list[tf.Tensor]:
        """Lets a codec that keeps state choose how this step's call is made.

        `variables` are those of the dense gradients, or None if the call allows no state.
        """
        return reduce(self, None)

    @abc.abstractmethod
    def layout(self, dtype: tf.DType) -> BucketLayout | None:
        """Returns how tensors of this dtype are packed, or None to leave them uncompressed."""

    @abc.abstractmethod
    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        """Sums the members' weighted values, and divides. All must get the same bits."""

    def reduce_to_owners(self, wire: Wire, vector: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        """As `reduce`, but member i gets only the i-th of equal parts, each of whole blocks."""
        rows = tf.reshape(wire.weigh(vector, terms.weight), [-1, BLOCK])
        parts = tf.reshape(self.move(wire, rows, wire.alltoall), [wire.size, -1])
        return finished(divided(tf.reduce_sum(parts, 0), terms.divisor))

    @abc.abstractmethod
    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        """Encodes rows, such as a sparse gradient's, and decodes those that `send` returns."""


class Uncompressed(Codec):
    """Sends values as they are. It is the only codec for minima, maxima and products."""

    reduces_to_owners = True

    def layout(self, dtype: tf.DType) -> BucketLayout:
        summed = reducible(dtype)
        return BucketLayout(summed, _ALIGNED_BYTES // summed.size)

    def reduce(self, wire: Wire, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        return wire.allreduce(wire.weigh(values, terms.weight), terms.op, terms.divisor)

    def reduce_to_owners(self, wire: Wire, vector: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        total = wire.reducescatter(wire.weigh(vector, terms.weight))
        return total.then(functools.partial(divided, divisor=terms.divisor))

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        return send(rows).done()


def divided(total: tf.Tensor, divisor: int) -> tf.Tensor:
    if divisor == 1:
        return total
    return total // divisor if total.dtype.is_integer else total / divisor


UNCOMPRESSED = Uncompressed("none", "exact")
