"""Measures how far the ranks' copies of variables are apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.monitors.drift import tolerance
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import label, local_copies
from hvdtape._ops.collectives.tensors import broadcast
from hvdtape._ops.collectives.variables import differs


class Difference(NamedTuple):
    variable: Variable
    size: float
    """The largest distance from the first rank's copy, over the largest value in that."""

    @property
    def is_rounding(self) -> bool:
        return self.size <= tolerance(self.variable)

    def __str__(self) -> str:
        return f"{label(self.variable)!r} by {self.size:.1e}"


def differing(workers: Communicator, variables: Sequence[Variable]) -> list[Variable]:
    """Collective. Those whose bits differ between ranks or replicas."""
    if not variables or (workers.is_alone and all(len(local_copies(v)) == 1 for v in variables)):
        return []
    return [v for v, odd in zip(variables, differs(workers, variables).numpy(), strict=True) if odd]


def differences(workers: Communicator, variables: Sequence[Variable]) -> list[Difference]:
    """Collective. Only those whose checksums differ are sent."""
    found = differing(workers, variables)
    sizes = [_distance(workers, local_copies(variable)) for variable in found]
    ranks = workers.exchange_json("differences", sizes) if found else [sizes]
    return [Difference(variable, max(own)) for variable, *own in zip(found, *ranks, strict=True)]


def _distance(workers: Communicator, copies: Sequence[tf.Variable]) -> float:
    first = copies[0].read_value()
    expected = np.asarray(broadcast(workers, first, 0), np.float64)
    values = np.array([copy.numpy() for copy in copies], np.float64)
    with np.errstate(all="ignore"):
        is_same = (values == expected) | (np.isnan(values) & np.isnan(expected))
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        sizes = np.where(is_same, 0, np.abs(values - expected) / largest)
    return float(np.nan_to_num(sizes.max(), nan=np.inf, posinf=np.inf))
