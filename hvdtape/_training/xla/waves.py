"""Divides a step into waves, so that each sends its buckets while the next computes."""

import tensorflow as tf

from hvdtape._compat.placement import is_cut
from hvdtape._training.xla.graphs import needs


def assign_waves(ops: list[tf.Operation]) -> dict[tf.Operation, int]:
    """Returns each op's wave, for `ops` in topological order.

    A wave ends at each cut, and holds the ops that the cut's messages need and no earlier cut did.
    That spreads the backward pass over the waves. Other ops stay where they were traced.
    """
    cuts = [op for op in ops if is_cut(op.name)]
    needed = {cut: wave for wave, cut in enumerate(cuts)}
    while needed:
        for op in reversed(ops):
            for other in needs(op) if op in needed else ():
                needed[other] = min(needed.get(other, needed[op]), needed[op])
        # A tensor list cannot pass between programs, so a loop's gradient stays with the loop.
        torn = {
            op: needed[tensor.op]
            for op in needed
            for tensor in op.inputs
            if tensor.dtype == tf.variant and needed.get(tensor.op, len(cuts)) < needed[op]
        }
        if not torn:
            break
        needed |= torn
    waves: dict[tf.Operation, int] = {}
    cuts_before = 0
    for op in ops:
        earliest = max((waves.get(other, 0) for other in needs(op)), default=0) if cuts else 0
        waves[op] = needed.get(op, max(earliest, cuts_before))
        cuts_before += op in needed and is_cut(op.name)
    return waves
