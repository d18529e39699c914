"""The kinds of reduction."""

import enum


class ReduceOp(str, enum.Enum):
    SUM = "sum"
    AVERAGE = "average"
    MIN = "min"
    MAX = "max"
    PRODUCT = "product"
    ADASUM = "adasum"


Sum = ReduceOp.SUM
"""Adds the ranks' values."""
Average = ReduceOp.AVERAGE
"""Takes their mean."""
Min = ReduceOp.MIN
"""Takes the least of each element. It is not for gradients."""
Max = ReduceOp.MAX
"""Takes the greatest of each element. It is not for gradients."""
Product = ReduceOp.PRODUCT
"""Multiplies them. It is not for gradients."""
Adasum = ReduceOp.ADASUM
"""Adds orthogonal tensors, and averages parallel ones."""


def parse_op(op: object, allowed: tuple[ReduceOp, ...] = tuple(ReduceOp)) -> ReduceOp:
    if isinstance(op, str) and op in allowed:
        return ReduceOp(op)
    choices = ", ".join(f"hvd.{choice.value.title()}" for choice in allowed)
    raise ValueError(f"op={op!r} cannot be used here. Pass one of {choices}.")
