"""The hook's third part: hands reduced gradients to stock Keras, and guards that way in."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import as_rows, unwrap
from hvdtape._ops.codecs.state import follow_loss_scale, newest_states
from hvdtape._training.optimizers import build, scales_loss

# Keras halves the scale at every overflow. At zero, the next good step would write NaN.
_MIN_LOSS_SCALE = 2.0**-14

Stock = Callable[[list[Gradient], list[Variable]], object]
"""The optimizer's own `apply`, or its like."""


class Update:
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self._threads: list[int] = []
        """The threads that are in an update. Each replica of a strategy has its own."""
        self._checked = False
        self._stock_build = private.replace(optimizer, "Optimizer.build", self._build)
        for leaf in leaves(optimizer):
            if leaf is not optimizer:
                private.replace(leaf, "Optimizer.apply", functools.partial(self._inner, leaf.apply))

    @property
    def is_calling(self) -> bool:
        """Whether the caller is the stock code that `run` has started."""
        return threading.get_ident() in self._threads

    def prepare(self, variables: list[Variable]) -> None:
        optimizer = self._optimizer
        if not self._checked:
            _refuse_wrapper(optimizer)
            self._checked = True
        if not optimizer.built:
            with tf.init_scope():
                build(optimizer, variables)
        for leaf in leaves(optimizer):
            keras_compat.disable_replica_sum(leaf)

    def run(self, stock: Stock, gradients: list[Gradient], variables: list[Variable]) -> None:
        after = []
        if any(leaf.weight_decay for leaf in leaves(self._optimizer)):
            # Weight decay reads no gradient, so by itself it would run before the ranks have
            # agreed.
            after = [g for g in gradients if isinstance(g, tf.Tensor)][-1:]
        with self._calling(), tf.control_dependencies(after), self._rescaling(variables):
            stock(gradients, variables)
        if not (tf_compat.tracing_for_xla() or tf.distribute.has_strategy()):
            # Keras's `Embedding` reads its whole table, which would be copied in each step.
            for gradient, variable in zip(gradients, variables, strict=True):
                if isinstance(gradient, tf.IndexedSlices) and as_rows(variable) is None:
                    tf_compat.allow_reading_in_place(unwrap(variable))

    @contextlib.contextmanager
    def _rescaling(self, variables: list[Variable]) -> Iterator[None]:
        if not scales_loss(self._optimizer):
            yield
            return
        factor = unwrap(keras_compat.scale_variable(self._optimizer))
        states = list(newest_states(variables).values())
        before = factor.read_value() if states else None
        yield
        factor.assign(tf.maximum(factor, _MIN_LOSS_SCALE))
        if states:
            once_per_process(lambda change: follow_loss_scale(states, change), factor / before)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            self._threads.remove(threading.get_ident())

    def _build(self, *args: object, **kwargs: object) -> None:
        _refuse_wrapper(self._optimizer)
        self._stock_build(*args, **kwargs)

    def _inner(self, stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        # Any thread will do, since under a strategy Keras calls this from new ones.
        if not self._threads:
            raise ValueError(
                "This optimizer is inside a hooked one, so calling it directly would reduce "
                "nothing. Use the optimizer that hvd.DistributedOptimizer returned, or "
                "model.optimizer."
            )
        return stock(*args, **kwargs)


def _refuse_wrapper(optimizer: keras.Optimizer) -> None:
    if keras_compat.is_inside_another_optimizer(optimizer):
        raise ValueError(
            "A hooked optimizer was wrapped in a LossScaleOptimizer or its like, which could skip "
            "the reduction on some ranks. Wrap first and hook the result, or pass a plain "
            "optimizer to compile() and call hvd.distribute(model)."
        )
