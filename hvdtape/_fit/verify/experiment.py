"""Runs a step on a few rows, split over the ranks and whole in one process, and compares."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.consensus import run_on_all
from hvdtape._comm.job import current
from hvdtape._compat.types import Nest, Variable
from hvdtape._compat.variables import as_rows, label, local_copies
from hvdtape._fit.verify import outcomes
from hvdtape._fit.verify.origins import Origins
from hvdtape._fit.verify.outcomes import GRADIENT, Measurement, Outcome
from hvdtape._fit.verify.rows import SplitBatch
from hvdtape._fit.verify.undo import undoing
from hvdtape._ops.reduction import trial
from hvdtape._ops.reduction.trial import Origin, origin_of

_ATTEMPTS, _NUDGE_BETWEEN_ATTEMPTS = 4, 1e-2
"""A difference must show at several weights, since at one it may come from a flipped ReLU."""
_MOST_VALUES = 65521
"""A larger tensor is folded into this many sums, so that the check holds no copy of a large model.
It is a prime, so that no row's length divides it."""


class Unverifiable(Exception):
    """The step cannot be compared with one process's. The message says why."""


class NoReference(Unverifiable):
    """No single process could run this step, so there is nothing to compare it with."""


class Subject(Protocol):
    """A step to verify. Each run returns its results by a description, such as "the log 'loss'"."""

    variables: list[Variable]
    """All variables that a run may change."""
    holders: list[object]
    """The objects whose attributes it may change."""
    weights: list[Variable]
    """The variables that may have a gradient."""
    state: list[Variable]
    """The variables whose changes are compared."""
    is_half_precision: bool
    trusts_added_losses: bool

    @property
    def takes_mean_loss(self) -> bool:
        """Whether the ranks' gradients are averaged, although the user has not asked for that."""

    @property
    def scales(self) -> tuple[float, ...]:
        """The factors by which the gradients may rightly differ, since the user has chosen an
        op."""

    def alone(self, batch: Nest) -> dict[str, Nest]: ...

    def together(self, parts: SplitBatch) -> dict[str, Nest]:
        """Runs the step on all members, of which the first two get the parts."""

    def obstacle(self) -> Unverifiable | None:
        """Returns the reason why the last run cannot be compared, if there is one."""


class Verdict(NamedTuple):
    difference: str | None
    unchecked: list[str]


def run_experiment(
    workers: Communicator, subject: Subject, parts: SplitBatch, regroups: bool = False
) -> Verdict:
    """Runs the comparison on all ranks. With `regroups`, the reference is not one process, but the
    same ranks with some rows swapped between them."""
    with undoing(subject.variables, subject.holders) as undo:
        experiment = _Experiment(workers, subject, parts, undo)
        experiment.try_alone()
        verdicts = []
        for attempt in range(_ATTEMPTS):
            verdicts.append(experiment.compare(attempt, regroups))
            if not verdicts[-1].difference:
                break
    if not (difference := verdicts[-1].difference and verdicts[0].difference):
        is_open = regroups or experiment.is_noisy or not subject.trusts_added_losses
        own = experiment.hidden_fault(is_open and subject.takes_mean_loss)
        difference = workers.exchange_json("the verdict", own)[0]
    return Verdict(difference, verdicts[-1].unchecked)


def require_none(workers: Communicator, obstacle: Unverifiable | str | None) -> None:
    """Raises on all ranks if any of them has an obstacle."""

    def check() -> None:
        if obstacle:
            raise obstacle if isinstance(obstacle, Unverifiable) else Unverifiable(obstacle)

    run_on_all(workers.exchange_json, "verify", check, NoReference, Unverifiable)


