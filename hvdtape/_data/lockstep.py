"""Keeps the ranks' loops in step, however their batches differ."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.job import current
from hvdtape._comm.job.step_times import times
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.sample_weights import Factors
from hvdtape._compat import heap, keras_compat
from hvdtape._compat.layers import is_synchronized
from hvdtape._compat.numbers import switch
from hvdtape._compat.ops import Adasum, Average, Sum
from hvdtape._compat.seeds import seeded_by_rank
from hvdtape._compat.types import Nest
from hvdtape._compat.variables import assign_locally, unwrap
from hvdtape._data.batches import (
    choose_counts,
    has_fixed_rows,
    row_counts,
    sample_count,
    without_rows,
)
from hvdtape._data.check import SameData, check_pipelines
from hvdtape._data.records import Records
from hvdtape._ops.arguments import Among
from hvdtape._ops.collectives.nests import gather_nests

Element = TypeVar("Element")
_END = object()
_TURN = Call("lockstep")
_COUNTS = np.dtype([("likelier", np.int64), ("other", np.int64), ("proposal", np.int64)])
Decide = Callable[[dict[int, int], np.ndarray], None]
"""Gets the nonzero proposals by rank, and each rank's number of rows, or -1 if it has no batch."""


def lockstep(
    iterable: Iterable[Element], *, drop_remainder: bool = False, process_set: Among = None
) -> Iterator[Element]:
    """Runs a loop equally often on all ranks, so that every row is used once and counts alike.

    In each turn, the ranks tell each other their batches' rows. Averages in the loop's body are
    weighted by those. A rank whose data has ended gets an empty batch, which counts for nothing.

    Args:
        iterable: This rank's batches.
        drop_remainder: Whether to end the loop as soon as one rank's data has ended.
        process_set: The ranks that take part, if not all do.

    Returns:
        An iterator over the batches.

    Examples:
        >>> batches = [np.ones(3), np.ones(2)] if hvd.rank() == 0 else [np.ones(1)]
        >>> hvd.allgather_object([len(batch) for batch in hvd.lockstep(batches)])
        [[3, 2], [1, 0]]
        >>> list(hvd.lockstep(range(2 + hvd.rank()), drop_remainder=True))
        [0, 1]
    """
    if tf.inside_function():
        raise RuntimeError("hvd.lockstep is a Python loop. Use it outside the tf.function.")
    drops, workers = switch("drop_remainder", drop_remainder), current.workers(None, process_set)
    if isinstance(iterable, Records):
        iterable.agree_on_next_pass()
    if workers.is_alone:
        return iter(iterable)
    return in_turns(iterable, lambda: iter(iterable), workers, drops=drops)


def in_turns(
    data: Nest,
    open_data: Callable[[], Iterator[Nest]],
    workers: Communicator,
    propose: Callable[[], int] = int,
    decide: Decide = lambda proposals, rows: None,
    drops: bool = False,
) -> Iterator[Nest]:
    """The loop of `lockstep`. Before each turn, every rank sends what `propose` returns along with
    its number of rows, and all then call `decide`."""
    if not isinstance(workers, ProcessCommunicator):
        return _among_workers(open_data(), workers, propose, decide, drops)
    check_pipelines(workers, None, data)
    return _among_ranks(data, open_data(), workers, propose, decide, drops)


def _among_ranks(
    data: Nest,
    iterator: Iterator[Nest],
    ranks: ProcessCommunicator,
    propose: Callable[[], int],
    decide: Decide,
    drops: bool,
) -> Iterator[Nest]:
    log, has_trained = ranks.shard_log, ranks.drift_check.noticing_updates()
    same_data, spare = SameData(ranks, data) if log.verify else None, _END
    # If so, an idle rank cannot run an empty batch, and repeats its last.
    is_fixed = has_fixed_rows(getattr(data, "element_spec", None))
    for turn in itertools.count():
        batch = _next(iterator, turn)
        own = (-1, -1) if batch is _END else row_counts(batch)
        heads = ranks.exchange(_TURN, np.array((*own, propose()), _COUNTS).tobytes()).heads(_COUNTS)
        counts = choose_counts(heads["likelier"], heads["other"])
        has_ended = counts < 0
        is_over = bool(has_ended.all() or (drops and has_ended.any()))
        if is_over or turn == 0:
            log.compare()
        if same_data and turn == 1:  # Only the first turn shows whether this loop trains.
            same_data = same_data if has_trained() else None
        if same_data and turn:
            if turn == 1:
                same_data.see(None if spare is _END else spare)
            same_data.end_pass() if is_over else same_data.see(None if batch is _END else batch)
        proposing = np.flatnonzero(heads["proposal"]).tolist()
        decide({rank: int(heads["proposal"][rank]) for rank in proposing}, counts)
        if is_over:
            return
        spare = spare if batch is _END else batch
        if turn == 0 and has_ended.any():
            spare = _borrow(ranks, spare, int(has_ended.argmin()), is_fixed)
        with _weighted(ranks, np.maximum(counts, 0)), seeded_by_rank(ranks.rank), _timed(ranks):
            if batch is _END:
                with _leaving_no_trace():
                    yield spare if is_fixed else without_rows(spare)
            else:
                yield batch


