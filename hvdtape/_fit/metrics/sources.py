"""Finds a model's metrics in a step's logs, and computes their results from a given state."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.types import Nest


def metric_variables(model: keras.Model) -> list[keras.Variable]:
    found = {id(v): v for metric in model.metrics for v in metric.variables}
    return list(found.values())


def _named_results(metric: keras.Metric, result: Nest) -> dict[str, Nest]:
    return result if isinstance(result, dict) else {metric.name: result}


class MetricSources:
    """Knows which of a step's logs are a metric's result, whatever key the step gave them."""

    def __init__(self) -> None:
        self.by_key: dict[str, tuple[keras.Metric, str]] = {}

    @contextlib.contextmanager
    def watching(self, model: keras.Model) -> Iterator[Callable[[Nest], None]]:
        """Yields a function to call with the step's logs."""
        seen: dict[int, tuple[keras.Metric, str, Nest]] = {}
        metrics = {id(metric): metric for metric in model.metrics}.values()

        def watch(metric: keras.Metric) -> Callable[[], Nest]:
            def result() -> Nest:
                values = type(metric).result(metric)
                for name, value in _named_results(metric, values).items():
                    # Keeping the value stops its id from being reused.
                    seen[id(value)] = (metric, name, value)
                return values

            return tf.autograph.experimental.do_not_convert(result)

        def note(logs: Nest) -> None:
            items = logs.items() if isinstance(logs, dict) else ()
            self.by_key.update({key: seen[id(v)][:2] for key, v in items if id(v) in seen})

        with contextlib.ExitStack() as stack:
            for metric in metrics:
                stack.enter_context(private.replacing(metric, "Metric.result", watch(metric)))
            yield tf.autograph.experimental.do_not_convert(note)


def metric_logs(
    model: keras.Model, sources: MetricSources, totals: dict[int, np.ndarray]
) -> dict[str, Nest]:
    def results(metric: keras.Metric) -> dict[str, Nest]:
        state = [totals[id(variable)] for variable in metric.variables]
        return _named_results(metric, metric.stateless_result(state))

    watched = {id(metric) for metric, _ in sources.by_key.values()}
    updated = [m for m in model.metrics if any(totals[id(v)].any() for v in m.variables)]
    known = {id(m): results(m) for m in model.metrics if id(m) in watched or m in updated}
    # As in Keras, a key that names a metric in use stands for that metric.
    by_name = {name: value for m in updated for name, value in known[id(m)].items()}
    return by_name | {key: known[id(m)][name] for key, (m, name) in sources.by_key.items()}
