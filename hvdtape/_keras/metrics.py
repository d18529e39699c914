"""Finds a model's metrics in a step's logs, and computes their results from a given state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf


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


def total_state(variable: Any, copies: np.ndarray) -> np.ndarray:
    if variable.aggregation == "only_first_replica":
        return np.asarray(copies[0])
    total = copies.mean(axis=0) if variable.aggregation == "mean" else copies.sum(axis=0)
    return np.asarray(total, copies.dtype)


def metric_logs(model: Any, sources: MetricSources, totals: dict[int, Any]) -> dict[str, Any]:
    def results(metric: Any) -> dict[str, Any]:
        state = [totals[id(variable)] for variable in metric.variables]
        return _named_results(metric, metric.stateless_result(state))

    watched = {id(metric) for metric, _ in sources.by_key.values()}
    updated = [m for m in model.metrics if any(totals[id(v)].any() for v in m.variables)]
    known = {id(m): results(m) for m in model.metrics if id(m) in watched or m in updated}
    # As in Keras, a key that names a metric in use stands for that metric.
    by_name = {name: value for m in updated for name, value in known[id(m)].items()}
    return by_name | {key: known[id(m)][name] for key, (m, name) in sources.by_key.items()}
