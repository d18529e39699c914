"""Evens out what each rank holds for later steps, so that any one copy can be saved or sent."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtape._codecs.state import RESIDUAL, newest_states
from hvdtape._ops import Average, Max
from hvdtape._reduction.options import Options
from hvdtape._reduction.reducer import reduce_tensors
from hvdtape._runtime.communicator import Communicator, Route
from hvdtape._runtime.weights import Weight
from hvdtape._training.accumulate import Window
from hvdtape._types import Variable
from hvdtape._variables import assign_locally, identity, is_overwritten, local_copies


def settle_window(
    hosts: Communicator | None,
    window: Window,
    variables: Sequence[Variable],
    weight: Weight | None = None,
) -> None:
    """Gives every replica the mean of the sums for these variables, which keeps their total."""
    totals = [(window.sums[identity(v)], is_overwritten(v)) for v in variables]
    for total, is_maximum in [*totals, (window.tally, False)]:
        op, combine = (Max, tf.reduce_max) if is_maximum else (Average, tf.reduce_mean)
        local = combine(tf.stack(local_copies(total)), axis=0)
        (settled,) = reduce_tensors(Route(hosts=hosts), [local], Options(op), weight)
        assign_locally(total, settled)


def settle_residuals(hosts: Communicator | None, variables: Sequence[Variable]) -> None:
    """Does the same for what a codec has yet to send."""
    residuals = [state.parts[RESIDUAL] for state in newest_states(variables).values()]
    values = [residual.read_value() for residual in residuals]
    means = reduce_tensors(Route(hosts=hosts), values, Options(Average))
    for residual, mean in zip(residuals, means, strict=True):
        residual.assign(mean)
