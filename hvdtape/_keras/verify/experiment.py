"""Runs a step on a few rows, split over the ranks and whole in one process, and changes nothing.

Every run is eager, so no `tf.function` of the user's keeps a trace that was made for it.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.types import Nest, Variable
from hvdtape._base.variables import VariableSet, is_seed, label, unwrap
from hvdtape._communicator.processes import ProcessCommunicator
from hvdtape._job import current
from hvdtape._keras.verify import outcomes
from hvdtape._keras.verify.outcomes import GRADIENT, Outcome, Value
from hvdtape._keras.verify.rows import Parts, take
from hvdtape._reduction import trial

_NOTHING: Outcome = {}
_EFFECTS = ("PyFunc", "EagerPyFunc", "Write", "Iterator", "Queue", "LookupTableInsert", "Save")


class Unverifiable(Exception):
    """Says why."""


class Subject(Protocol):
    """A step, whose runs return values by their descriptions."""

    variables: list[Variable]
    """All that a run may change."""
    state: list[Variable]
    """Those whose changes are compared."""
    is_half_precision: bool

    def alone(self, batch: Nest) -> dict[str, Nest]: ...

    def together(self, batch: Nest, counts: list[int]) -> dict[str, Nest]:
        """Collective. `counts` are all ranks' rows."""

    def obstacle(self) -> str | None:
        """Why the last run cannot be compared, if so."""


class Verdict(NamedTuple):
    difference: str | None
    unchecked: list[str]


def run_experiment(processes: ProcessCommunicator, subject: Subject, parts: Parts) -> Verdict:
    """Collective. The first rank does the comparing."""
    with _leaving_no_trace(subject.variables) as undo:
        run = functools.partial(_observe, subject, undo)

        def alone(batch: Nest) -> Outcome:
            with current.acting_alone():
                return run(lambda: subject.alone(batch))

        own, whole, calls = parts[processes.rank == 1], parts.whole, processes.ledger.read()
        first = expected = again = _NOTHING
        # A step that raised on some ranks only would leave the others in a collective.
        with _on_all_ranks(processes):
            first = alone(own)
            if processes.ledger.read().calls_begun > calls.calls_begun:
                raise Unverifiable("it calls a concrete function that holds collectives")
            if obstacle := subject.obstacle():
                raise Unverifiable(obstacle)
        with _on_all_ranks(processes):
            if processes.rank == 0:
                backwards = take(whole, list(range(sum(parts.counts)))[::-1])
                expected, again = alone(whole), alone(backwards)
        counts = [*parts.counts, *[0] * (processes.size - len(parts))]
        reductions = processes.ledger.read().reductions
        found = run(lambda: subject.together(own, counts))
        # With more than the gradients' reduction, each part's result depends on the other's rows.
        is_separable = processes.ledger.read().reductions - reductions <= 1
        require_none(processes, subject.obstacle())

        def run_parts() -> list[Outcome]:
            return [first, alone(parts.second)] if is_separable else []

        verdict = None
        if processes.rank == 0:
            verdict = _judge(subject, found, expected, again, parts, run_parts)
    return Verdict(*processes.exchange_json("the verdict", verdict)[0])


def require_none(processes: ProcessCommunicator, obstacle: str | None) -> None:
    if found := next(filter(None, processes.exchange_json("verify", obstacle)), None):
        raise Unverifiable(found)


@contextlib.contextmanager
def _on_all_ranks(processes: ProcessCommunicator) -> Iterator[None]:
    """Raises everywhere if this fails anywhere."""
    obstacle = None
    try:
        yield
    except Unverifiable as reason:
        obstacle = str(reason)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        obstacle = f"it does not run eagerly on a few rows in one process ({cause})"
    require_none(processes, obstacle)


def lasting_effect(graph: tf.Graph) -> str | None:
    """What a traced step does beside changing variables, which no one could undo."""
    definition = graph.as_graph_def()
    bodies = [f.node_def for f in definition.library.function if "hvdtape" not in f.signature.name]
    nodes = (node for body in (definition.node, *bodies) for node in body)
    found = (n.op for n in nodes if n.op.startswith(_EFFECTS) and "hvdtape" not in n.name)
    return next((f"running it again would repeat its {kind} op" for kind in found), None)


