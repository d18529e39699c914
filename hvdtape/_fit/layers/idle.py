"""Keeps the filler batch of a rank whose data has ended out of its layers' variables."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from hvdtape._compat.variables import assign_locally, identity, unwrap
from hvdtape._fit.layers.aggregation import has_aggregation, layer_variables
from hvdtape._fit.state import ModelState
from hvdtape._ops.collectives.tensors import broadcast
from hvdtape._training.state.compare import differing


@contextlib.contextmanager
def without_idle_batches(state: ModelState, rank_counts: np.ndarray) -> Iterator[None]:
    """Wraps a step. If a variable was equal on all ranks, an idle rank takes its new value from one
    that had data. Otherwise it keeps its old value."""
    processes, variables = state.workers, []
    if state.processes and rank_counts.any() and not rank_counts.all():
        found = layer_variables(state.model, exempt=(keras.layers.BatchNormalization,))
        variables = [variable for variable in found if not has_aggregation(variable)]
    own = {identity(v): unwrap(v).read_value() for v in differing(processes, variables)}
    yield
    for variable in differing(processes, variables):
        if (value := own.get(identity(variable))) is None:
            leader = int(rank_counts.nonzero()[0][0])
            value = broadcast(processes, unwrap(variable).read_value(), leader)
        if not rank_counts[processes.rank]:
            assign_locally(variable, value)
