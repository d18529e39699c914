"""The optimizer hook: reduces gradients before anything else in Keras sees them.

It sets methods on the outermost optimizer *instance*. The class, the config and the variables
stay stock, and so do saved files.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._ops import Sum
from hvdtape._reduction.options import Options
from hvdtape._reduction.reducer import Gradient, reduce_gradients, scale
from hvdtape._reduction.shares import current_weight
from hvdtape._reduction.tensors import reduce_tensors
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._training import marks, nesting
from hvdtape._training.drift import DriftCheck
from hvdtape._training.optimizers import leaves, loss_scale, scales_loss
from hvdtape._training.window import Window, keras_steps
from hvdtape._variables import identity, is_overwritten, unwrap

# Keras halves the scale at every overflow. At zero, the next good step would write NaN.
_MIN_LOSS_SCALE = 2.0**-14
_Update = Callable[[list[Gradient], list[Any]], Any]


@dataclasses.dataclass(frozen=True)
class HookOptions:
    reduction: Options
    backward_passes_per_step: int
    average_aggregated_gradients: bool
    skip_gradients_aggregation: bool


def hook_of(optimizer: Any) -> "Hook | None":
    owner = getattr(vars(optimizer).get("apply"), "__self__", None)
    return owner if isinstance(owner, Hook) else None


class Hook:
    def __init__(self, optimizer: Any, options: HookOptions, added_scaling: bool = False) -> None:
        """`added_scaling` says that the user did not ask for the `LossScaleOptimizer`."""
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
        self.local: dict[int, Any] = {}
        self.drift_check = DriftCheck()
        self._average = steps > 1 or options.average_aggregated_gradients
        self._steps = max(steps, options.backward_passes_per_step)
        window = f"{self._steps}{' (summed)' * (self._steps > 1 and not self._average)}"
        settings = (("accumulation steps", window), ("loss scaling", str(scales_loss(optimizer))))
        self._reduction = dataclasses.replace(options.reduction, extra_settings=settings)
        self._window: Window | None = None
        self._loss_is_unscaled = added_scaling
        self._applied = self._settings_compared = False
        self._thread = threading.local()
        for name in ("apply", "apply_gradients", "aggregate_gradients", "register_local_var"):
            setattr(optimizer, name, getattr(self, name))
        optimizer.build = self._build
        if added_scaling:
            optimizer.scale_loss = self._scale_loss
        nesting.guard_inner(optimizer)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None, **switch: Any) -> None:
        """As Keras's, with the keyword `skip_gradients_aggregation`."""
        stock = functools.partial(type(self.optimizer).apply, self.optimizer)
        if getattr(self._thread, "updating", False):
            return stock(grads, trainable_variables)
        if trainable_variables is None:
            if not self.optimizer.built:
                raise ValueError("`apply` needs variables. Pass them, or call `build` first.")
            trainable_variables = _compat.optimized_variables(self.optimizer)
        return self._step(list(grads), list(trainable_variables), stock, self._skips(**switch))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[Any], **switch: Any) -> Any:
        """As Keras's, with the keyword `skip_gradients_aggregation`."""
        stock = functools.partial(type(self.optimizer).apply_gradients, self.optimizer)
        if getattr(self._thread, "updating", False):
            return stock(grads_and_vars)

        def update(gradients: list[Gradient], variables: list[Any]) -> None:
            stock(list(zip(gradients, variables, strict=True)))

        self._step(*_unzip(grads_and_vars), update, self._skips(**switch))
        return _compat.call_counter(self.optimizer)

    @tf.autograph.experimental.do_not_convert
    def aggregate_gradients(self, grads_and_vars: Iterable[Any]) -> list[tuple[Any, Any]]:
        """Returns the pairs with their gradients reduced. `apply` will not reduce them again."""
        gradients, variables = _unzip(grads_and_vars)
        unreduced = self._unreduced(gradients, variables, skip=False)
        gradients = self._reduce(gradients, variables, unreduced, self._weight())
        for gradient, variable in zip(gradients, variables, strict=True):
            if identity(variable) not in self.local:
                marks.reduced.add(gradient)
        return list(zip(gradients, variables, strict=True))

    def register_local_var(self, variable: Any) -> None:
        """Keeps this variable's gradient local and unscaled."""
        self.local[identity(variable)] = variable

    @property
    def window(self) -> Window | None:
        if self._window is None and self._steps > 1 and self.optimizer.built:
            self._window = Window(self.optimizer, self._steps, self._average)
        return self._window

    def _skips(
        self,
        skip_gradients_aggregation: bool | None = None,
        experimental_aggregate_gradients: bool | None = None,
        name: str | None = None,
    ) -> bool:
        if experimental_aggregate_gradients is not None:
            if skip_gradients_aggregation == experimental_aggregate_gradients:
                raise ValueError(
                    "skip_gradients_aggregation contradicts experimental_aggregate_gradients. "
                    "Pass only the first."
                )
            return not experimental_aggregate_gradients
        if skip_gradients_aggregation is None:
            return self.options.skip_gradients_aggregation
        return skip_gradients_aggregation

    def _step(self, gradients: list[Any], variables: list[Any], stock: _Update, skip: bool) -> None:
        if len(gradients) != len(variables):
            raise ValueError(
                f"There are {len(gradients)} gradients for {len(variables)} variables. Pass one "
                "for each, and None where there is none."
            )
        if not variables:
            return
        self._prepare(variables)
        if any(gradient in marks.reduced for gradient in gradients):
            self._compare_settings()
        unreduced = self._unreduced(gradients, variables, skip)
        if self._loss_is_unscaled:
            gradients = _scaled(gradients, variables, loss_scale(self.optimizer))
        window = self.window
        if window is None:
            gradients = self._reduce(gradients, variables, unreduced, self._weight())
            self._update(gradients, variables, stock, skip)
            return
        weighted = _scaled(gradients, variables, self._weight())
        for index, variable in enumerate(variables):
            window.add(
                (weighted if unreduced[index] else gradients)[index], variable, unreduced[index]
            )
        given = dict(zip(map(identity, variables), unreduced, strict=True))

        def update(sums: list[Gradient]) -> None:
            # A variable that never had a gradient here may have had one on another rank.
            flags = given | window.unreduced
            pending = [flags.get(identity(v), False) for v in window.variables]
            totals = self._reduce(sums, window.variables, pending, None)
            pairs = zip(totals, window.variables, strict=True)
            kept = _unzip((g, v) for g, v in pairs if g is not None or identity(v) in given)
            self._update(*kept, stock, skip)

        sparse = any(unreduced) and bool(world.groups()) and not self._reduction.sparse_as_dense
        window.end_step(update, sparse)

    def _prepare(self, variables: list[Any]) -> None:
        world.process_group()
        if not self._applied:
            nesting.refuse_wrapper(self.optimizer)
            self._applied = True
        if not self.optimizer.built:
            with tf.init_scope(), keras.name_scope(self.optimizer.name):
                self.optimizer.build(variables)
            self.optimizer.built = True
        for leaf in leaves(self.optimizer):
            _compat.disable_replica_sum(leaf)

    def _compare_settings(self) -> None:
        """A tape's reductions do not carry the hook's settings, so these travel once, alone."""
        group = world.process_group()
        if group and not self._settings_compared:
            self._settings_compared = True
            with tf.init_scope():
                group.exchange(Call("the optimizer", self._reduction.extra_settings), b"")

    def _unreduced(self, gradients: list[Any], variables: list[Any], skip: bool) -> list[bool]:
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient in marks.local:
                self.register_local_var(variable)
        # A None among a distributed tape's results is None on every rank.
        from_tape = any(gradient in marks.reduced for gradient in gradients)
        return [
            not (skip or g in marks.reduced or (g is None and from_tape) or self._is_local(v))
            for g, v in zip(gradients, variables, strict=True)
        ]

    def _is_local(self, variable: Any) -> bool:
        return bool(self.local) and identity(variable) in self.local

    def _weight(self) -> tf.Tensor | None:
        return current_weight(self._reduction.op)

    def _reduce(
        self, gradients: list[Any], variables: list[Any], unreduced: list[bool], weight: Any
    ) -> list[Gradient]:
        chosen = [index for index, flag in enumerate(unreduced) if flag]
        totals = reduce_gradients(
            [gradients[i] for i in chosen], [variables[i] for i in chosen], self._reduction, weight
        )
        found = dict(zip(chosen, totals, strict=True))
        return [found.get(index, gradient) for index, gradient in enumerate(gradients)]

    def _update(
        self, gradients: list[Gradient], variables: list[Any], stock: _Update, skip: bool
    ) -> None:
        if self.local:
            active = current_weight(Sum)  # An idle rank's batch must not train its own variables.
            gradients = [
                scale(g, active) if self._is_local(v) else g
                for g, v in zip(gradients, variables, strict=True)
            ]
            if scales_loss(self.optimizer):
                gradients = self._share_overflow(gradients, variables)
        self._thread.updating = True
        try:
            with nesting.updating():
                stock(gradients, variables)
        finally:
            self._thread.updating = False
        if scales_loss(self.optimizer):
            factor = unwrap(_compat.scale_variable(self.optimizer))
            factor.assign(tf.maximum(factor, _MIN_LOSS_SCALE))
        if not skip:
            self.drift_check.after_update([v for v in variables if not self._is_local(v)])

    def _share_overflow(self, gradients: list[Gradient], variables: list[Any]) -> list[Gradient]:
        """Makes every rank skip the step if one rank's local gradient is not finite."""
        finite = tf.constant(True)
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and self._is_local(variable):
                values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
                finite &= tf.reduce_all(tf.math.is_finite(values))
        (overflows,) = reduce_tensors([tf.where(finite, 0.0, 1.0)], Options(Sum))
        one_or_nan = tf.where(overflows > 0, float("nan"), 1.0)
        return _scaled(gradients, variables, one_or_nan)

    def _build(self, *args: Any, **kwargs: Any) -> None:
        nesting.refuse_wrapper(self.optimizer)
        type(self.optimizer).build(self.optimizer, *args, **kwargs)

    def _scale_loss(self, loss: Any) -> Any:
        self._loss_is_unscaled = False
        return type(self.optimizer).scale_loss(self.optimizer, loss)


def _scaled(gradients: list[Any], variables: list[Any], factor: Any) -> list[Gradient]:
    pairs = zip(gradients, variables, strict=True)
    return [g if is_overwritten(v) else scale(g, factor) for g, v in pairs]


def _unzip(pairs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    listed = list(pairs)
    return [gradient for gradient, _ in listed], [variable for _, variable in listed]
