"""Compares what two runs of a step gave, and reads a likely cause from the numbers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MOST_NAMES = 6


class Measurement(NamedTuple):
    array: np.ndarray
    noise: float = 0.0
    """A difference up to this norm is rounding, however small the value is."""


Outcome = Mapping[str, Measurement]
"""Values by their description, such as "the gradient of 'dense/bias'". A missing one is zero."""
GRADIENT = "the gradient "
SUMMED = (
    "The loss is a sum over samples, but the ranks' gradients are averaged, which gives 1/N of it "
    "on N ranks. Pass the loss to compile(), or pass op=hvd.Sum. If you divide the sum by a rank's "
    "batch size, pass op=hvd.Average."
)
NOT_SEPARABLE = (
    "The step does not split by samples: it clips, normalizes or pools over its rank's batch "
    "before the reduction. Clip with the optimizer's global_clipnorm or after a distributed tape, "
    "and pool over hvd.allgather's rows."
)


def distances(found: Outcome, expected: Outcome, tolerance: float) -> dict[str, float]:
    """Returns the relative errors that exceed the tolerance, by name."""
    # A gradient that should be zero is all rounding, so it is judged against the largest one.
    largest = max(
        (_norm(v.array) for k, v in expected.items() if k.startswith(GRADIENT)), default=0
    )
    far = {}
    for name in {**expected, **found}:
        ours, theirs = found.get(name), expected.get(name)
        noise = max(value.noise for value in (ours, theirs) if value)
        noise += 0.01 * tolerance * largest * name.startswith(GRADIENT)
        distance, size = _distance(_array(ours), _array(theirs)), _norm(_array(theirs))
        if not distance <= tolerance * size + noise:
            far[name] = distance / size if size else np.inf
    return far


def with_gradients_times(outcome: Outcome, factor: float) -> Outcome:
    scaled = {
        n: v._replace(array=v.array * factor) for n, v in outcome.items() if n.startswith(GRADIENT)
    }
    return outcome if factor == 1 else {**outcome, **scaled}


def not_finite(outcome: Outcome) -> list[str]:
    return [name for name, value in outcome.items() if not np.isfinite(value.array).all()]


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def likely_cause(
    name: str, found: Outcome, expected: Outcome, parts: Sequence[Outcome], counts: Sequence[int]
) -> str:
    """Explains why the value `name` differs. `parts` may hold what each rank's rows give alone."""
    if name.startswith("the log"):
        return (
            "A log must be a mean over samples, or the result of a metric whose state is a sum "
            "over them. Otherwise set distribute_reduction_method, or compute it from hvd.predict."
        )
    if not name.startswith(GRADIENT):
        return (
            "Each rank changes it from its own rows. Pass aggregation='sum' or 'mean' to "
            "add_weight, or update it from reduced values, as a hooked optimizer does."
        )
    ours, theirs, *halves = (_array(run.get(name)) for run in (found, expected, *parts))
    if halves and (cause := _cause_by_parts(ours, theirs, halves, counts)):
        return cause
    factor = np.sum(ours * theirs) / np.sum(theirs * theirs)
    if _is_close(ours, factor * theirs):
        return (
            f"It is {factor:.3g} times the right one. Scale no loss or gradient by hvd.size(), "
            "and pass skip_gradients_aggregation=True for gradients that are reduced already. "
            "Under a strategy, take the mean with tf.nn.compute_average_loss."
        )
    return "Look for what the step does with hvd.size(), hvd.rank() or a collective."


def _cause_by_parts(
    ours: np.ndarray, theirs: np.ndarray, parts: Sequence[np.ndarray], counts: Sequence[int]
) -> str | None:
    first, second = parts
    mean = (counts[0] * first + counts[1] * second) / sum(counts)
    if _is_close(theirs, first + second):
        return SUMMED
    if not _is_close(theirs, mean) or _distance(ours, mean) < _distance(theirs, mean) / 10:
        return NOT_SEPARABLE
    if _is_close(ours, first + second):
        return "The ranks' means are added, which gives N times too much. Leave out op=hvd.Sum."
    if _is_close(ours, (first + second) / 2):
        return "Each rank counts alike, whatever its rows. Pass their number as `weight`."
    if _is_close(ours, first):
        return (
            "It is not reduced. Use hvd.DistributedGradientTape, or a hooked optimizer without "
            "skip_gradients_aggregation."
        )
    return None


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    return _distance(found, expected) <= 0.02 * _norm(expected)


def _array(value: Measurement | None) -> np.ndarray:
    return value.array if value else np.zeros(())


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    fits = found.shape == expected.shape or not (found.shape and expected.shape)
    return _norm(found - expected) if fits else np.inf


def _norm(array: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.sum(np.square(array, dtype=np.float64))))
