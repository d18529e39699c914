"""Makes a GPU's buckets leave during the backward pass, within one program.

XLA orders ops by their data and to save memory, and knows nothing of a collective's time. So each
wave's start gets its place among the step's other collectives, and the rest of the backward pass
is made to depend on it.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._communicator.programs import is_in_program, is_start, use_of
from hvdtape._xla.graphs import needs


class Stretch(NamedTuple):
    ops: list[tf.Operation]
    """What one custom call needs and no earlier one did, and last the call itself."""
    held_back: tf.Tensor | None
    """These ops and later ones read it only once the custom calls before them have run."""


class Overlap(NamedTuple):
    chain: list[tf.Operation]
    """The custom calls, in the order in which every rank runs them."""
    stretches: list[Stretch]


def plan_overlap(ops: Sequence[tf.Operation]) -> Overlap:
    """`ops` are those of one program, in an order in which they can run."""
    if not (calls := [op for op in ops if is_in_program(op.name)]):
        return Overlap([], [Stretch(list(ops), None)])
    places = {op: place for place, op in enumerate(ops)}
    # Tracing has put each custom call behind all those before it. Only its data counts here.
    sources = {op: [t.op for t in op.inputs] if is_in_program(op.name) else needs(op) for op in ops}
    starts = collections.Counter(use_of(op) for op in calls if is_start(op))
    in_waves = {op for op in calls if starts[use_of(op)] > 1}
    chain = _chain(ops, sources, in_waves)
    numbers = {op: number for number, op in enumerate(chain)}
    for op in reversed(ops):
        number = numbers.setdefault(op, len(chain))
        for source in sources[op]:
            numbers[source] = min(numbers.get(source, number), number)
    groups: list[list[tf.Operation]] = [[] for _ in range(len(chain) + 1)]
    for op in ops:
        groups[numbers[op]].append(op)
    firsts = {use_of(op): places[op] for op in reversed(calls)}

    def cotangent(number: int) -> tf.Tensor | None:
        """The newest tensor with which the backward pass goes on after the custom call before."""
        if not 0 < number < len(chain) or chain[number - 1] not in in_waves:
            return None
        backward = (op for op in groups[number] if places[op] < firsts[use_of(chain[number - 1])])
        found = [
            tensor
            for op in backward
            for tensor in op.inputs
            if tensor.op in places and numbers[tensor.op] < number
            if tensor.dtype.is_floating and tensor.shape.rank and not is_in_program(op.name)
        ]
        return max(found, key=lambda tensor: places[tensor.op], default=None)

    return Overlap(chain, [Stretch(group, cotangent(n)) for n, group in enumerate(groups)])


def _chain(
    ops: Sequence[tf.Operation],
    sources: dict[tf.Operation, list[tf.Operation]],
    in_waves: set[tf.Operation],
) -> list[tf.Operation]:
    """A call in waves goes ahead of the single messages that it does not need, such as those of
    batch norm in earlier layers. All else stays in order."""
    single: list[tf.Operation] = []
    behind: dict[int, list[tf.Operation]] = collections.defaultdict(list)
    needed: dict[tf.Operation, int] = {}
    """How many of the single ops must run before each op."""
    least, announcer = 0, None
    for op in ops:
        needed[op] = max((needed.get(source, 0) for source in sources[op]), default=0)
        if not is_in_program(op.name):
            continue
        if announcer is not (announcer := use_of(op).call.announcer):
            least = len(single)  # Ranks have agreed only on the order within a communicator.
        if op in in_waves:
            least = needed[op] = max(least, needed[op])
            behind[least].append(op)
        else:
            single.append(op)
            needed[op] = len(single)
    return [*behind[0], *(op for n, own in enumerate(single, 1) for op in (own, *behind[n]))]
