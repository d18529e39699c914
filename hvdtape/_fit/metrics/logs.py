"""Turns the replicas' metric state and plain return values into the logs of the whole job."""

import itertools
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call, without_numbers
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.notes import of_arrays
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat.types import Json, Nest
from hvdtape._compat.variables import local_copies
from hvdtape._fit.metrics.sources import MetricSources, metric_logs, metric_variables
from hvdtape._fit.metrics.states import describe, hold_totals, replicas_of, total_states
from hvdtape._fit.metrics.values import merge

METHODS = ("auto", "sum", "mean", "first", "concat")


def parse_method(method: object) -> str:
    if method not in METHODS:
        raise ValueError(
            f"distribute_reduction_method={method!r} is unknown. Use one of "
            f"{', '.join(map(repr, METHODS))}."
        )
    return str(method)


def to_json(logs: Nest) -> dict[str, Json]:
    return {key: np.asarray(value).tolist() for key, value in dict(logs).items()}


def combine(
    model: keras.Model,
    workers: Communicator,
    sources: MetricSources,
    whole: set[int],
    logs: Sequence[Nest],
    counts: Sequence[int],
    *,
    position: int,
    method: str,
    keep_state: bool,
) -> Nest:
    """The job's logs, from one message.

    Args:
        whole: The ids of the variables that have seen all ranks' rows.
        logs: What each local replica's last step returned.
        counts: The number of samples in those steps.
        position: That step's number. Plain values come from the ranks that got furthest.
        keep_state: Whether the metrics should hold the job's state from now on.
    """
    variables = metric_variables(model)
    states = [np.stack([copy.numpy() for copy in local_copies(v)]) for v in variables]
    flat = [tf.nest.flatten(replica_logs) for replica_logs in logs]
    values = [np.asarray(value) for replica in flat for value in replica if value is not None]
    own = [np.array([position, *counts]), *states, *values]
    names = tuple(f"{np.dtype(state.dtype).name}{list(state.shape[1:])}" for state in states)
    keys = (
        ", ".join(without_numbers(str(key)) for key in sorted(logs[0]))
        if isinstance(logs[0], dict)
        else ""
    )
    call = Call(
        "logs",
        (
            ("metrics", describe(model.metrics)),
            ("values", str(len(values) // len(logs))),
            ("keys", keys),
        ),
        names,
        labels=tuple(v.path for v in variables),
    )
    note = of_arrays(own)
    stacks = workers.exchange(call, note).stacks()
    copies = {id(v): replicas_of(stacks, 1 + index) for index, v in enumerate(variables)}
    copies = {key: found[:1] if key in whole else found for key, found in copies.items()}
    totals = total_states(model.metrics, copies)
    if keep_state and isinstance(workers, ProcessCommunicator):
        hold_totals(model.metrics, totals)

    width, by_process = len(values) // len(logs), isinstance(workers, ProcessCommunicator)
    places = itertools.count(1 + len(states))
    slices = tf.nest.map_structure(
        lambda value: None if value is None else slice(next(places), None, width), logs[0]
    )

    def merged(replicas: slice | None) -> tf.Tensor | None:
        return replicas and merge(stacks, replicas, method, by_process)

    if not isinstance(slices, dict):
        return tf.nest.map_structure(merged, slices)
    exact = metric_logs(model, sources, totals)
    return {
        key: _as_python(exact[key] if key in exact else tf.nest.map_structure(merged, found))
        for key, found in slices.items()
    }


def _as_python(value: Nest) -> Nest:
    is_number = tf.is_tensor(value) and value.shape.rank == 0 and value.dtype != tf.string
    return float(value) if is_number else value


def running_logs(logs: Sequence[Nest], sources: MetricSources, method: str) -> Nest:
    """Returns this process's own logs, for a progress bar. That needs no message and no wait."""
    if len(logs) == 1 or method not in ("auto", "sum") or not isinstance(logs[0], dict):
        return logs[0]
    return {
        key: sum(replica[key] for replica in logs)
        if key not in sources.by_key and getattr(value, "shape", None) == ()
        else value
        for key, value in logs[0].items()
    }
