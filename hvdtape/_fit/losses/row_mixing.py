"""Reads from a traced graph how a value depends on the rows of a batch.

The trace has a prime number of rows that no other size shares, so shapes show where rows meet. No
trial with numbers could do that: masks may happen to be equal, and a penalty to be zero.
"""

import enum
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvdtape._compat.types import Nest
from hvdtape._training.xla.schedule import holds_uncompiled

_ROWS, _ANY_SIZE = 1009, 6
_READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_FORWARDS = ("Identity", "Cast", "Neg", "Squeeze", "Reshape", "ExpandDims", "Sum", "Mean")
_ADDS = ("Add", "AddV2", "AddN", "Sub", "Pack")
_DIVIDES = ("RealDiv", "Div", "DivNoNan")
_GUARDS = ("Assert", "All", "Any", "If", "StatelessIf")


class Form(enum.Enum):
    EACH_ROW = "a value for each row, from that row alone"
    MEAN = "a mean of such values"
    MEAN_OF_TOKENS = "a mean over the rows and the values within them"
    SUM = "a sum of such values"
    ALL_ROWS = "several values, each from more than one row"
    POOLED = "any other scalar"


class RowTrace:
    def __init__(self, function: Callable[..., Nest], arguments: Sequence[Nest]) -> None:
        """Traces `function`, and lets its errors pass. Each of the `arguments` is a nest of
        batches."""

        def spec(batch: tf.Tensor) -> tf.TensorSpec:
            sizes = (_ANY_SIZE if size is None else size for size in batch.shape[1:])
            return tf.TensorSpec([_ROWS, *sizes], batch.dtype)

        def traced(*batches: Nest) -> None:
            self.results = function(*batches)

        specs = tf.nest.map_structure(spec, list(arguments))
        with tf.init_scope():
            graph = tf.function(traced, autograph=False).get_concrete_function(*specs).graph
        self._ops = graph.get_operations()
        self._data = {tensor.op for tensor in graph.inputs[: len(tf.nest.flatten(specs))]}
        self._counts: set[tf.Operation] = set()
        """The ops whose values depend on the number of rows."""
        for op in self._ops:
            sources = {tensor.op for tensor in op.inputs}
            if op.type not in _READS_SHAPE and sources & self._data:
                self._data.add(op)
            elif _is_count(op) or (sources & self._counts and not any(map(_has_rows, op.outputs))):
                self._counts.add(op)

    @property
    def has_collectives(self) -> bool:
        return any(map(holds_uncompiled, self._ops))

    def form(self, value: tf.Tensor) -> Form:
        """Classifies a value by its last ops alone. `strict_form` also checks the ops before
        those."""
        return self._form(value, set())

    def strict_form(self, value: tf.Tensor) -> Form:
        explained: set[tf.Operation] = set()
        form = self._form(value, explained)
        used = _ancestors(value.op) & self._data
        if form is Form.EACH_ROW or value.shape.rank == 0:
            is_mixed = form is Form.POOLED or any(map(self._mixes_rows, used - explained))
            if not is_mixed:
                is_of_tokens = form is Form.MEAN and any(map(self._averages_tokens, explained))
                return Form.MEAN_OF_TOKENS if is_of_tokens else form
        return Form.POOLED if value.shape.rank == 0 else Form.ALL_ROWS

    def _form(self, value: tf.Tensor, explained: set[tf.Operation]) -> Form:
        if _has_rows(value):
            return Form.EACH_ROW
        return {0: Form.MEAN, 1: Form.SUM}.get(self._degree(value.op, explained), Form.POOLED)  # type: ignore[arg-type]

    def _degree(self, op: tf.Operation, explained: set[tf.Operation]) -> int | None:
        """Returns k if the value grows as n to the k for n copies of a batch, or None if it is not
        linear."""
        if op not in self._data:
            return None if op in self._counts else 0
        explained.add(op)
        sources = [tensor.op for tensor in op.inputs]
        if any(map(_has_rows, op.inputs)):
            return {"Sum": 1, "Mean": 0}.get(op.type)
        if op.type in _ADDS:
            degrees = {self._degree(source, explained) for source in sources}
            return degrees.pop() if len(degrees) == 1 else None
        data, *others = sorted(sources, key=lambda source: source not in self._data)
        if any(other in self._data for other in others):
            return None
        degree, is_counted = self._degree(data, explained), bool(self._counts.intersection(others))
        if op.type in _DIVIDES and data is sources[0] and degree is not None:
            return degree - is_counted
        return degree if op.type in _FORWARDS or (op.type == "Mul" and not is_counted) else None

    def _averages_tokens(self, op: tf.Operation) -> bool:
        if op.type == "Mean":
            return _has_rows(op.inputs[0]) and op.inputs[0].shape.rank > 1
        divisors = _ancestors(op.inputs[1].op) if op.type in _DIVIDES else set()
        return any(_counts_tokens(found) for found in divisors & self._counts)

    def _mixes_rows(self, op: tf.Operation) -> bool:
        if op.type in _GUARDS and not any(tensor.dtype.is_floating for tensor in op.outputs):
            return False
        if any(t.op in self._counts and t.dtype.is_floating for t in op.inputs):
            return True
        return not all(map(_has_rows, op.outputs))


def _has_rows(tensor: tf.Tensor) -> bool:
    """Whether the tensor has the batch axis exactly once. A matrix of all pairs has it twice."""
    size = tensor.shape.num_elements() or 0
    return size % _ROWS == 0 and size % _ROWS**2 != 0


def _is_count(op: tf.Operation) -> bool:
    if op.type in ("Shape", "ShapeN", "Size"):
        return True
    if op.type != "Const" or not op.outputs[0].dtype.is_numeric or _has_rows(op.outputs[0]):
        return False
    values = np.asarray(tf.get_static_value(op.outputs[0]), np.float64)
    with np.errstate(all="ignore"):
        turns = np.abs([values, 1 / values]) / _ROWS
        return bool(((np.abs(turns - turns.round()) < 1e-5) & (turns > 0.5) & (turns < 1e5)).any())


def _counts_tokens(count: tf.Operation) -> bool:
    is_scalar = count.type == "Const" and count.outputs[0].shape.rank == 0
    return count.type == "Size" or (is_scalar and tf.get_static_value(count.outputs[0]) > _ROWS)


def _ancestors(op: tf.Operation) -> set[tf.Operation]:
    found, waiting = {op}, [op]
    while waiting:
        new = {tensor.op for tensor in waiting.pop().inputs} - found
        found |= new
        waiting += new
    return found
