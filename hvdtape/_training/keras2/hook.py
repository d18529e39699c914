"""Hooks an optimizer of Keras 2, by methods on the instance that lead to Keras 3's hook.

As in Horovod, `compute_gradients` returns reduced gradients. `apply_gradients` reduces all others,
unless it is told not to.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import private, tf_compat
from hvdtape._compat.placement import will_be_split
from hvdtape._compat.types import Gradient, Keyword
from hvdtape._compat.variables import identity
from hvdtape._training.hook import Hook, HookOptions
from hvdtape._training.keras2.adapter import (
    Keras2Adapter,
    Optimizer,
    Pairs,
    is_legacy,
    leaf_of,
    scales_loss,
)

_SWITCHES = ("skip_gradients_aggregation", "experimental_aggregate_gradients")
_GRADIENT_METHODS = (
    ("Optimizer2.compute_gradients", "Optimizer2.aggregate_gradients"),
    ("LegacyOptimizer2._compute_gradients", "LegacyOptimizer2._aggregate_gradients"),
)
_Given = Iterable[tuple[Gradient, tf.Variable]]


def hook(optimizer: Optimizer, options: HookOptions) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer={optimizer!r} is no optimizer. Pass one of tf_keras.optimizers."
        )
    if options.shard_optimizer_state or tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            "shard_optimizer_state and tf.distribute strategies need Keras 3 here. Leave them "
            "out, or make the model and the optimizer with `import keras`."
        )
    if _methods_of(optimizer) or _methods_of(leaf_of(optimizer)):
        raise ValueError("This optimizer, or the one inside it, is already hooked. Hook it once.")
    current.processes()
    _Methods(optimizer, options)
    return optimizer


def adapter_for(optimizer: Optimizer) -> Keras2Adapter:
    """Returns the optimizer's adapter. If `compile` has wrapped a hooked optimizer, the hook first
    moves to the wrapper, since only there can it accumulate before anything is reduced."""
    if methods := _methods_of(optimizer) or _methods_of(leaf_of(optimizer)):
        if scales_loss(optimizer):
            methods.move_to(optimizer)
        return methods.adapter
    return Keras2Adapter(optimizer)


def _methods_of(optimizer: Optimizer) -> "_Methods | None":
    owner = getattr(vars(optimizer).get("apply_gradients"), "__self__", None)
    return owner if isinstance(owner, _Methods) else None


class _Methods:
    def __init__(self, optimizer: Optimizer, options: HookOptions) -> None:
        self.adapter = Keras2Adapter(optimizer)
        self._hook = Hook(
            self.adapter, options, functools.partial(current.route, options.process_set)
        )
        self._stock: dict[str, Callable[..., Keyword]] = {}
        self._running: set[str] = set()
        self._reduced_for_wrapper: list[int] = []
        self._install(optimizer)

    def move_to(self, wrapper: Optimizer) -> None:
        if (inner := self.adapter.original) is not wrapper:
            for name in self._stock:
                del inner.__dict__[name]
            self.adapter.wrap(wrapper)
            self._install(wrapper)

    def _install(self, optimizer: Optimizer) -> None:
        compute, aggregate = _GRADIENT_METHODS[is_legacy(optimizer)]
        methods: dict[str, Callable[..., Keyword]] = {
            "Optimizer2.apply_gradients": self.apply_gradients,
            "Optimizer2.minimize": self.minimize,
            compute: self.compute_gradients,
            aggregate: self.aggregate_gradients,
        }
        self._stock = {}
        for entry, method in methods.items():
            self._stock[entry.partition(".")[2]] = private.replace(optimizer, entry, method)
        optimizer.register_local_var = self._hook.register_local_var

    @tf.autograph.experimental.do_not_convert
    def minimize(self, *args: Keyword, **kwargs: Keyword) -> Keyword:
        """Leaves the reduction to `apply_gradients`, which may first accumulate."""
        with self._inside("minimize"):
            return self._call_stock("minimize", *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def compute_gradients(self, *args: Keyword, **kwargs: Keyword) -> Pairs:
        pairs = list(self._call_stock("compute_gradients", *args, **kwargs))
        if "minimize" in self._running:
            return pairs
        if self._is_wrapped:  # The wrapper unscales them, and so loses their marks.
            self._reduced_for_wrapper = [identity(variable) for _, variable in pairs]
        return self._reduce(pairs)

    @tf.autograph.experimental.do_not_convert
    def aggregate_gradients(self, grads_and_vars: _Given) -> Pairs:
        """Reduces the gradients. A `LossScaleOptimizer` calls this before it checks for
        overflow."""
        pairs = list(grads_and_vars)
        if "update with no aggregation" in self._running:
            return pairs
        if "update" in self._running:  # The user may have an aggregator too.
            return list(self._call_stock("aggregate_gradients", pairs))
        reduced, self._reduced_for_wrapper = set(self._reduced_for_wrapper), []
        return pairs if all(identity(v) in reduced for _, v in pairs) else self._reduce(pairs)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: _Given, *args: Keyword, **kwargs: Keyword) -> Keyword:
        optimizer = self.adapter.original
        # The switch is the third positional argument, or the second for the newer
        # LossScaleOptimizer.
        switch = _SWITCHES[is_legacy(optimizer)]
        names = [switch] if scales_loss(optimizer) and switch == _SWITCHES[0] else ["name", switch]
        kwargs = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        switches = {name: kwargs.pop(name) for name in _SWITCHES if name in kwargs}
        weight, pairs = kwargs.pop("weight", None), list(grads_and_vars)
        # In Keras 2 the first switch is False by default, so that does not contradict the second.
        skips = switches.get(_SWITCHES[0]) or not switches.get(_SWITCHES[1], True)
        self._require_no_xla()

        def update(totals: Pairs) -> None:
            with self._inside("update with no aggregation" if skips else "update"):
                totals = self._hook.spread_overflow(totals) if scales_loss(optimizer) else totals
                self._call_stock("apply_gradients", totals, **kwargs)

        self.adapter.update, self._reduced_for_wrapper = update, []
        self._hook.apply(
            [gradient for gradient, _ in pairs],
            [variable for _, variable in pairs],
            weight=weight,
            skip_gradients_aggregation=bool(skips) if switches else None,
        )
        # The legacy wrapper uses the result in a conditional, whose other branch returns an op.
        gives_op = is_legacy(optimizer) and not tf.executing_eagerly()
        return tf.no_op() if gives_op else None if self._is_wrapped else optimizer.iterations

    @property
    def _is_wrapped(self) -> bool:
        entry = "Optimizer2._is_wrapped_by_loss_scale_optimizer"
        return bool(private.get(self.adapter.original, entry))

    def _reduce(self, pairs: Pairs) -> Pairs:
        self._require_no_xla()
        totals = self._hook.aggregate_with_local(pairs)
        return self._hook.spread_overflow(totals) if self._is_wrapped else totals

    def _call_stock(self, name: str, /, *args: Keyword, **kwargs: Keyword) -> Keyword:
        return (self._stock.get(name) or self._stock[f"_{name}"])(*args, **kwargs)

    def _require_no_xla(self) -> None:
        is_compiled = tf_compat.tracing_for_xla() and not will_be_split()
        if is_compiled and current.route(self._hook.options.process_set).hops:
            raise RuntimeError(
                "XLA cannot compile a collective. In Keras 2, leave jit_compile out of compile(). "
                "For a step of your own, use hvd.function(jit_compile=True)."
            )

    @contextlib.contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        self._running.add(name)
        try:
            yield
        finally:
            self._running.discard(name)