def _among_workers(
    iterator: Iterator[Nest],
    workers: Communicator,
    propose: Callable[[], int],
    decide: Decide,
    drops: bool,
) -> Iterator[Nest]:
    """The loop for a strategy's workers, whose datasets must give each the same number of
    batches."""
    for turn in itertools.count():
        batch = _next(iterator, turn)
        own = [-1 if batch is _END else sample_count(batch), propose()]
        rows, proposals = zip(*workers.exchange_json(_TURN.name, own), strict=True)
        has_ended = {count < 0 for count in rows}
        if len(has_ended) > 1 and not drops:
            raise ValueError(
                "The data of some workers has ended before that of others. Iterate over "
                "strategy.experimental_distribute_dataset, or pass drop_remainder=True."
            )
        decide(dict(enumerate(proposals)), np.array(rows))
        if True in has_ended:
            return
        with _timed(workers):
            yield batch


def _next(iterator: Iterator[Nest], turn: int) -> Nest:
    with times.waiting_for_data(is_typical=turn > 0):
        return next(iterator, _END)


def _timed(workers: Communicator) -> contextlib.AbstractContextManager[None]:
    return times.computing(current.seconds_waited, workers.rank == 0)


def _borrow(ranks: ProcessCommunicator, own: Nest, giver: int, is_fixed: bool) -> Nest:
    """Gives a rank that has no batch at all a filler batch from the rank `giver`."""
    offer = None if ranks.rank != giver else own if is_fixed else without_rows(own)
    offers = gather_nests(ranks, "a filler batch", offer)
    return offers[giver] if own is _END else own


@contextlib.contextmanager
def _weighted(ranks: ProcessCommunicator, counts: np.ndarray) -> Iterator[None]:
    """Weights each rank by its rows, in reductions among these ranks and any process set of
    them."""
    with contextlib.ExitStack() as stack:
        if counts.min() != counts.max():
            rows = dict(zip(ranks.members, counts.tolist(), strict=True))
            for group in {ranks, *filter(None, current.job().sets.values())}:
                if rows.keys() >= set(group.members):
                    mean = np.mean([rows[member] for member in group.members]) or 1
                    share, active = (counts[ranks.rank] / mean,), (float(counts[ranks.rank] > 0),)
                    factors: Factors = {Average: share, None: share, Sum: active, Adasum: active}
                    weights = current.route_over(group).sample_weights
                    assert weights
                    stack.enter_context(weights.during_step(factors))
        yield


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Undoes an idle turn's changes to metrics and moving statistics, which would be NaN."""
    owners = heap.instances_of(keras.Metric, keras.layers.BatchNormalization)
    kept = [
        [(variable, unwrap(variable).read_value()) for variable in _own_state(owner)]
        for owner in owners
    ]
    yield
    for state in kept:
        # If the loop has reset it, that stands.
        if any(variable.numpy().any() for variable, _ in state):
            for variable, value in state:
                assign_locally(variable, value)


def _own_state(owner: keras.Metric | keras.Layer) -> list[keras.Variable]:
    if isinstance(owner, keras.Metric):
        found = owner.variables
    else:
        found = (
            []
            if not keras_compat.is_constructed(owner) or is_synchronized(owner)
            else owner.non_trainable_weights
        )
    return [v for v in found if not isinstance(unwrap(v), tf.distribute.DistributedValues)]
