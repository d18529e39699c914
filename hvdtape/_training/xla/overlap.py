"""Makes buckets leave during the backward pass, within one program.

XLA orders ops by their data and to save memory, and knows nothing of a collective's time. So each
wave's start gets its place among the step's other collectives, and the rest of the backward pass
is made to depend on it. Left alone, XLA would also keep every sum until the end, so a wave that has
come back is applied before the next one leaves.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.programs import CallSite, is_in_program, is_start, site_of
from hvdtape._compat import tf_compat
from hvdtape._training.xla.graphs import needs

_Sources = Mapping[tf.Operation, Sequence[tf.Operation]]


class Stretch(NamedTuple):
    """What runs between two custom calls."""

    ops: list[tf.Operation]
    call: tf.Operation | None = None
    """The custom call that follows the ops."""
    held_back: tf.Tensor | None = None
    """A tensor that these ops, and later ones, may read only after the earlier custom calls."""
    updated: Sequence[tf.Tensor] = ()
    """The handles of variables whose new values `call` waits for."""


def sent_in_waves(marks: Iterable[str]) -> set[CallSite]:
    """Returns the calls that have several waves, given the names of a program's custom calls."""
    starts = collections.Counter(site_of(name) for name in marks if is_start(name))
    return {site for site, count in starts.items() if count > 1}


def plan_overlap(ops: Sequence[tf.Operation]) -> list[Stretch]:
    """Divides a program's ops, given in topological order, into the stretches between its calls."""
    calls = [op for op in ops if is_in_program(op.name)]
    # Tracing has put each custom call behind all those before it. Only its data counts here.
    sources = {
        op: [tensor.op for tensor in op.inputs] if op.type == "XlaCallModule" else needs(op)
        for op in ops
    } | {op: [tensor.op for tensor in op.inputs[1:]] for op in calls}
    sites = sent_in_waves(op.name for op in calls)
    in_waves = {op for op in calls if site_of(op.name) in sites}
    # Only reductions are reordered. They have the same inputs on all ranks, so all get one order.
    chain = _chain(ops, sources, {op for op in in_waves if site_of(op.name).call.cost.reductions})
    updates = _early_updates(ops, sources, chain, in_waves)
    numbers = updates | {op: number for number, op in enumerate(chain)}
    for op in reversed(ops):
        number = numbers.setdefault(op, len(chain))
        for source in sources[op]:
            numbers[source] = min(numbers.get(source, number), number)
    groups: list[list[tf.Operation]] = [[] for _ in range(len(chain) + 1)]
    for op in ops:
        if not is_in_program(op.name):
            groups[numbers[op]].append(op)
    places = {op: place for place, op in enumerate(ops)}
    firsts = {site_of(op.name): places[op] for op in reversed(calls)}

    def cotangent(number: int) -> tf.Tensor | None:
        """Returns the newest tensor from which the backward pass goes on after the previous
        call."""
        if not number or chain[number - 1] not in in_waves:
            return None
        backward = (
            op for op in groups[number] if places[op] < firsts[site_of(chain[number - 1].name)]
        )
        found = [
            tensor
            for op in backward
            for tensor in op.inputs
            if tensor.op in places and numbers[tensor.op] < number
            if tensor.dtype.is_floating and tensor.shape.rank
        ]
        return max(found, key=lambda tensor: places[tensor.op], default=None)

    def updated(group: Sequence[tf.Operation]) -> list[tf.Tensor]:
        return list({op.inputs[0].ref(): op.inputs[0] for op in group if op in updates}.values())

    pairs = enumerate(zip(groups, chain, strict=False))
    stretches = [Stretch(group, call, cotangent(n), updated(group)) for n, (group, call) in pairs]
    return [*stretches, Stretch(groups[-1])]


def _chain(
    ops: Sequence[tf.Operation], sources: _Sources, in_waves: set[tf.Operation]
) -> list[tf.Operation]:
    """The custom calls, in the order in which they are to run.

    A call in waves goes ahead of the single messages that it does not need, such as those of batch
    norm in earlier layers. All else stays in order.
    """
    single: list[tf.Operation] = []
    behind: dict[int, list[tf.Operation]] = collections.defaultdict(list)
    needed: dict[tf.Operation, int] = {}  # How many of the single messages must run before each op.
    least, backend = 0, None
    for op in ops:
        needed[op] = max((needed.get(source, 0) for source in sources[op]), default=0)
        if not is_in_program(op.name):
            continue
        if backend is not (backend := site_of(op.name).call.backend):
            least = len(single)  # Ranks agree only on the order within a communicator.
        if op in in_waves:
            least = needed[op] = max(least, needed[op])
            behind[least].append(op)
        else:
            single.append(op)
            needed[op] = len(single)
    return [*behind[0], *(op for n, own in enumerate(single, 1) for op in (own, *behind[n]))]


def _early_updates(
    ops: Sequence[tf.Operation],
    sources: _Sources,
    chain: Sequence[tf.Operation],
    in_waves: set[tf.Operation],
) -> dict[tf.Operation, int]:
    """Returns the updates that can run while later waves have yet to start, each with the number of
    custom calls that it must follow."""
    last_start = max((number for number, op in enumerate(chain) if is_start(op.name)), default=0)
    follows = {op: number for number, op in enumerate(chain, 1)}
    for op in ops:
        follows.setdefault(op, max((follows.get(source, 0) for source in sources[op]), default=0))
    return {
        op: follows[op]
        for op in ops
        if 0 < follows[op] <= last_start and chain[follows[op] - 1] in in_waves
        if op.inputs and op.inputs[0].dtype == tf.resource and tf_compat.writes(op, op.inputs[0])
    }
