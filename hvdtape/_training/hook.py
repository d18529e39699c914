"""The optimizer hook: accumulates and reduces gradients before anything else in Keras sees them.

It sets methods on the outermost optimizer *instance*. The class, the config and the variables
stay stock, and so do saved files.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from hvdtape._comm.communicator import alone
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat import keras_compat, private
from hvdtape._compat.errors import use_horovod_style
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.numbers import switch
from hvdtape._compat.ops import Sum
from hvdtape._compat.types import Gradient, Keyword, RankSet, Variable
from hvdtape._compat.variables import VariableSet, as_rows, assign_locally, identity, is_overwritten
from hvdtape._ops.reduction import trial
from hvdtape._ops.reduction.crossings import Crossings
from hvdtape._ops.reduction.given_weights import Weighing, weighing
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import sends_dense, without_idle_maxima
from hvdtape._training import saving
from hvdtape._training.accumulate import Window, advance_moving_average, keras_steps
from hvdtape._training.loss_scaling import ScaledLosses
from hvdtape._training.marks import Coverage, Mark, expect_reduced, mark, mark_of
from hvdtape._training.optimizers import has_own_apply, loss_scale, scale_gradients, scales_loss
from hvdtape._training.reduce import Reduce
from hvdtape._training.sharded.update import Sharding
from hvdtape._training.sharded.whole_state import require_gathered
from hvdtape._training.update import Stock, Update

Given: TypeAlias = tf.types.experimental.TensorLike | None
Pairs = Iterable[tuple[Gradient, Variable]]


@dataclasses.dataclass(frozen=True)
class HookOptions:
    reduction: ReduceOptions
    backward_passes_per_step: int
    average_aggregated_gradients: bool
    skip_gradients_aggregation: bool
    process_set: RankSet | None
    scale_local_gradients: bool
    shard_optimizer_state: bool = False


def hook_of(optimizer: keras.Optimizer) -> "Hook | None":
    owner = getattr(vars(optimizer).get("register_local_var"), "__self__", None)
    return owner if isinstance(owner, Hook) and owner.optimizer is optimizer else None


def sharding_of(optimizer: keras.Optimizer) -> Sharding | None:
    return hook.sharding if (hook := hook_of(optimizer)) else None


class Hook:
    def __init__(
        self,
        optimizer: keras.Optimizer,
        options: HookOptions,
        find_route: Callable[[], Route],
        added_scaling: bool = False,
    ) -> None:
        """
        Args:
            find_route: Gives each step its route, which depends on the strategy that runs it.
            added_scaling: Whether the user did not ask for the `LossScaleOptimizer`.
        """
        if any(hook_of(part) for part in (optimizer, *leaves(optimizer))):
            raise ValueError(
                "This optimizer, or one inside it, is already hooked. Hook only the outermost "
                "optimizer, once, with either hvd.DistributedOptimizer or hvd.distribute."
            )
        steps = keras_steps(optimizer)
        if options.backward_passes_per_step > 1 and steps > 1:
            raise ValueError(
                "backward_passes_per_step and gradient_accumulation_steps are both set. Use one."
            )
        self.optimizer = optimizer
        self.options = options
        if any(map(has_own_apply, [optimizer, *leaves(optimizer)])):
            steps = 1  # The user's `apply` must see each batch's gradients, so Keras accumulates.
        self._find_route = find_route
        self._average = steps > 1 or options.average_aggregated_gradients
        self._steps = max(steps, options.backward_passes_per_step)
        window = f"{self._steps}{' (summed)' * (self._steps > 1 and not self._average)}"
        settings: tuple[tuple[str, str], ...]
        settings = (("accumulation steps", window), ("loss scaling", str(scales_loss(optimizer))))
        settings += (("shard_optimizer_state", "True"),) * options.shard_optimizer_state
        self._window: Window | None = None
        self._guards_saves = False
        self._reduce = Reduce(
            dataclasses.replace(
                options.reduction,
                extra_settings=settings,
                shards_state=options.shard_optimizer_state,
            )
        )
        self.sharding = None
        if options.shard_optimizer_state and not find_route().workers.is_alone:
            self.sharding = Sharding(optimizer, self._reduce.local, find_route)
        self._update, self._crossings = Update(optimizer), Crossings()
        self._scaled_losses = ScaledLosses(optimizer) if added_scaling else None
        self._apply = private.replace(optimizer, "Optimizer.apply", self.apply)
        entry = "Optimizer.apply_gradients"
        self._apply_gradients = private.replace(optimizer, entry, self.apply_gradients)
        optimizer.aggregate_gradients = self.aggregate_gradients
        optimizer.register_local_var = self.register_local_var

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        weight: Given = None,
        **options: Keyword,
    ) -> object:
        """As the optimizer's own, with the keywords `skip_gradients_aggregation` and `weight`."""
        skip = self._take_switch(options)
        stock = functools.partial(self._apply, **options)
        if self._update.is_calling:
            return stock(grads, trainable_variables)
        if trainable_variables is None:
            if not self.optimizer.built:
                raise ValueError("`apply` needs variables. Pass them, or call `build` first.")
            trainable_variables = keras_compat.optimized_variables(self.optimizer)
        self._step(list(grads), list(trainable_variables), stock, skip, weight)
        return None

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Pairs, *args: Keyword, weight: Given = None, **options: Keyword
    ) -> Variable:
        """As the optimizer's own, with the keywords `skip_gradients_aggregation` and `weight`."""
        skip = self._take_switch(options)
        if self._update.is_calling:
            return self._apply_gradients(grads_and_vars, *args, **options)

        def update(gradients: list[Gradient], variables: list[Variable]) -> None:
            self._apply_gradients(list(zip(gradients, variables, strict=True)), *args, **options)

        self._step(*_unzip(grads_and_vars), update, skip, weight)
        return keras_compat.call_counter(self.optimizer)

    @tf.autograph.experimental.do_not_convert
    def aggregate_gradients(self, grads_and_vars: Pairs) -> list[tuple[Gradient, Variable]]:
        """Returns the pairs with their gradients reduced. `apply` will not reduce them again."""
        gradients, variables = _unzip(grads_and_vars)
        route, reduce = self._find_route(), self._reduce
        pending = reduce.pending(gradients, variables, skip=False)
        self._claim_crossings(route, any(pending), has_weight=False)
        totals = reduce.run(
            route, gradients, variables, pending, weighing(route, reduce.options.op, None)
        )
        for total, flag in zip(totals, pending, strict=True):
            if flag:
                mark(total, Mark.REDUCED, Coverage.of(route, reduce.options.op))
        if route.hops:
            expect_reduced(itertools.compress(variables, pending))
        return list(zip(totals, variables, strict=True))

    def aggregate_with_local(self, pairs: Pairs) -> list[tuple[Gradient, Variable]]:
        """As `aggregate_gradients`, but also scales and marks local gradients, as `apply` would."""
        gradients, variables = _unzip(self.aggregate_gradients(pairs))
        if self.options.scale_local_gradients:
            gradients = self._reduce.scale_local(self._find_route(), gradients, variables)
        for gradient, variable in zip(gradients, variables, strict=True):
            if variable in self._reduce.local:
                mark(gradient, Mark.LOCAL)
        return list(zip(gradients, variables, strict=True))

    def spread_overflow(self, pairs: Pairs) -> list[tuple[Gradient, Variable]]:
        """Shares overflows in local gradients, for an update that has its own check for them."""
        gradients, variables = _unzip(pairs)
        if self._reduce.local:
            spread = self._reduce.spread_overflow(self._find_route(), gradients, variables)
            for before, after in zip(gradients, spread, strict=True):
                if kind := mark_of(before):
                    mark(after, kind)
            gradients = spread
        return list(zip(gradients, variables, strict=True))

    def register_local_var(self, variable: Variable) -> None:
        """Keeps this variable's gradient on this rank."""
        self._reduce.local.add(variable)

    @property
    def local_variables(self) -> VariableSet:
        return self._reduce.local

    @property
    def window(self) -> Window | None:
        if self._window is None and self._steps > 1 and self.optimizer.built:
            with contextlib.ExitStack() as stack:
                if not tf.distribute.has_strategy():  # Each replica needs sums of its own.
                    stack.enter_context(keras_compat.optimizer_strategy(self.optimizer).scope())
                self._window = Window(self.optimizer, self._steps, self._average)
        return self._window

    def carry_window(self, ranks_before: int, ranks_now: int, is_root: bool = True) -> None:
        """Prepares a restored window for its broadcast. The root's sums are the mean of all ranks',
        and are rescaled so that their total survives a change in the ranks."""
        if (window := self.window) is None:
            return
        if not is_root:
            window.restart()
        for variable in window.variables if self.options.reduction.op is Sum else ():
            total = window.sums[identity(variable)]
            is_mean = window.unreduced.get(identity(variable), True) and not is_overwritten(
                variable
            )
            if is_mean and (is_root or as_rows(variable) is not None):
                assign_locally(total, total * (ranks_before / ranks_now))

    def _take_switch(self, options: dict[str, Keyword]) -> bool | None:
        """Removes hvdtape's keywords from `options`. Returns whether to skip the reduction, or None
        if the user has not said."""
        options.pop("name", None)
        skip = options.pop("skip_gradients_aggregation", None)
        if (aggregate := options.pop("experimental_aggregate_gradients", None)) is not None:
            if skip == aggregate:
                raise ValueError(
                    "skip_gradients_aggregation contradicts experimental_aggregate_gradients. "
                    "Pass only the first."
                )
            return not switch("experimental_aggregate_gradients", aggregate)
        if skip is None:
            return self.options.skip_gradients_aggregation or None
        return switch("skip_gradients_aggregation", skip)

    def require_whole(self) -> None:
        """Raises unless this rank has all that a file should hold of the optimizer."""
        if self.sharding:
            require_gathered(self.sharding.wholes)
        if self._window and self._guards_saves:
            self._window.require_settled()

    def _guard_saves(self) -> None:
        window = self.window if keras_steps(self.optimizer) > 1 else None
        if (window or self.sharding) and not self._guards_saves:
            self._guards_saves = True
            saving.guard_models(self.optimizer, self.require_whole)
            for leaf in (leaf for leaf in leaves(self.optimizer) if leaf.built and window):
                saving.guard_sums(leaf, self.require_whole)

    def _claim_crossings(self, route: Route, reduces: bool, has_weight: bool) -> None:
        """Checks the weight that a plain tape assumed for gradients that passed through a
        collective."""
        if not (self._crossings.take() and reduces and route.sample_weights):
            return
        if has_weight or not route.sample_weights.weigh_loss_for(self._reduce.options.op):
            option = "weight" if has_weight else "op"
            raise ValueError(
                "These gradients have passed through a collective, such as batch norm's or a "
                "ShardedEmbedding's, so the "
                f"optimizer's `{option}` comes too late. Use a DistributedGradientTape, and pass "
                f"`{option}` to that."
            )

    def _step(
        self,
        gradients: list[Gradient],
        variables: list[Variable],
        stock: Stock,
        skip: bool | None,
        weight: Given,
    ) -> None:
        if len(gradients) != len(variables):
            raise ValueError(
                f"There are {len(gradients)} gradients for {len(variables)} variables. Pass one "
                "for each, and None where there is none."
            )
        if not variables:
            return
        if horovod_style := self.options.reduction.horovod_style:
            use_horovod_style()
        route, reduce = self._find_route(), self._reduce
        processes = route.workers if isinstance(route.workers, ProcessCommunicator) else None
        gradients = reduce.once(route, gradients, variables, skip)
        # This also records which are local.
        pending = reduce.pending(gradients, variables, bool(skip))
        self._update.prepare(variables)
        from_tape = Mark.REDUCED in map(mark_of, gradients)
        if weight is not None and (skip or from_tape):
            raise ValueError(
                "These gradients are reduced already, so `weight` comes too late. Pass it to the "
                "distributed tape's `gradient`."
            )
        if processes and from_tape:
            reduce.compare_settings(processes)
        elif processes and skip and trial.current is None:
            shared = [variable for variable in variables if variable not in reduce.local]
            processes.watch_if_reduced_by_hand(shared, horovod_style)
        if processes:
            processes.drift_check.optimizers.add(self.optimizer)
            self._guard_saves()
        self._claim_crossings(route, any(pending), weight is not None)
        weighed = weighing(route, reduce.options.op, weight) if any(pending) else Weighing(None)
        if self.options.scale_local_gradients and not skip:
            gradients = reduce.scale_local(route, gradients, variables, weighed.given)
        if self._scaled_losses and not self._scaled_losses.claim(variables):
            gradients = scale_gradients(gradients, variables, loss_scale(self.optimizer))
        if all(flag or not is_overwritten(v) for flag, v in zip(pending, variables, strict=True)):
            gradients = without_idle_maxima(route, gradients, variables)
        if trial.current:
            trial.current.record(
                reduce.run(route, gradients, variables, pending, weighed), variables
            )
            return

        sharding, codec = self.sharding, None
        if sharding:
            sharding.require_known(variables)
            codec = sharding.scattering(reduce.options)

        def update(totals: list[Gradient], updated: list[Variable]) -> None:
            can_skip = scales_loss(self.optimizer) and not sharding
            totals = reduce.settle_local(route, totals, updated, can_skip)
            if sharding:
                sharding.update(totals, updated, codec, self._update.run)
            else:
                self._update.run(stock, totals, updated)

        if (window := self.window) is None:
            update(reduce.run(route, gradients, variables, pending, weighed, codec), variables)
            return
        window.add(gradients, variables, pending, weighed)
        given = dict(zip(map(identity, variables), pending, strict=True))

        def end_window(sums: list[Gradient], weight_sum: tf.Tensor | None) -> None:
            # A variable that never had a gradient here may have had one on another rank.
            flags = given | window.unreduced
            still_pending = [flags.get(identity(v), False) for v in window.variables]
            totals = reduce.run(
                route, sums, window.variables, still_pending, Weighing(None, weight_sum), codec
            )
            pairs = zip(totals, window.variables, strict=True)
            update(*_unzip((g, v) for g, v in pairs if g is not None or identity(v) in given))

        def is_sent_sparse(variable: Variable) -> bool:
            is_sent = any(pending) and bool(route.hops) and as_rows(variable) is None
            return is_sent and not sends_dense(route, reduce.options, variable)

        callers = route.workers if any(pending) or sharding else alone()
        window.end_step(end_window, self._end_batch, is_sent_sparse, callers)

    def _end_batch(self) -> None:
        """Ends a step that only accumulates, as stock Keras or Horovod would."""
        found = [leaf for leaf in leaves(self.optimizer) if leaf.built]
        if keras_steps(self.optimizer) == 1:
            for leaf in found if self.options.reduction.horovod_style else ():
                keras_compat.call_counter(leaf).assign_add(1)
        elif averaging := [leaf for leaf in found if leaf.use_ema]:
            changes = any(leaf.ema_overwrite_frequency for leaf in averaging)
            with self.sharding.editing(changes) if self.sharding else contextlib.nullcontext():
                for leaf in averaging:
                    advance_moving_average(leaf)


def _unzip(pairs: Pairs) -> tuple[list[Gradient], list[Variable]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]
