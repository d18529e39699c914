"""The hook's second part: reduces those gradients that are still this rank's own."""

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence

import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import Communicator
from hvdtape._comm.route import Route
from hvdtape._comm.weights import Weight
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import Sum
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import VariableSet, label
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.reduction.given_weights import Weighing
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import local_factor, reduce_gradients, reduce_tensors, scale
from hvdtape._training.marks import Coverage, Mark, coverage_of, mark_of, take_expected
from hvdtape._training.optimizers import are_finite, scale_gradients


class Reduce:
    def __init__(self, options: ReduceOptions) -> None:
        self.options = options
        self.local = VariableSet()
        """The variables that each rank trains alone."""
        self._compared: weakref.WeakSet[Communicator] = weakref.WeakSet()

    def once(
        self, route: Route, gradients: list[Gradient], variables: list[Variable], skip: bool | None
    ) -> list[Gradient]:
        """Prepares gradients so that each is reduced over the whole route, and only once. `skip` is
        None if the call does not say whether they are reduced already."""
        coverage, found = Coverage.of(route, self.options.op), []
        for gradient, variable in zip(gradients, variables, strict=True):
            is_changed = take_expected(variable) and gradient is not None and not mark_of(gradient)
            if is_changed and skip is None and coverage.summed > 1 and variable not in self.local:
                raise ValueError(
                    f"A distributed tape has reduced the gradient of {label(variable)!r}, and the "
                    "optimizer would sum a changed copy again. Pass skip_gradients_aggregation=True"
                    ", or False if this gradient is another one, and still this rank's own."
                )
            if not skip and (done := coverage_of(gradient)) and not coverage.ranks <= done.ranks:
                share = 1 / done.summed if coverage.summed > 1 else 1.0
                gradient = scale(gradient, tf.constant(share))  # The copy has no mark.
            found.append(gradient)
        return found

    def pending(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable], skip: bool
    ) -> list[bool]:
        """Which of the gradients have yet to be reduced."""
        marks = list(map(mark_of, gradients))
        for mark, variable in zip(marks, variables, strict=True):
            if mark is Mark.LOCAL:
                self.local.add(variable)
        # A None among a distributed tape's results is None on every rank.
        from_tape = Mark.REDUCED in marks
        return [
            not (skip or mark is Mark.REDUCED or (g is None and from_tape) or v in self.local)
            for mark, g, v in zip(marks, gradients, variables, strict=True)
        ]

    def compare_settings(self, processes: Communicator) -> None:
        """Compares the hook's settings once between the ranks, since a tape's headers lack them."""
        if processes not in self._compared:
            self._compared.add(processes)
            call = Call("the optimizer", self.options.extra_settings, join_plan="")
            with tf.init_scope():
                processes.exchange(call, b"")

    def run(
        self,
        route: Route,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        pending: Sequence[bool],
        weighing: Weighing,
        codec: Codec | None = None,
    ) -> list[Gradient]:
        """Reduces the pending gradients. With a `codec` to replace that of the options, the results
        are not differentiable."""
        chosen = [index for index, flag in enumerate(pending) if flag]
        with tf_compat.stop_recording() if codec else contextlib.nullcontext():
            totals = reduce_gradients(
                route,
                [gradients[i] for i in chosen],
                [variables[i] for i in chosen],
                dataclasses.replace(self.options, codec=codec) if codec else self.options,
                weighing,
            )
        found = dict(zip(chosen, totals, strict=True))
        return [found.get(index, gradient) for index, gradient in enumerate(gradients)]

    def scale_local(
        self,
        route: Route,
        gradients: list[Gradient],
        variables: list[Variable],
        given: Weight | None = None,
    ) -> list[Gradient]:
        """Scales the gradients of local variables, except those that a distributed tape has
        handled."""
        if not self.local:
            return gradients
        factor = local_factor(route, self.options.op, given)
        return [
            scale(g, factor) if v in self.local and mark_of(g) is None else g
            for g, v in zip(gradients, variables, strict=True)
        ]

    def settle_local(
        self, route: Route, gradients: list[Gradient], variables: list[Variable], can_skip: bool
    ) -> list[Gradient]:
        """Prepares local gradients, so that all ranks make the same choice of whether to update."""
        if not self.local:
            return gradients
        active = route.weight(Sum)  # An idle rank's batch must not train its own variables.
        gradients = [
            scale(g, active.factor) if active and v in self.local else g
            for g, v in zip(gradients, variables, strict=True)
        ]
        return self.spread_overflow(route, gradients, variables) if can_skip else gradients

    def spread_overflow(
        self, route: Route, gradients: list[Gradient], variables: list[Variable]
    ) -> list[Gradient]:
        """Makes every rank skip the step if one rank's local gradient is not finite."""
        finite = are_finite(g for g, v in zip(gradients, variables, strict=True) if v in self.local)
        (overflows,) = reduce_tensors(route, [tf.where(finite, 0.0, 1.0)], ReduceOptions(Sum))
        one_or_nan = tf.where(tf.greater(overflows, 0), float("nan"), 1.0)
        return scale_gradients(gradients, variables, one_or_nan)
