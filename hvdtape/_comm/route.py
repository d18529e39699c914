"""The route of a collective, from a strategy's replica to the job's workers."""

import math
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.sample_weights import Purpose, SampleWeights
from hvdtape._comm.weights import Weight
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._compat.placement import HOST, on_host, outside_xla


class Route(NamedTuple):
    """The communicators that a collective must cross."""

    workers: Communicator
    """The processes that train together, whether a launcher or a strategy joined them."""
    replicas: Communicator | None = None
    """The replicas of a strategy, if it has several."""
    sample_weights: SampleWeights | None = None
    """The weight of each member's batch. If None, all members count alike, even in `fit`."""

    @property
    def hops(self) -> list[Communicator]:
        """The communicators that have several members, innermost first."""
        return [hop for hop in (self.replicas, self.workers) if hop and not hop.is_alone]

    @property
    def size(self) -> int:
        return math.prod(hop.size for hop in self.hops)

    def weight(self, op: Purpose) -> Weight | None:
        """How much the caller's batch counts, when `op` reduces values made from it."""
        return self.sample_weights.read(op) if self.sample_weights else None

    def counted_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor's rows, or none of them on a member that is running a filler batch."""
        if self.sample_weights is None:
            return tensor
        self.sample_weights.gathers += 1
        with on_host():
            if (active := self.sample_weights.read(Sum, HOST)) is None:
                return tensor
            end = tf.cast(active.factor, tf.int64) * (tf.int64.max // 2)
        with outside_xla():
            return tensor[:end]

    def gradient_weight(self, op: ReduceOp | None) -> Weight | None:
        """As `weight`, but also records the op, so that `fit` knows how the step reduces
        gradients."""
        if self.sample_weights:
            self.sample_weights.gradient_reductions[op] += 1
        return self.weight(op)
