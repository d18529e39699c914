"""Turns the replicas' metric state and plain return values into the logs of the whole job."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group, ProcessGroup
from hvdtape._variables import local_copies

METHODS = ("auto", "sum", "mean", "first", "concat")


def parse_method(method: Any) -> str:
    if method not in METHODS:
        raise ValueError(
            f"distribute_reduction_method={method!r} is unknown. Use one of "
            f"{', '.join(map(repr, METHODS))}."
        )
    return str(method)


def metric_variables(model: Any) -> list[Any]:
    found = {id(v): v for metric in model.metrics for v in metric.variables}
    return list(found.values())


def _named_results(metric: Any, result: Any) -> dict[str, Any]:
    return result if isinstance(result, dict) else {metric.name: result}


class MetricSources:
    """Knows which of a step's logs are a metric's result, whatever key the step gave them."""

    def __init__(self) -> None:
        self.by_key: dict[str, tuple[Any, str]] = {}

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[Callable[[Any], None]]:
        """Yields a function to call with the step's logs."""
        seen: dict[int, tuple[Any, str, Any]] = {}
        metrics = {id(metric): metric for metric in model.metrics}.values()

        def watch(metric: Any) -> Callable[[], Any]:
            def result() -> Any:
                values = type(metric).result(metric)
                for name, value in _named_results(metric, values).items():
                    seen[id(value)] = (metric, name, value)  # Kept, so that its id stays its own.
                return values

            return tf.autograph.experimental.do_not_convert(result)

        def note(logs: Any) -> None:
            items = logs.items() if isinstance(logs, dict) else ()
            self.by_key.update({key: seen[id(v)][:2] for key, v in items if id(v) in seen})

        for metric in metrics:
            metric.result = watch(metric)
        try:
            yield tf.autograph.experimental.do_not_convert(note)
        finally:
            for metric in metrics:
                del metric.result


def combine(
    model: Any,
    group: Group | None,
    sources: MetricSources,
    logs: Sequence[Any],
    counts: Sequence[int],
    *,
    position: int,
    method: str,
    keep_state: bool,
) -> Any:
    """The job's logs, from one message.

    Args:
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
    call = Call(
        "logs",
        (("values", str(len(values) // len(logs))),),
        names,
        labels=tuple(v.path for v in variables),
    )
    ranks = list(map(_unpack, group.exchange(call, _pack(own)))) if group else [own]

    totals = {
        id(variable): _total(variable, np.concatenate([rank[1 + index] for rank in ranks]))
        for index, variable in enumerate(variables)
    }
    if keep_state and isinstance(group, ProcessGroup):
        for variable in variables:
            first, *others = local_copies(variable)
            first.assign(totals[id(variable)])
            for other in others:
                other.assign(tf.zeros_like(other))

    last = max(rank[0][0] for rank in ranks)
    latest = [(rank[0][1:], rank[1 + len(states) :]) for rank in ranks if rank[0][0] == last]
    width = len(values) // len(logs)
    by_process = isinstance(group, ProcessGroup)
    merged = iter([
        _plain([(n, found[index::width]) for n, found in latest], method, by_process)
        for index in range(width)
    ])  # fmt: skip
    result = tf.nest.map_structure(lambda v: None if v is None else next(merged), logs[0])
    if isinstance(result, dict):
        exact = _metric_logs(model, sources, totals)
        result = {key: exact.get(key, value) for key, value in result.items()}
    return result


def _total(variable: Any, copies: np.ndarray) -> np.ndarray:
    if variable.aggregation == "only_first_replica":
        return np.asarray(copies[0])
    total = copies.mean(axis=0) if variable.aggregation == "mean" else copies.sum(axis=0)
    return np.asarray(total, copies.dtype)


def _metric_logs(model: Any, sources: MetricSources, totals: dict[int, Any]) -> dict[str, Any]:
    def results(metric: Any) -> dict[str, Any]:
        state = [totals[id(variable)] for variable in metric.variables]
        return _named_results(metric, metric.stateless_result(state))

    watched = {id(metric) for metric, _ in sources.by_key.values()}
    updated = [m for m in model.metrics if any(totals[id(v)].any() for v in m.variables)]
    known = {id(m): results(m) for m in model.metrics if id(m) in watched or m in updated}
    # As in Keras, a key that names a metric in use stands for that metric.
    by_name = {name: value for m in updated for name, value in known[id(m)].items()}
    return by_name | {key: known[id(m)][name] for key, (m, name) in sources.by_key.items()}


def _plain(
    ranks: list[tuple[np.ndarray, list[np.ndarray]]], method: str, by_process: bool
) -> tf.Tensor:
    """`ranks` holds the counts and values of each rank's replicas."""
    active = [[v for n, v in zip(*rank, strict=True) if n] for rank in ranks]
    values = [value for rank in active for value in rank] or [ranks[0][1][0]]
    if method == "concat":
        return tf.constant(np.concatenate([np.atleast_1d(value) for value in values]))
    if method == "first" or len(values) == 1:
        return tf.constant(values[0])
    if len({value.shape for value in values}) > 1:
        raise ValueError(
            f"The step returned values of shapes {[value.shape for value in values]}, which "
            "cannot be added. Return scalars, or use distribute_reduction_method='concat'."
        )
    if method == "auto" and by_process:
        sums = [np.sum(rank, axis=0) for rank in active if rank]
        weights = [counts.sum() for counts, _ in ranks if counts.any()]
        return tf.constant(np.average(sums, axis=0, weights=weights))
    return tf.constant(np.mean(values, axis=0) if method == "mean" else np.sum(values, axis=0))


def _pack(arrays: list[np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    for array in arrays:
        # NumPy's format has no bfloat16.
        np.save(
            buffer,
            array.astype(np.float32) if array.dtype.kind == "V" else array,
            allow_pickle=False,
        )
    return buffer.getvalue()


def _unpack(message: bytes) -> list[np.ndarray]:
    buffer, arrays = io.BytesIO(message), []
    while buffer.tell() < len(message):
        arrays.append(np.load(buffer, allow_pickle=False))
    return arrays


def running_logs(logs: Sequence[Any], sources: MetricSources, method: str) -> Any:
    """This process's own view, for a progress bar. It costs no message and no wait."""
    if len(logs) == 1 or method not in ("auto", "sum") or not isinstance(logs[0], dict):
        return logs[0]
    return {
        key: sum(replica[key] for replica in logs)
        if key not in sources.by_key and getattr(value, "shape", None) == ()
        else value
        for key, value in logs[0].items()
    }