@contextlib.contextmanager
def without_traces() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _judge(
    subject: Subject,
    found: Outcome,
    expected: Outcome,
    again: Outcome,
    parts: Parts,
    run_parts: Callable[[], list[Outcome]],
) -> Verdict:
    has_gpu = bool(tf.config.get_visible_devices("GPU"))  # TensorFloat-32 has 10 bits.
    tolerance = 5e-2 if subject.is_half_precision else 1e-2 if has_gpu else 1e-3
    overflows = outcomes.not_finite(expected)
    overflows += outcomes.not_finite(found) if subject.is_half_precision else []
    expected = {name: value for name, value in expected.items() if name not in overflows}
    random = [n for n in outcomes.distances(again, expected, tolerance / 2) if n not in overflows]
    reasons = {"not finite on these rows": overflows, "random, or go by the rows' order": random}
    unchecked = [f"{outcomes.listed(v)}, which are {k}" for k, v in reasons.items() if v]
    far = outcomes.distances(found, expected, tolerance)
    far = {name: size for name, size in far.items() if name not in (*overflows, *random)}
    if not any(value.array.any() for n, value in expected.items() if n.startswith(GRADIENT)):
        unchecked.append("the gradients, of which these rows give none")
    if not far:
        return Verdict(None, unchecked)
    cause = outcomes.likely_cause(next(iter(far)), found, expected, run_parts(), parts.counts)
    sizes = outcomes.listed([f"{name} by {size:.1%}" for name, size in far.items()])
    return Verdict(
        f"On {' | '.join(map(str, parts.counts))} rows, the distributed step differs from one "
        f"process's: {sizes}. {cause}",
        unchecked,
    )


def _observe(
    subject: Subject, undo: Callable[[], None], run: Callable[[], dict[str, Nest]]
) -> Outcome:
    before = [unwrap(variable).read_value() for variable in subject.state]
    try:
        with trial.recording() as applied:
            results = run()
        outcome, seen = {}, collections.Counter[str]()

        def note(name: str, value: Nest, noise: float = 0) -> None:
            seen[name] += 1
            if (array := _as_array(value)) is not None:
                outcome[name + f" (number {seen[name]})" * (seen[name] > 1)] = Value(array, noise)

        for gradient, variable in applied:
            note(f"{GRADIENT}of {label(variable)!r}", gradient)
        for name, value in results.items():
            if not (applied and name.startswith(GRADIENT)):
                note(name, value, noise=0 if name.startswith(GRADIENT) else 1e-6)
        for variable, start in zip(subject.state, before, strict=True):
            name, now = f"the change of {label(variable)!r}", unwrap(variable).read_value()
            if start.dtype.is_numeric and tf.reduce_any(now != start):
                old = np.asarray(start, np.float64)
                note(name, np.asarray(now, np.float64) - old, 1e-6 * float(np.linalg.norm(old)))
            else:
                note(name, None)
        return outcome
    finally:
        undo()


def _as_array(value: Nest) -> np.ndarray | None:
    is_sparse = isinstance(value, tf.IndexedSlices)
    array = np.asarray(tf.convert_to_tensor(value) if is_sparse else value)
    if array.dtype.kind in "OSU":
        return None
    return array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32)


@contextlib.contextmanager
def _leaving_no_trace(variables: Sequence[Variable]) -> Iterator[Callable[[], None]]:
    """Yields what undoes one run. Seeds move on until the end, so that randomness shows."""
    kept = [
        (unwrap(variable), unwrap(variable).read_value()) for variable in VariableSet(variables)
    ]
    seeds = VariableSet(filter(is_seed, variables))

    def undo(with_seeds: bool = False) -> None:
        for variable, value in kept:
            if with_seeds or variable not in seeds:
                variable.assign(value, read_value=False)

    with without_traces(), compat.keeping_global_seeds():
        try:
            yield undo
        finally:
            undo(with_seeds=True)
