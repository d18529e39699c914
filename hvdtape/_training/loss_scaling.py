"""Tracks whether a step has scaled its loss, when hvdtape has added the `LossScaleOptimizer`.

Keras's step calls `scale_loss`, but one written for the user's plain optimizer does not. A gradient
does not show which it came from, so each `apply` is paired with the calls of `scale_loss`.
"""

import collections
import weakref
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import identity


class ScaledLosses:
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._stock = private.replace(optimizer, "Optimizer.scale_loss", self._scale_loss)
        self._eager_losses = 0
        self._eager_updates: collections.Counter[int] = collections.Counter()
        self._applies_its_own: weakref.WeakKeyDictionary[tf.Graph, bool] = (
            weakref.WeakKeyDictionary()
        )
        """For each graph that scales a loss, whether it also applies the gradients, or returns
        them."""

    def claim(self, variables: Sequence[Variable]) -> bool:
        """Whether the gradients that are about to be applied come from a scaled loss."""
        for graph in _graphs_being_traced():
            if graph in self._applies_its_own:
                self._applies_its_own[graph] = True
                return True
        keys = list(map(identity, variables))
        unclaimed = any(self._eager_updates[key] < self._eager_losses for key in keys)
        if unclaimed and tf.executing_eagerly():
            self._eager_updates.update(keys)
        return unclaimed or not all(self._applies_its_own.values())

    @tf.autograph.experimental.do_not_convert
    def _scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():
            self._eager_losses += 1
        else:
            self._applies_its_own.setdefault(tf.compat.v1.get_default_graph(), False)
        return self._stock(loss)


def _graphs_being_traced() -> Iterator[tf.Graph]:
    """Yields the graphs that are being traced, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph
