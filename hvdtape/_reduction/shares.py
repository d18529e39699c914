"""How much this replica's batch counts, while `fit` traces or runs a step.

The tape and the hook are called by the user's own step, so the share cannot be passed to them.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sized

import tensorflow as tf

from hvdtape._ops import Average, ReduceOp, Sum


@dataclasses.dataclass(frozen=True)
class Share:
    variable: tf.Variable
    """The samples of this replica, and those of its rank, each over their mean. Zero if idle."""
    loss_is_sum: bool
    compiled_loss_calls: Sized
    """Keras's loss is a mean over the replica. A user's own is taken to be over the rank."""
    compiled_loss_divisor: int
    """What Keras's loss must still be divided by, for the replicas' sum to be their mean."""


_current: Share | None = None


@contextlib.contextmanager
def sharing(share: Share) -> Iterator[None]:
    global _current
    previous, _current = _current, share
    try:
        yield
    finally:
        _current = previous


def current_weight(op: ReduceOp | None = None) -> tf.Tensor | None:
    """The factor for local values that `op` will reduce, or None outside `fit`."""
    if _current is None:
        return None
    of_replica, of_rank = tf.unstack(tf.convert_to_tensor(_current.variable))
    if op is Sum or _current.loss_is_sum:
        return tf.sign(of_replica)
    if op is Average:
        return of_replica
    return of_replica / _current.compiled_loss_divisor if _current.compiled_loss_calls else of_rank
