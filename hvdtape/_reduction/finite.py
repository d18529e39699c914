"""Warns once when training has put inf or NaN into the weights.

Such a value stays there, so the watchdog can look now and then, and a step pays nothing.
"""

import time
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtape._log import logger
from hvdtape._runtime import world
from hvdtape._variables import label, local_copies

_REST_PER_SECOND_OF_WORK = 200


class _Inspector:
    def __init__(self) -> None:
        self.variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._next_look = 0.0
        self._warned = False

    def look(self, last: bool) -> None:
        began = time.monotonic()
        if self._warned or (began < self._next_look and not last):
            return
        for reference in self.variables.valuerefs():
            variable = reference()
            if variable is not None and not _is_finite(local_copies(variable)[0]):
                self._warned = True
                logger.warning(
                    "%r holds inf or NaN. A non-finite gradient on one rank reaches all of them, "
                    "so every rank has these values. Use a LossScaleOptimizer to skip such steps, "
                    "or check the data and the learning rate.",
                    label(variable),
                )
                return
        self._next_look = began + (time.monotonic() - began) * _REST_PER_SECOND_OF_WORK


def _is_finite(variable: tf.Variable) -> bool:
    try:
        return not variable.dtype.is_floating or bool(tf.reduce_all(tf.math.is_finite(variable)))
    except tf.errors.FailedPreconditionError:  # A trace has made it, and has yet to fill it.
        return True


_inspector = _Inspector()


def watch(variables: Sequence[Any]) -> None:
    if world.is_initialized() and world.rank() == 0:
        if any(id(variable) not in _inspector.variables for variable in variables):
            _inspector.variables.update({id(variable): variable for variable in variables})
        world.poll_in_background(_inspector.look)
