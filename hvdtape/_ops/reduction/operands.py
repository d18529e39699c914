"""Describes each value of a reduction for the header, and flattens the values to plain tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._compat.placement import outside_xla, will_be_split
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import is_overwritten
from hvdtape._ops.reduction.sparse import densify, padded

DENSE, SPARSE, NONE = "dsn"


class Operand(NamedTuple):
    shape: tuple[int | None, ...] | None
    dtype: str
    overwritten: bool = False
    exact: bool = False
    """Whether it must not be compressed."""

    @classmethod
    def of_variable(cls, variable: Variable) -> "Operand":
        dtype = variable.dtype
        name = dtype if isinstance(dtype, str) else dtype.name
        return cls(tuple(variable.shape), name, is_overwritten(variable))

    @classmethod
    def of_value(cls, value: tf.Tensor | tf.IndexedSlices, overwritten: bool = False) -> "Operand":
        sparse = isinstance(value, tf.IndexedSlices)
        shape = value.values.shape if sparse else value.shape
        dimensions = None if shape.rank is None else (*[None] * sparse, *shape.as_list()[sparse:])
        return cls(dimensions, value.dtype.name, overwritten)

    def is_known(self, kind: str) -> bool:
        """Whether a trace has all of the shape that the ranks must compare."""
        return kind == NONE or (self.shape is not None and None not in self.shape[kind == SPARSE :])

    def specs(self, kind: str) -> list[tf.TensorSpec]:
        if kind == SPARSE:
            return [tf.TensorSpec(self.rows_shape, self.dtype), tf.TensorSpec([None], tf.int64)]
        return [tf.TensorSpec(self.shape, self.dtype)] if kind == DENSE else []

    @property
    def rows_shape(self) -> tuple[int | None, ...] | None:
        return self.shape and (None, *self.shape[1:])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape or ())}{' overwritten' * self.overwritten}"


def kinds_of(values: Iterable[Gradient]) -> str:
    return "".join(
        NONE if v is None else SPARSE if isinstance(v, tf.IndexedSlices) else DENSE for v in values
    )


def conform(value: Gradient, operand: Operand, name: str) -> Gradient:
    """Gives a gradient its variable's shape and dtype, since those are what the header
    describes."""
    if value is None:
        return None
    if isinstance(value, tf.IndexedSlices):
        with outside_xla():
            rows = tf.cast(tf.ensure_shape(value.values, operand.rows_shape), operand.dtype)
            known = operand.is_known(DENSE)
            shape = tf.constant(operand.shape) if known else value.dense_shape
            return tf.IndexedSlices(rows, value.indices, shape)
    if value.shape != operand.shape:
        if not value.shape.is_compatible_with(operand.shape):
            raise ValueError(
                f"The gradient of {name!r} has shape {value.shape}, but the variable has "
                f"{operand.shape}. Pass gradients and variables in the same order."
            )
        value = tf.ensure_shape(value, operand.shape)
    return value if value.dtype.name == operand.dtype else tf.cast(value, operand.dtype)


def fill_missing(
    values: Sequence[Gradient], operands: Sequence[Operand], ranks_kinds: Sequence[str]
) -> list[Gradient]:
    """Converts each gradient to the widest kind that it has on any rank: none, sparse or dense."""

    def widen(value: Gradient, operand: Operand, kinds: tuple[str, ...]) -> Gradient:
        if isinstance(value, tf.IndexedSlices) and DENSE in kinds:
            return densify(value)
        if value is not None or set(kinds) == {NONE}:
            return value
        if DENSE in kinds:
            return tf.zeros(operand.shape, operand.dtype)
        rows = tf.zeros((0, *(operand.shape or ())[1:]), operand.dtype)
        return tf.IndexedSlices(rows, tf.zeros([0], tf.int32), tf.constant(operand.shape))

    return list(map(widen, values, operands, zip(*ranks_kinds, strict=True)))


def flatten(values: Iterable[Gradient]) -> list[tf.Tensor]:
    flat = []
    for value in values:
        if isinstance(value, tf.IndexedSlices):
            with outside_xla():
                flat += [value.values, tf.cast(value.indices, tf.int64)]
        elif value is not None:
            flat.append(value)
    return flat


def unflatten(flat: Iterable[tf.Tensor], like: Iterable[Gradient]) -> list[Gradient]:
    take = iter(flat).__next__

    def slices(original: tf.IndexedSlices) -> Gradient:
        with outside_xla():
            rows, indices = take(), tf.cast(take(), original.indices.dtype)
        rows, indices = padded(rows, indices) if will_be_split() else (rows, indices)
        return tf.IndexedSlices(rows, indices, original.dense_shape)

    return [
        None if v is None else slices(v) if isinstance(v, tf.IndexedSlices) else take()
        for v in like
    ]
