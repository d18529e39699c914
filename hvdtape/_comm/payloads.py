"""What a member adds to a reduction, and what a wire must know of the codec that carries it."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import tensorflow as tf

from hvdtape._comm.engines.protocol import MAX_COUNTED_BYTES
from hvdtape._comm.pending import Pending
from hvdtape._comm.weights import Weight
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._native.ops import Encoding

if TYPE_CHECKING:
    from hvdtape._comm.wire import Wire


class BucketLayout(NamedTuple):
    """How tensors are packed for a codec."""

    dtype: tf.DType
    alignment: int = 1
    """Each tensor starts at a multiple of this many values."""
    whole: bool = False
    """Whether each tensor travels alone, and in its own shape. Otherwise a bucket is a vector."""
    max_bytes: int = MAX_COUNTED_BYTES
    """A larger tensor is cut into pieces."""


class Terms(NamedTuple):
    """How the members' values are combined."""

    op: ReduceOp = Sum
    weight: Weight | None = None
    divisor: int = 1
    number: int = 0
    """The bucket's place in its call, which gives it rounding noise of its own."""
    sizes: tuple[int, ...] = ()
    """The values of each tensor in the bucket, so that the padding need not be sent."""

    @property
    def factor(self) -> tf.Tensor:
        return self.weight.factor if self.weight else tf.constant(1.0)


class Format(Protocol):
    """A codec. A backend that knows its `encoding` may do its work natively."""

    encoding: Encoding | None

    def reduce(self, wire: "Wire", values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]: ...

    def reduce_to_owners(
        self, wire: "Wire", vector: tf.Tensor, terms: Terms
    ) -> Pending[tf.Tensor]: ...
