"""Follows a step's ops, to find what no comparison of numbers could.

A clip changes nothing until a gradient reaches it. And noise, or a step that takes one batch size
only, hides whether the loss is a sum over rows or their mean.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.types import Nest, Variable
from hvdtape._data.batches import has_rows, sample_count
from hvdtape._data.digests import plain_tensors
from hvdtape._ops.reduction.trial import Origin, origin_of, set_origin

_READS_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_NOT_LINEAR = {
    *("Abs", "ClipByValue", "L2Loss", "Maximum", "Minimum", "Pow", "Relu", "Round", "Rsqrt"),
    *("Greater", "GreaterEqual", "Less", "LessEqual", "Sign", "Sqrt", "Square", "Tanh", "TopKV2"),
}
_KEEPS_SUM = {
    "Add",
    "AddN",
    "AddV2",
    "Cast",
    "Identity",
    "Mean",
    "Mul",
    "Neg",
    "Pack",
    "Reshape",
    "Squeeze",
    "Sub",
    "Sum",
}


class Origins:
    def __init__(self, variables: Sequence[Variable]) -> None:
        self.sums_loss = False
        self._shapes = {(), *(tuple(variable.shape) for variable in variables)}
        self._rows = 0

    @contextlib.contextmanager
    def following(self, batch: Nest) -> Iterator[None]:
        self._rows = sample_count(batch)
        for tensor in plain_tensors(batch):
            set_origin(tensor, Origin.ROWS)
        with tf_compat.seeing_ops(self._see):
            yield

    def _see(self, kind: str, inputs: Sequence[object], results: Sequence[tf.Tensor]) -> None:
        targets, is_for_variables = tf_compat.backward_pass() or ([], False)
        if is_for_variables:
            self.sums_loss |= Origin.SUM_OF_ROWS in map(origin_of, targets)
            origin = Origin.OWN_GRADIENT
        else:
            origin = self._origin(kind, tf.nest.flatten(inputs))
        for result in results if origin else ():
            # A list of as many scalar losses as there are rows must not pass for rows.
            if origin is not Origin.ROWS or result.shape.rank != 0:
                set_origin(result, origin)

    def _origin(self, kind: str, inputs: list[Nest]) -> Origin:
        if kind in _READS_SHAPE or not (
            origin := max(map(origin_of, inputs), default=Origin.OTHER)
        ):
            return Origin.OTHER
        source = next(tensor for tensor in inputs if origin_of(tensor) is origin)
        # A clip of each row's own gradient has an axis for the rows, and is right.
        if origin is Origin.OWN_GRADIENT and kind in _NOT_LINEAR:
            return (
                Origin.CLIPPED_GRADIENT
                if source.shape.rank is None or tuple(source.shape) in self._shapes
                else origin
            )
        if origin < Origin.OWN_GRADIENT and not tf.executing_eagerly():
            return Origin.OTHER
        if origin is Origin.ROWS and kind == "Sum" and has_rows(source, self._rows):
            axes = tf.get_static_value(inputs[1]) if tf.is_tensor(inputs[1]) else inputs[1]
            is_over_rows = 0 in np.mod(np.ravel(axes), source.shape.rank)
            return Origin.SUM_OF_ROWS if is_over_rows and source.dtype.is_floating else origin
        if origin is Origin.SUM_OF_ROWS:
            is_divided = kind == "Mul" and any(self._divides(t) for t in inputs if t is not source)
            is_gone = kind not in _KEEPS_SUM or is_divided or _is_our_own_op()
            return Origin.OTHER if is_gone else origin
        return origin

    def _divides(self, factor: Nest) -> bool:
        """Whether multiplying by this factor may be a division by the number of rows."""
        return np.size(factor) != 1 or abs(np.asarray(factor, float).item()) * self._rows < 1.01


def _is_our_own_op() -> bool:
    """Whether hvdtape made the current op, as it does to rescale a compiled loss that is a sum."""
    frame = inspect.currentframe()
    modules = []
    while frame := frame and frame.f_back:
        modules.append(frame.f_globals.get("__name__", ""))
    callers = (m for m in modules if not m.startswith(("tensorflow", __name__, tf_compat.__name__)))
    return next(callers, "").startswith("hvdtape.")
