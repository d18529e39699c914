"""Warns once when training has put inf or NaN into the weights.

Such a value stays there, so it is enough to look now and then, and a step pays nothing.
"""

import time
import weakref
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._compat.log import logger
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import label, local_copies

_REST_PER_SECOND_OF_WORK = 200


class FiniteCheck:
    def __init__(self) -> None:
        self._variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
        self._next_look = self._last_took = 0.0
        self._warned = False

    def watch(self, variables: Sequence[Variable]) -> None:
        if any(id(variable) not in self._variables for variable in variables):
            self._variables.update({id(variable): variable for variable in variables})

    def poll(self) -> None:
        """Checks host variables, from the watchdog. Reading a device could block behind a
        collective."""
        began = time.monotonic()
        if began >= self._next_look:
            self._look(host_only=True)
            took = time.monotonic() - began
            # One check may have waited long for a lock, so the pause goes by the faster of two.
            self._next_look = began + min(took, self._last_took) * _REST_PER_SECOND_OF_WORK
            self._last_took = took

    def look_everywhere(self) -> None:
        """Checks all variables. The main thread calls this when no step is under way."""
        self._look(host_only=False)

    def _look(self, host_only: bool) -> None:
        for reference in () if self._warned else self._variables.valuerefs():
            if (variable := reference()) is None:
                continue
            copy = local_copies(variable)[0]
            if (copy.device.endswith("CPU:0") or not host_only) and not _is_finite(copy):
                self._warned = True
                logger.warning(
                    "%r holds inf or NaN. A non-finite gradient on one rank reaches all of them, "
                    "so every rank has these values. Use a LossScaleOptimizer to skip such steps, "
                    "or check the data and the learning rate.",
                    label(variable),
                )
                return


def _is_finite(variable: tf.Variable) -> bool:
    if not variable.dtype.is_floating:
        return True
    try:
        with tf.device(variable.device):
            # Read first: an op given the variable itself would hold the GIL while XLA locks that.
            return bool(tf.reduce_all(tf.math.is_finite(variable.read_value())))
    # A trace has created the variable, but not yet initialized it.
    except tf.errors.FailedPreconditionError:
        return True
