"""What a codec must offer, and the one that changes nothing."""

import abc
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from hvdtape._base.ops import ReduceOp, Sum
from hvdtape._base.types import Variable
from hvdtape._communicator.weights import Weight
from hvdtape._communicator.wire import Wire, reducible
from hvdtape._engines.protocol import MAX_COUNTED_BYTES
from hvdtape._native.ops import Encoding

# TensorFlow splits a vector with no copy if each part starts at a multiple of 64 bytes.
_ALIGNED_BYTES = 64


class Layout(NamedTuple):
    """How tensors are packed for a codec."""

    dtype: tf.DType
    alignment: int = 1
    """Each tensor starts at a multiple of this many values."""
    whole: bool = False
    """Whether each tensor needs a bucket to itself, and in one piece."""
    max_bytes: int = MAX_COUNTED_BYTES
    """A larger tensor is cut into pieces."""


class Payload(NamedTuple):
    """One bucket of this member's values."""

    vector: tf.Tensor
    shape: tf.TensorShape | tf.Tensor
    """That of its tensor, with a `whole` layout."""
    number: int
    """Its place in the call."""
    op: ReduceOp
    weight: Weight | None
    divisor: int


class Gradients(NamedTuple):
    """All that this member adds to one sum."""

    dense: Mapping[int, tf.Tensor]
    """By their place in the call."""
    others: Sequence[tf.Tensor]
    """Floats that travel in other ways. An overflow among them makes an optimizer skip too."""
    weight: Weight | None
    divisor: int
    weight_sum: tf.Tensor | None
    """If the user gave weights, results are later divided by the weighted mean of this scalar."""


Joint: TypeAlias = Callable[[Wire, Gradients], dict[int, tf.Tensor]]
"""Sums dense gradients all at once. Those for which it returns nothing go into buckets."""
Reduce: TypeAlias = Callable[["Codec", Joint | None], list[tf.Tensor]]
"""Makes the call, with this codec."""
Transfer: TypeAlias = Generator[None, None, tf.Tensor]
"""Yields after each message, so that other buckets can go on meanwhile. Returns the result."""
Move: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
"""A collective that passes rows between the members, and leaves each as it is."""


class Codec(abc.ABC):
    """Any state lives in the object, because a tape is made anew for each step."""

    keeps_state = False
    can_be_joined = True
    """Whether a rank that has joined can take part in its calls."""
    reduces_to_owners = False

    def __init__(self, name: str, encoding: Encoding | None = None) -> None:
        """With an `encoding`, the native library does its work for tensors in host memory."""
        self.name = name
        self.encoding = encoding

    def __repr__(self) -> str:
        """The same on every rank."""
        return f"Compression.{self.name}"

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: Reduce
    ) -> list[tf.Tensor]:
        """Lets a codec that keeps state choose how this step's call is made.

        `variables` are those of the dense gradients, or None if the call allows no state.
        """
        return reduce(self, None)

    @abc.abstractmethod
    def layout(self, dtype: tf.DType) -> Layout | None:
        """None leaves tensors of this dtype uncompressed."""

    @abc.abstractmethod
    def reduce(self, wire: Wire, payload: Payload) -> Transfer:
        """Sums the members' weighted vectors, and divides. All must get the same bits."""

    def reduce_to_owners(self, wire: Wire, payload: Payload) -> tf.Tensor:
        """As `reduce`, but member i gets only the i-th of equal parts, which are whole blocks."""
        raise NotImplementedError

    @abc.abstractmethod
    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        """Encodes rows, such as a sparse gradient's, and decodes those that `send` returns."""


class Uncompressed(Codec):
    """It alone also takes minima, maxima and products."""

    reduces_to_owners = True

    def layout(self, dtype: tf.DType) -> Layout:
        summed = reducible(dtype)
        return Layout(summed, _ALIGNED_BYTES // summed.size)

    def reduce(self, wire: Wire, payload: Payload) -> Transfer:
        if payload.op is Sum:
            total = wire.allreduce(wire.weigh(payload.vector, payload.weight), Sum, payload.divisor)
        else:
            total = wire.allreduce(payload.vector, payload.op)
        yield
        return total

    def reduce_to_owners(self, wire: Wire, payload: Payload) -> tf.Tensor:
        total = wire.reducescatter(wire.weigh(payload.vector, payload.weight))
        return total if payload.divisor == 1 else total / payload.divisor

    def move(self, wire: Wire, rows: tf.Tensor, send: Move) -> tf.Tensor:
        return send(rows)


UNCOMPRESSED = Uncompressed("none", "exact")
