"""Stops a job in which weights that get the same gradients on every rank are not the same."""

import collections
import functools
import hashlib
import itertools
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm import chunks
from hvdtape._comm.backends.backend import Booked
from hvdtape._comm.calls import NEW_RATE, Call
from hvdtape._comm.monitors.shard_log import ShardLog
from hvdtape._comm.notes import Notes, of_arrays
from hvdtape._comm.programs import Prologue
from hvdtape._compat import heap, keras_compat, tf_compat
from hvdtape._compat.placement import on_host
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import (
    VariableSet,
    as_rows,
    identity,
    label,
    listen_to,
    local_copies,
    unwrap,
)
from hvdtape._native import ops
from hvdtape._native.ledger import Ledger

# Horovod's scripts broadcast after their first step, in which some make several updates.
_FIRST, _FIRST_IN_HOROVOD = 1, 10
_INTERVAL = 100
_SAMPLES = 15
_STACKED_VALUES = 1 << 20
_CALL = Call("the check for drift", join_plan="")
# Weights need not be bit-identical, since two GPUs may round an update differently.
_TOLERANCE, _ROUNDINGS = 1e-4, 4
_EPSILON = {tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}


def tolerance(variable: Variable) -> float:
    """By how much of its largest value a variable may differ between ranks."""
    dtype = unwrap(variable).dtype
    return max(_TOLERANCE, _ROUNDINGS * _EPSILON.get(dtype, 0)) if dtype.is_floating else 0


class _Communicator(Protocol):
    @property
    def rank(self) -> int: ...

    def exchange(self, call: Call, note: bytes) -> Notes: ...

    def compiles_calls(self) -> bool: ...

    def between_calls(self, predicate: tf.Tensor, work: Callable[[], None]) -> tf.Tensor: ...

    def keep_books(self, add_ops: Callable[[], Booked]) -> Booked: ...

    def keep_books_in_program(self, op: ops.NativeOp, prologue: Prologue) -> None: ...


class _WeakList:
    """Lists those of the variables that still exist, and keeps none alive."""

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self._references = list(map(weakref.ref, variables))

    def __iter__(self) -> Iterator[Variable]:
        return (v for reference in self._references if (v := reference()) is not None)


class _Trained:
    """The check's state for one list of variables that are trained together."""

    def __init__(self, ledger: Ledger, key: int, first: int) -> None:
        self.updates, self.settings = ledger.updates(key), [ledger.number, key]
        self.first = self.next_check = first
        self.rates = _WeakList()
        self.agreed_rates: list[float] | None = None

    def is_due(self) -> bool:
        return self.updates.count >= self.updates.due_after

    def on_assignment(self) -> None:
        self.updates.due_after = 0

    def read_rates(self) -> list[float]:
        return sorted({float(local_copies(rate)[0].numpy()) for rate in self.rates})