class _Experiment:
    def __init__(
        self, workers: Communicator, subject: Subject, parts: SplitBatch, undo: Callable[[], None]
    ) -> None:
        self._workers, self._subject, self._parts, self._undo = workers, subject, parts, undo
        self._origins, self._clips, self.is_noisy = Origins(subject.weights), False, False
        self._nudges: list[tuple[int, float]] = []
        has_gpu = bool(tf.config.get_visible_devices("GPU"))  # TensorFloat-32 has 10 bits.
        self._tolerance = 5e-2 if subject.is_half_precision else 1e-2 if has_gpu else 1e-3

    def try_alone(self) -> None:
        """Runs the step without collectives first. If it raised on some ranks only, the others
        would be left waiting in one."""
        calls = self._workers.ledger.read().calls_begun
        with _on_all_ranks(self._workers):
            self._alone(self._parts[self._workers.rank == 1])
            if self._workers.ledger.read().calls_begun > calls:
                raise Unverifiable("it calls a concrete function that holds collectives")
            if obstacle := self._subject.obstacle():
                raise obstacle

    def compare(self, attempt: int, regroups: bool) -> Verdict:
        """The first rank does the comparing. It also runs the reference with the rows reversed and
        the weights nudged, which shows how far rounding and chance can move each value."""
        workers, parts = self._workers, self._parts
        self._nudges = [(attempt, _NUDGE_BETWEEN_ATTEMPTS)] * bool(attempt)
        probe = (_ATTEMPTS, self._tolerance / 500)
        expected: Outcome = {}
        again: Outcome = {}
        with _on_all_ranks(workers):
            if regroups:
                expected = self._together(parts.regrouped())
                again = self._together(parts.regrouped(), probe)
            elif workers.rank == 0:
                expected, again = self._alone(parts.whole), self._alone(parts.backwards, probe)
        reductions = current.stats().reductions
        with self._origins.following(parts.first) if not attempt else contextlib.nullcontext():
            found = self._together(parts)
        # With more than the gradients' reduction, each part's result depends on the other's rows.
        is_separable = current.stats().reductions - reductions <= 1 and not regroups
        require_none(workers, self._subject.obstacle())
        verdict = None
        if workers.rank == 0:
            verdict = self._judge(found, expected, again, is_separable and not attempt)
        return Verdict(*workers.exchange_json("the verdict", verdict)[0])

    def hidden_fault(self, looks_for_sum: bool) -> str | None:
        start = "The distributed step differs from one process's"
        if self._clips:
            return f"{start} once its gradients are large enough. {outcomes.NOT_SEPARABLE}"
        return f"{start}. {outcomes.SUMMED}" if looks_for_sum and self._origins.sums_loss else None

    def _judge(
        self, found: Outcome, expected: Outcome, again: Outcome, runs_parts: bool
    ) -> Verdict:
        subject, tolerance, counts = self._subject, self._tolerance, self._parts.counts
        overflows = outcomes.not_finite(expected)
        overflows += outcomes.not_finite(found) if subject.is_half_precision else []
        expected = {name: value for name, value in expected.items() if name not in overflows}
        unsteady = outcomes.distances(again, expected, tolerance / 10)
        random = [name for name, size in unsteady.items() if size > 0.01 and name not in overflows]
        self.is_noisy |= any(name.startswith(GRADIENT) for name in (*random, *overflows))
        reasons = {
            "not finite on these rows": overflows,
            "random, or go by the rows' order": random,
        }
        unchecked = [f"{outcomes.listed(v)}, which are {k}" for k, v in reasons.items() if v]
        if not any(value.array.any() for n, value in expected.items() if n.startswith(GRADIENT)):
            unchecked.append("the gradients, of which these rows give none")
            self.is_noisy = True

        def too_far(scale: float) -> dict[str, float]:
            sizes = outcomes.distances(
                found, outcomes.with_gradients_times(expected, scale), tolerance
            )
            sizes = {
                name: size for name, size in sizes.items() if name not in (*overflows, *random)
            }
            return {name: size for name, size in sizes.items() if size > 10 * unsteady.get(name, 0)}

        if not all(map(too_far, subject.scales)):
            return Verdict(None, unchecked)
        far, halves = too_far(1), list(map(self._alone, self._parts)) if runs_parts else []
        cause = outcomes.likely_cause(next(iter(far)), found, expected, halves, counts)
        sizes = outcomes.listed([f"{name} by {size:.1%}" for name, size in far.items()])
        return Verdict(
            f"On {' | '.join(map(str, counts))} rows, the distributed step differs from one "
            f"process's: {sizes}. {cause}",
            unchecked,
        )

    def _alone(self, batch: Nest, *nudges: tuple[int, float]) -> Outcome:
        with current.acting_alone():
            return self._observe(functools.partial(self._subject.alone, batch), nudges)[0]

    def _together(self, parts: SplitBatch, *nudges: tuple[int, float]) -> Outcome:
        outcome, clips = self._observe(functools.partial(self._subject.together, parts), nudges)
        self._clips |= clips
        return outcome

    def _observe(
        self, run: Callable[[], dict[str, Nest]], nudges: Sequence[tuple[int, float]]
    ) -> tuple[Outcome, bool]:
        """Runs the step and undoes it. Returns its outcome, and whether it clipped before
        reducing."""
        state, outcome, seen = self._subject.state, {}, collections.Counter[str]()

        def note(name: str, value: Nest, noise: float = 0) -> None:
            seen[name] += 1
            if (array := _as_array(value)) is not None:
                outcome[name + f" (number {seen[name]})" * (seen[name] > 1)] = Measurement(
                    array, noise
                )

        try:
            for seed, size in (*self._nudges, *nudges):
                _nudge(self._subject.weights, seed, size)
            before = [local_copies(variable)[0].read_value() for variable in state]
            with trial.recording() as recorded:
                results = run()
            gradients = [gradient for gradient, _ in recorded.applied]
            for gradient, variable in recorded.applied:
                note(f"{GRADIENT}of {label(variable)!r}", gradient)
            for name, value in results.items():
                if not (recorded.applied and name.startswith(GRADIENT)):
                    note(name, value, noise=0 if name.startswith(GRADIENT) else 1e-6)
                    gradients += [value] * name.startswith(GRADIENT)
            for variable, start in zip(state, before, strict=True):
                name, now = (
                    f"the change of {label(variable)!r}",
                    local_copies(variable)[0].read_value(),
                )
                if start.dtype.is_numeric and tf.reduce_any(now != start):
                    old = np.asarray(start, np.float64)
                    note(name, np.asarray(now, np.float64) - old, 1e-6 * float(np.linalg.norm(old)))
                else:
                    note(name, None)
            return outcome, Origin.CLIPPED_GRADIENT in map(origin_of, gradients)
        finally:
            self._undo()


