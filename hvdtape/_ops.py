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
Average = ReduceOp.AVERAGE
Min = ReduceOp.MIN
Max = ReduceOp.MAX
Product = ReduceOp.PRODUCT
Adasum = ReduceOp.ADASUM


def parse_op(op: object, allowed: tuple[ReduceOp, ...] = tuple(ReduceOp)) -> ReduceOp:
    if isinstance(op, str) and op in allowed:
        return ReduceOp(op)
    choices = ", ".join(f"hvd.{choice.value.title()}" for choice in allowed)
    raise ValueError(f"op={op!r} cannot be used here. Pass one of {choices}.")