class DriftCheck:
    """Compares the ranks' weights now and then, between two updates. Other steps only count.

    A rank whose learning rate has changed announces that in an extra call. So if only some ranks
    change it, their calls differ, and the job stops before the next update.
    """

    def __init__(self, ranks: _Communicator, ledger: Ledger, shard_log: ShardLog) -> None:
        self.optimizers: weakref.WeakSet[keras.Optimizer] = weakref.WeakSet()
        self._ranks, self._ledger, self._shard_log = ranks, ledger, shard_log
        self._keys = itertools.count()
        self._trained: dict[tuple[int, ...], _Trained] = {}
        self._may_have_new_optimizers = False
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._reduced_by_hand: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def noticing_updates(self) -> Callable[[], bool]:
        """Returns a function that tells whether any variables have been updated since this call."""

        def counts() -> dict[_Trained, int]:
            return {found: found.updates.count for found in list(self._trained.values())}

        before = counts()
        return lambda: any(steps > before.get(found, 0) for found, steps in counts().items())

    @property
    def has_seen_training(self) -> bool:
        return bool(self._trained)

    def count_step(
        self, variables: Sequence[Variable], horovod_style: bool, reduces: bool = True
    ) -> None:
        """Counts a step, and compares if that is due. Every rank calls this with the same
        variables, before it reduces their gradients, or with `reduces=False` before it updates
        them."""
        key = tuple(map(identity, variables))
        if key not in self._trained:
            first = _FIRST_IN_HOROVOD if horovod_style else _FIRST
            self._trained[key] = _Trained(self._ledger, next(self._keys), first)
            self._may_have_new_optimizers = True
            for variable in variables:
                weakref.finalize(unwrap(variable), self._trained.pop, key, None).atexit = False
        trained = self._trained[key]
        if tf.executing_eagerly():
            self._compare_if_due(trained, variables)
            trained.updates.count += 1
            return
        traced = _WeakList(variables)
        check = functools.partial(self._add_comparison_if_due, trained, traced)
        count = ops.NativeOp("Update", trained.settings)
        if self._ranks.compiles_calls():
            prologue = Prologue(check, functools.partial(self._compare_if_due, trained, traced))
            self._ranks.keep_books_in_program(count, prologue)
            return

        def add_count() -> None:
            with on_host():
                count.run(0)

        with tf.control_dependencies([self._between_updates(check, variables, reduces)]):
            self._ranks.keep_books(add_count)

    def restart(self) -> None:
        """Starts the counts again, after the ranks have taken different numbers of steps."""
        for trained in list(self._trained.values()):
            trained.updates.count = trained.updates.due_after = 0
            trained.next_check, trained.agreed_rates = trained.first, None

    def count_reduced_by_hand(self, values: int) -> None:
        self._reduced_by_hand[self._place] = self._reduced_by_hand.get(self._place, 0) + values

    def count_step_if_reduced_by_hand(
        self, variables: Sequence[Variable], horovod_style: bool
    ) -> None:
        """Counts an update that skips the reduction, if the user has just reduced as many values by
        hand. Otherwise the gradients are local on purpose, and other ranks may not be here at
        all."""
        values = sum(unwrap(variable).shape.num_elements() or 0 for variable in variables)
        if self._reduced_by_hand.pop(self._place, 0) >= values > 0:
            self.count_step(variables, horovod_style, reduces=False)

    @property
    def _place(self) -> object:
        return self if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def _between_updates(
        self, check: Callable[[], tf.Tensor], variables: Sequence[Variable], reduces: bool
    ) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        handles = [graph.capture(local_copies(variable)[0].handle) for variable in variables]
        writes = [op for h in handles for op in h.consumers() if tf_compat.writes(op, h)]
        with tf.control_dependencies(writes):
            compared = self._ranks.keep_books(check)
        # The coming update might otherwise not wait for the check.
        if graph in self._graphs or not reduces:
            with tf.control_dependencies([compared]):
                for variable in variables:
                    local_copies(variable)[0].read_value()  # Later writes wait for a read.
        self._graphs.add(graph)
        return compared

    def _add_comparison_if_due(self, trained: _Trained, variables: Iterable[Variable]) -> tf.Tensor:
        with on_host():
            _, due = ops.run("Due", 0, trained.settings, (), [tf.TensorSpec([], tf.bool)])
        # The graph keeps this list, so the variables exist for as long as it can be launched.
        compare = functools.partial(self._compare_if_due, trained, list(variables))
        return self._ranks.between_calls(due, compare)

    def _compare_if_due(self, trained: _Trained, given: Iterable[Variable]) -> None:
        if not trained.is_due():
            return
        variables, updates = list(given), trained.updates.count
        if is_due := updates >= trained.next_check:
            trained.next_check = updates + _INTERVAL
        trained.updates.due_after = trained.next_check
        if is_due or (self._shard_log.is_due and not updates):
            self._shard_log.compare()
        if is_due:
            self._compare_weights([v for v in variables if as_rows(v) is None], updates)
            self._find_rates(trained, variables)
        if is_due or trained.agreed_rates not in (None, trained.read_rates()):
            self._compare_rates(trained)

    def _compare_rates(self, trained: _Trained) -> None:
        own = trained.agreed_rates = trained.read_rates()
        notes = self._ranks.exchange(NEW_RATE, json.dumps(own).encode()).without_empty()
        rates = [found for found in map(json.loads, notes.distinct().values()) if found]
        if any(len(r) == len(rates[0]) and not np.allclose(r, rates[0], 1e-6, 0) for r in rates):
            raise RuntimeError(
                f"The ranks have different learning rates, so their weights would part: {rates}. "
                "Set the same on every rank, or broadcast the optimizer's variables."
            )

    def _find_rates(self, trained: _Trained, variables: Sequence[Variable]) -> None:
        """Finds the learning rates to watch. A tape does not know its optimizer, so this searches
        for one that is built for its variables."""

        def owners() -> list[keras.Optimizer]:
            built = (found for found in self.optimizers if found.built)
            return [
                o for o in built if variables[0] in VariableSet(keras_compat.optimized_variables(o))
            ]

        if not (found := owners()) and self._may_have_new_optimizers:
            self._may_have_new_optimizers = False
            self.optimizers.update(heap.instances_of(keras.Optimizer))
            found = owners()
        leaves = (leaf for optimizer in found for leaf in keras_compat.leaves(optimizer))
        rates = [r for r in map(keras_compat.learning_rate_variable, leaves) if hasattr(r, "path")]
        trained.rates = _WeakList(rates)
        for rate in rates:
            listen_to(rate, trained)

    def _compare_weights(self, variables: Sequence[Variable], updates: int) -> None:
        if not variables:
            return
        own = _sketch(variables)
        exchange = functools.partial(self._ranks.exchange, _CALL)
        sketches = own[None]
        digests = (
            exchange(hashlib.sha256(own.data).digest()).without_empty().heads(np.dtype(np.int64))
        )
        # Usually the bits are equal, and the digest is all that is sent.
        if (digests != digests[0]).any():
            (stack,) = exchange(of_arrays([own])).without_empty().stacks()
            (sketches,) = stack.arrays
        with np.errstate(invalid="ignore"):
            limits = list(map(tolerance, variables)) * np.abs(sketches).max(axis=(0, 2))
            differs = np.ptp(sketches, axis=0).max(axis=1) > limits
        if found := [repr(label(v)) for v, odd in zip(variables, differs, strict=True) if odd]:
            raise RuntimeError(
                f"After {updates} updates these variables differ between ranks: "
                f"{', '.join(found)}. Call hvd.broadcast_variables before the first step, and "
                "change variables on all ranks alike. One that is "
                "meant to differ needs register_local_source or register_local_var."
            )


