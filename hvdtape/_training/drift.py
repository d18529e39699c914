"""Warns if the ranks' weights still differ after the first few updates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtape import _compat
from hvdtape._collectives.variables import differing
from hvdtape._log import logger
from hvdtape._runtime import world
from hvdtape._runtime.groups import Group, once_per_process
from hvdtape._runtime.uncompiled import outside_xla

_CHECKED_UPDATE = 10  # Not the first: Horovod scripts broadcast only after it.


class DriftCheck:
    def __init__(self) -> None:
        self.enabled = True
        self._updates: tf.Variable | None = None

    def after_update(self, variables: Sequence[Any]) -> None:
        group = world.process_group()
        if self.enabled and group and variables:
            once_per_process(lambda: self._count(group, variables))

    def _count(self, group: Group, variables: Sequence[Any]) -> None:
        if self._updates is None:
            self._updates = _compat.host_variable(np.int64(0))

        def compare() -> tf.Tensor:
            warned = tf.py_function(_warn, [differing(group, variables)], tf.bool)
            return tf.reshape(warned, [])

        with outside_xla(), tf.device("/CPU:0"):
            due = self._updates.assign_add(1) == _CHECKED_UPDATE
            tf.cond(due, compare, lambda: tf.constant(False))


@tf.autograph.experimental.do_not_convert
def _warn(differences: tf.Tensor) -> bool:
    names = differences.numpy().decode()
    if names and world.rank() == 0:
        logger.warning(
            "After %d updates these variables differ between ranks: %s. Call "
            "hvd.broadcast_variables on the model's and the optimizer's variables.",
            _CHECKED_UPDATE,
            names,
        )
    return bool(names)