@contextlib.contextmanager
def _on_all_ranks(workers: Communicator) -> Iterator[None]:
    """Raises `Unverifiable` on all ranks if the body fails on any."""
    obstacle: Unverifiable | str | None = None
    try:
        yield
    except Unverifiable as reason:
        obstacle = reason
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        obstacle = f"it does not run eagerly on a few rows in one process ({cause})"
    require_none(workers, obstacle)


def _nudge(variables: Sequence[Variable], seed: int, size: float) -> None:
    """Perturbs the weights, in the same way on all ranks."""
    for variable in (variable for variable in variables if as_rows(variable) is None):
        for own in local_copies(variable):
            if own.dtype.is_floating:
                noise = tf.random.stateless_uniform(own.shape[-1:], [seed, 0], -size, size)
                own.assign(own * tf.cast(1 + noise, own.dtype), read_value=False)


def _as_array(value: Nest) -> np.ndarray | None:
    if isinstance(value, tf.IndexedSlices):
        if np.prod(value.dense_shape, dtype=np.int64) > _MOST_VALUES:
            rows = np.asarray(value.values, np.float64)
            width = int(np.prod(rows.shape[1:]))
            places = np.asarray(value.indices, np.int64)[:, None] * width + np.arange(width)
            return np.bincount(places.ravel() % _MOST_VALUES, rows.ravel(), _MOST_VALUES)
        value = tf.convert_to_tensor(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        return None
    dtype = np.float64 if array.dtype.itemsize > 4 else np.float32
    if array.size <= _MOST_VALUES:
        return array.astype(dtype)
    values, whole = array.reshape(-1), array.size - array.size % _MOST_VALUES
    folded = values[:whole].reshape(-1, _MOST_VALUES).sum(axis=0, dtype=dtype)
    folded[: array.size - whole] += values[whole:].astype(dtype)
    return folded