def _sketch(variables: Sequence[Variable]) -> np.ndarray:
    """Returns a row for each variable, with a few of its values and then its mean magnitude.

    Small variables of one shape are stacked, so that each costs little more than its read.
    """
    alike: dict[object, list[int]] = collections.defaultdict(list)
    copies = [local_copies(variable)[0] for variable in variables]
    for number, copy in enumerate(copies):
        alike[copy.dtype, tuple(copy.shape)].append(number)
    rows = np.zeros((len(copies), _SAMPLES + 1), np.float32)
    for numbers in alike.values():
        size = copies[numbers[0]].shape.num_elements()
        for span in chunks.cut(len(numbers), size, max(size, _STACKED_VALUES)) if size else ():
            stacked = tf.stack([_some_rows(copies[number]) for number in numbers[span]])
            values = tf.cast(tf.reshape(stacked, [len(stacked), -1]), tf.float32)
            places = np.linspace(0, values.shape[1] - 1, _SAMPLES).astype(np.int64)
            means = tf.reduce_mean(tf.abs(values), axis=1, keepdims=True)
            rows[numbers[span]] = tf.concat([tf.gather(values, places, axis=1), means], 1)
    return rows


def _some_rows(variable: tf.Variable) -> tf.Tensor:
    """Reads evenly spaced rows of a large variable, since a step may touch far fewer than all."""
    if (stride := variable.shape.num_elements() // _STACKED_VALUES) < 2:
        return variable.value()
    tf_compat.allow_reading_in_place(variable)
    return variable.value()[::stride]
