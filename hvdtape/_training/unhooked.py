"""Keeps an optimizer that has no hook from summing a tape's gradients over replicas again."""

import functools
from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from hvdtape._compat import heap, keras_compat, private
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import label, unwrap
from hvdtape._training.marks import Mark, mark_of, take_expected

_Pairs = list[tuple[Gradient, Variable]]
_SUM = "Optimizer._all_reduce_sum_gradients"


def guard_optimizers(variables: Sequence[Variable]) -> None:
    """Guards all optimizers of the current strategy, since a tape does not know which one it
    feeds."""
    known = vars(unwrap(variables[0]))
    if known.get("hvdtape_is_guarded") and tf.executing_eagerly():
        return
    known["hvdtape_is_guarded"] = True
    for optimizer in heap.instances_of(keras.optimizers.Optimizer):
        is_stock = hasattr(stock := private.get(optimizer, _SUM), "__self__")
        if is_stock and keras_compat.optimizer_strategy(optimizer) is tf.distribute.get_strategy():
            private.replace(optimizer, _SUM, functools.partial(_sum_once, stock))


@tf.autograph.experimental.do_not_convert
def _sum_once(
    stock: Callable[[_Pairs], _Pairs], given: Iterable[tuple[Gradient, Variable]]
) -> _Pairs:
    pairs = list(given)
    is_reduced = [mark_of(gradient) is Mark.REDUCED for gradient, _ in pairs]
    for (_, variable), flag in zip(pairs, is_reduced, strict=True):
        if take_expected(variable) and not flag:
            raise ValueError(
                f"A distributed tape has summed the gradient of {label(variable)!r} over the "
                "replicas, and Keras would do so again. Hook the optimizer with "
                "hvd.DistributedOptimizer(optimizer, skip_gradients_aggregation=True)."
            )
    own = [pair for pair, flag in zip(pairs, is_reduced, strict=True) if not flag]
    sums = iter(stock(own) if own else ())
    return [pair if flag else next(sums) for pair, flag in zip(pairs, is_reduced, strict=True)]
