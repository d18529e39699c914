"""Combines the ranks' states of a metric into the state that one process would have."""

import contextlib
import enum
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import without_numbers
from hvdtape._comm.notes import Stack
from hvdtape._compat import private
from hvdtape._compat.variables import local_copies

_ROWS = 4
_HELD, _KEPT_AS_IS = "hvdtape_job_total", ("mean", "only_first_replica")


class Rule(enum.Enum):
    """How an update combines a batch with a variable's old value."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()


_COMBINE: dict[Rule, Callable[..., np.ndarray]] = {
    Rule.SUM: np.sum,
    Rule.MAX: np.max,
    Rule.MIN: np.min,
}
_START = {Rule.MAX: -1024.0, Rule.MIN: 1024.0}
_rules: weakref.WeakKeyDictionary[keras.Metric, dict[int, Rule]] = weakref.WeakKeyDictionary()


def describe(metrics: Sequence[keras.Metric]) -> str:
    """Describes the metrics in a way that is equal on ranks that have the same ones."""
    return ", ".join(without_numbers(metric.name) for metric in with_parts(metrics))


def replicas_of(stacks: Sequence[Stack], place: int) -> np.ndarray:
    """Concatenates the array at this index from every rank. Each has a row for each replica."""
    arrays = (stack.arrays[place] for stack in stacks)
    return np.concatenate([a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]) for a in arrays])


def total_states(
    metrics: Sequence[keras.Metric], copies: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """Combines `copies`, which holds each replica's value of each variable, by the variable's
    id."""
    # Inner metrics come later and so win, since they know how their own variables are updated.
    owners = {id(v): (m, v) for m in with_parts(metrics) for v in m.variables if id(v) in copies}
    return {key: _total(*owners[key], found) for key, found in copies.items()}


def hold_totals(metrics: Sequence[keras.Metric], totals: dict[int, np.ndarray]) -> None:
    """Gives each rank's metrics the job's state, and notes it, so that it is not summed again."""
    for metric in with_parts(metrics):
        if _HELD not in vars(metric):
            reset = functools.partial(_reset, metric, metric.reset_state)
            private.replace(metric, "Metric.reset_state", reset)
            vars(metric)[_HELD] = True
        for variable in metric.variables:
            first, *others = local_copies(variable)
            first.assign(totals[id(variable)])
            vars(variable)[_HELD] = totals[id(variable)]
            for other in others:
                other.assign(tf.zeros_like(other))


def own_state(metric: keras.Metric, is_first_rank: bool) -> list[np.ndarray]:
    """Returns each variable with a row for each replica. Only rank 0 includes a total that all
    hold."""
    owners, found = {id(v): m for m in with_parts([metric]) for v in m.variables}, []
    for variable in metric.variables:
        found.append(copies := np.stack([copy.numpy() for copy in local_copies(variable)]))
        if not is_first_rank and (held := vars(variable).get(_HELD)) is not None:
            is_sum = _rules_of(owners[id(variable)]).get(id(variable), Rule.SUM) is Rule.SUM
            copies[0] -= held * (is_sum and variable.aggregation not in _KEPT_AS_IS)
    return found


@tf.autograph.experimental.do_not_convert
def _reset(metric: keras.Metric, stock: Callable[[], None]) -> None:
    for variable in metric.variables:
        vars(variable).pop(_HELD, None)
    stock()


def with_parts(metrics: Sequence[keras.Metric]) -> list[keras.Metric]:
    found: dict[int, keras.Metric] = {}

    def visit(items: object) -> None:
        for item in keras.tree.flatten(items):
            if isinstance(item, keras.Metric) and id(item) not in found:
                found[id(item)] = item
                visit(
                    [v for v in vars(item).values() if isinstance(v, keras.Metric | list | tuple)]
                )

    visit(list(metrics))
    return list(found.values())


def _total(metric: keras.Metric, variable: keras.Variable, copies: np.ndarray) -> np.ndarray:
    if len(copies) == 1 or variable.aggregation == "only_first_replica":
        return np.asarray(copies[0])
    if variable.aggregation == "mean":
        return np.asarray(copies.mean(axis=0), copies.dtype)
    rule = _rules_of(metric).get(id(variable), Rule.SUM)
    if rule is Rule.OTHER and (copies == copies[0]).all():
        return np.asarray(copies[0])
    if rule in (Rule.OTHER, Rule.UNKNOWN):
        doubt = "is no" if rule is Rule.OTHER else "could not be shown to be a"
        raise ValueError(
            f"The state {variable.name!r} of the metric {metric.name!r} {doubt} sum, maximum or "
            "minimum over batches. Pass the metric to compile(), build it from keras.metrics.Sum "
            "and Mean, or compute it from hvd.predict."
        )
    return np.asarray(_COMBINE[rule](copies, axis=0), copies.dtype)


def splits_by_rows(metric: keras.Metric) -> bool:
    """Whether the states after two parts of a batch combine into that after the whole."""
    owners = {id(v): m for m in with_parts([metric]) for v in m.variables}
    rules = [_rules_of(owners[id(v)]).get(id(v), Rule.SUM) for v in metric.variables]
    if not rules or not set(rules) <= set(_COMBINE):
        return False
    starts = [_START.get(rule, 0.0) for rule in rules]

    def update(arguments: list[tf.Tensor], rows: slice) -> list[np.ndarray]:
        state = [
            tf.cast(tf.fill(v.shape, s), v.dtype)
            for v, s in zip(metric.variables, starts, strict=True)
        ]
        found = metric.stateless_update_state(state, *(tensor[rows] for tensor in arguments))
        return [np.asarray(value, np.float64) for value in found]

    for arguments in _trial_arguments(metric):
        with contextlib.suppress(Exception):  # The metric may need other shapes.
            runs = [update(arguments, rows) for rows in (slice(None), slice(1), slice(1, None))]
            return all(
                np.allclose(whole, _COMBINE[rule](parts, axis=0), rtol=1e-3)
                for rule, whole, *parts in zip(rules, *runs, strict=True)
            )
    return False


def _rules_of(metric: keras.Metric) -> dict[int, Rule]:
    if metric not in _rules:
        _rules[metric] = _find_rules(metric)
    return _rules[metric]


def _find_rules(metric: keras.Metric) -> dict[int, Rule]:
    """Finds each variable's rule by trying one update from several states. Keras's metrics all
    sum."""
    if type(metric).update_state.__module__.startswith("keras."):
        return {}
    variables = metric.variables

    def update(start: float, arguments: list[tf.Tensor]) -> list[np.ndarray]:
        state = [tf.cast(tf.fill(v.shape, min(start, _huge(v))), v.dtype) for v in variables]
        return [np.asarray(v, np.float64) for v in metric.stateless_update_state(state, *arguments)]

    for arguments in _trial_arguments(metric):
        try:
            results = [update(start, arguments) for start in (-1024.0, 0.0, 1024.0, math.inf)]
        except Exception:  # The metric may need other shapes.
            continue
        if np.isfinite(np.concatenate([value.ravel() for value in results[1]])).all():
            return {
                id(v): _rule(_huge(v), *found)
                for v, *found in zip(variables, *results, strict=True)
            }
    return dict.fromkeys(map(id, variables), Rule.UNKNOWN)


def _huge(variable: keras.Variable) -> float:
    """Returns a value so large that adding a batch changes nothing, but any decay shows."""
    return 2.0**80 if variable.dtype in ("float32", "float64", "bfloat16") else 1024.0


def _rule(
    huge: float, low: np.ndarray, zero: np.ndarray, high: np.ndarray, top: np.ndarray
) -> Rule:
    """Infers the rule from a variable's values after one update from -1024, 0, 1024 and `huge`."""
    decays = huge > 1024 and (top != huge).any()
    if np.allclose([low + 1024, high - 1024], zero, rtol=1e-2, atol=1) and not decays:
        return Rule.SUM
    if np.allclose([zero, high], [np.maximum(low, 0), np.maximum(low, 1024)]):
        return Rule.MAX
    if np.allclose([zero, low], [np.minimum(high, 0), np.minimum(high, -1024)]):
        return Rule.MIN
    return Rule.OTHER


def _trial_arguments(metric: keras.Metric) -> Iterator[list[tf.Tensor]]:
    """Yields labels and predictions in each of the usual shapes."""
    parameters = inspect.signature(metric.update_state).parameters.values()
    count = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    random = np.random.default_rng(0)
    for width in dict.fromkeys([1, 3, *(size for v in metric.variables for size in v.shape)]):
        for leading in ([_ROWS], [_ROWS, 2], [_ROWS, 16, 16]):
            scores = tf.constant(random.uniform(0.1, 0.9, [*leading, width]), tf.float32)
            for shape in ([*leading, width], leading):
                labels = tf.constant(random.integers(0, 2, shape))
                for dtype in (tf.float32, tf.int32):
                    yield [*[tf.cast(labels, dtype)] * ((count or 2) - 1), scores]
