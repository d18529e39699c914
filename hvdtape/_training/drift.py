"""Warns if the ranks' weights still differ after the first few updates."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._collectives.variables import checksums, differing
from hvdtape._log import logger
from hvdtape._placement import on_host
from hvdtape._runtime.host import HostVariable
from hvdtape._runtime.processes import ProcessCommunicator
from hvdtape._types import Variable
from hvdtape._variables import local_copies

_CHECKED_UPDATES = 10  # Not one: Horovod scripts broadcast only after the first.
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


class DriftCheck:
    """It reads the weights once, as an update begins. In all other steps it touches no device."""

    def __init__(self, processes: ProcessCommunicator) -> None:
        self.processes = processes
        self._updates = HostVariable(np.array(0, np.int64))
        self._checksums: tf.Tensor | None = None

    def before_update(self, variables: Sequence[Variable]) -> list[tf.Tensor]:
        """Returns what the update must wait for."""
        return self.processes.as_member(functools.partial(self._count, variables))

    def _count(self, variables: Sequence[Variable]) -> list[tf.Tensor]:
        read: Callable[[], None] = functools.partial(self._read, variables)
        compare: Callable[[], None] = functools.partial(self._compare, variables)
        if tf.executing_eagerly():
            if (updates := self._updates.read()) <= _CHECKED_UPDATES:
                self._updates.write(updates + 1)
            if updates == _CHECKED_UPDATES:
                read()
                compare()
            return []
        with on_host():
            with tf.control_dependencies(_earlier_writes(variables)):
                due = self._updates.in_graph.assign_add(1) == _CHECKED_UPDATES + 1
            # Two ops, because only the second must wait for the step's collectives.
            has_read = self.processes.background.run_if(due, read)
            self.processes.between_calls(due, compare)
        return [has_read]

    def _read(self, variables: Sequence[Variable]) -> None:
        self._checksums = checksums(variables)

    def _compare(self, variables: Sequence[Variable]) -> None:
        names = differing(self.processes, variables, self._checksums).numpy().decode()
        if names and self.processes.rank == 0:
            logger.warning(
                "After %d updates these variables differ between ranks: %s. Call "
                "hvd.broadcast_variables on the model's and the optimizer's variables.",
                _CHECKED_UPDATES,
                names,
            )


def _earlier_writes(variables: Sequence[Variable]) -> list[tf.Operation]:
    """A graph may hold several updates, and the check must not read in the middle of one."""
    graph = tf.compat.v1.get_default_graph()
    handles = (graph.capture(copy.handle) for v in variables for copy in local_copies(v))
    return [op for handle in handles for op in handle.consumers() if op.type not in _READS]
