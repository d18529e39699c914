"""Fetches rows from the ranks that own them, and sends their gradients back.

The ids are routed on the host, which must learn their counts in any case. Rows stay on the device.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import tensorflow as tf

from hvdtape._comm.calls import Call, TensorOrder
from hvdtape._comm.communicator import Communicator, Tensors
from hvdtape._comm.job import current
from hvdtape._comm.weights import weigh
from hvdtape._comm.wire import Wire
from hvdtape._compat import tf_compat
from hvdtape._compat.checks import require
from hvdtape._compat.ops import Sum
from hvdtape._compat.placement import on_host, outside_xla, will_be_split
from hvdtape._compat.types import Gradient
from hvdtape._compat.variables import creation_number
from hvdtape._ops.reduction import crossings, trial
from hvdtape._ops.reduction.adjoint import with_adjoint
from hvdtape._ops.reduction.sparse import mark_distinct, steady_counts
from hvdtape._training.embedding.table import Table, owners_of
from hvdtape._training.embedding.variable import RowsVariable

_TRIAL_ROWS = 1009


def look_up(variables: Sequence[RowsVariable], ids: Sequence[tf.Tensor]) -> Tensors:
    """Returns the rows of each vector of int64 ids, from the table in the same place. Tables whose
    rows are alike share their messages."""
    groups: dict[object, list[int]] = collections.defaultdict(list)
    for place, variable in enumerate(variables):
        table = variable.table
        key = (table.processes, table.width, table.codec, variable.dtype, variable.trainable)
        groups[key].append(place)
    found: dict[int, tf.Tensor] = {}
    for places in groups.values():
        chosen, wanted = ([items[place] for place in places] for items in (variables, ids))
        is_real = _is_real(chosen[0].table)
        rows = _Lookup(chosen, wanted).run() if is_real else map(_made_up_rows, chosen, wanted)
        found |= zip(places, rows, strict=True)
    return [found[place] for place in range(len(variables))]


def sum_over_shards(table: Table, part: Callable[[], tf.Tensor]) -> tf.Tensor:
    """Sums a term of the loss that each rank computes from its own rows, such as a penalty."""
    if not _is_real(table):
        return tf.constant(0.0)

    def adjoint(cotangents: list[Gradient]) -> list[Gradient]:
        return [total_over(table.processes, _as_term_of_mean(table, cotangents[0]))]

    own = part()
    return with_adjoint(lambda: [total_over(table.processes, own)], [own], adjoint)[0]


def total_over(processes: Communicator, tensor: tf.Tensor) -> tf.Tensor:
    """A small sum that is never a part of an XLA program. In a conditional of one, it would make
    the step keep a copy of every variable, in case the ranks disagree."""
    call = Call("a sum over a table's shards", tensors=(f"{tensor.dtype.name}{tensor.shape}",))
    return processes.run(call, lambda wire, own: [wire.allreduce(own[0], Sum).done()], [tensor])[0]


def first_bad_id(tables: Sequence[Table], numbers: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Returns the number of the first table that lacks an id, or else -1, and that id."""
    limits = tf.gather(tf.constant([table.rows for table in tables], tf.int64), numbers)
    first = tf.argmax(tf.concat([(ids < 0) | (ids >= limits), [True]], 0))
    return tf.stack([tf.gather(tf.concat([found, [-1]], 0), first) for found in (numbers, ids)])


def require_good_ids(tables: Sequence[Table], bad: tf.Tensor) -> list[tf.Operation]:
    """`bad` is a result of `first_bad_id`."""
    number, bad_id = tf.unstack(bad)
    starts = [
        f"The layer {table.name} has rows for the ids 0 to {table.rows - 1}, and got the id "
        for table in tables
    ]
    start = tf.gather(starts, tf.maximum(number, 0))
    remedy = ". Map the ids into that range, or raise input_dim."
    return require(number < 0, tf.strings.join([start, tf.strings.as_string(bad_id), remedy]))


class _Distinct(NamedTuple):
    keys: tf.Tensor
    """Each key once, in the order of their groups."""
    places: tf.Tensor
    """For each key that was given, its index in `keys`."""
    counts: tf.Tensor
    """How many of `keys` each group has."""

    @classmethod
    def of(
        cls, given: tf.Tensor, group_of: Callable[[tf.Tensor], tf.Tensor], groups: int
    ) -> "_Distinct":
        keys, places = tf.unique(given)
        numbers = tf.cast(group_of(keys), tf.int32)
        members = tf.dynamic_partition(tf.range(tf.size(keys)), numbers, groups)
        order, counts = tf.concat(members, 0), tf.concat(tf.shape_n(members, tf.int64), 0)
        places = tf.gather(tf.math.invert_permutation(order), places)
        return cls(tf.gather(keys, order), places, counts)

    def padded(self) -> "_Distinct":
        """Appends keys of zero to each group, up to its steady count."""
        counts = steady_counts(self.counts)
        shifts = tf.repeat(tf.cumsum(counts - self.counts, exclusive=True), self.counts, axis=0)
        moved = tf.range(tf.size(self.keys, tf.int64)) + shifts
        keys = tf.scatter_nd(moved[:, None], self.keys, tf.reduce_sum(counts, keepdims=True))
        return _Distinct(keys, tf.gather(moved, self.places), counts)

    def sum_repeats(self, rows: tf.Tensor) -> tf.Tensor:
        with on_host():
            count = tf.size(self.keys)
        return tf.math.unsorted_segment_sum(rows, self.places, count)


class _Lookup:
    """One exchange of ids and rows. A *key* is an id together with the number of its table."""

    def __init__(self, variables: Sequence[RowsVariable], ids: Sequence[tf.Tensor]) -> None:
        self._variables = list({id(variable): variable for variable in variables}.values())
        self._tables = [variable.table for variable in self._variables]
        self._numbers = [self._tables.index(variable.table) for variable in variables]
        self._processes, self._codec = self._tables[0].processes, self._tables[0].codec
        self._ids = list(ids)
        self._reached: set[int] = set()
        """The tables whose rows the backward pass has reached. The others get no gradient."""

    def run(self) -> Tensors:
        with tf_compat.stop_recording():
            indices = self._route()
        with outside_xla():
            pairs = zip(self._variables, indices, strict=True)
            own = [variable.hvdtape_shard.sparse_read(mark_distinct(i)) for variable, i in pairs]
            with tf_compat.stop_recording():
                rows = tf.gather(tf.concat(own, 0), self._asked.places)
                rows = self._send("rows", rows, self._incoming, self._wanted.counts)
                rows = tf.gather(rows, self._wanted.places)
            rows = _with_gradient(rows, own, self._backward)
        parts = tf.split(rows, [tf.size(ids) for ids in self._ids]) if self._ids[1:] else [rows]
        return list(map(self._noting_reach, parts, self._numbers))

    def _route(self) -> Tensors:
        """Tells each rank which of its rows this one wants. Returns, for each table, the indices of
        this rank's rows that are wanted."""
        tables, ranks = len(self._tables), self._processes.size

        def send(wire: Wire, inputs: Tensors) -> Tensors:
            keys, outgoing, bad = inputs
            facts = tf.tile(tf.concat([[tf.reduce_max(outgoing)], bad], 0)[None], [ranks, 1])
            own = tf.concat([outgoing[:, None], facts], 1)
            incoming, longest, numbers, ids = tf.unstack(
                wire.exchange_counts("alltoall", own, keys), axis=1
            )
            worst = tf.gather(tf.stack([numbers, ids], 1), tf.argmax(numbers))
            with tf.control_dependencies(require_good_ids(self._tables, worst)):
                counts = [tf.identity(outgoing), incoming, tf.reduce_max(longest)]
            return [wire.alltoall(keys, counts).done(), *counts[1:]]

        with on_host():
            sizes = tf.concat(tf.shape_n(self._ids), 0)
            ids, numbers = tf.concat(self._ids, 0), tf.constant(self._numbers, tf.int64)
            numbers = tf.repeat(numbers, sizes, axis=0)
            self._wanted = _Distinct.of(
                ids * tables + numbers, lambda keys: owners_of(keys // tables, ranks), ranks
            )
            bad = first_bad_id(self._tables, numbers, ids)
            keys, self._incoming, self._longest = self._processes.run(
                self._call("ids", is_on_host=True),
                send,
                [self._wanted.keys, self._wanted.counts, bad],
            )
            self._asked = _Distinct.of(keys, lambda keys: keys % tables, tables)
            self._asked = self._asked.padded() if will_be_split() else self._asked
            return tf.split(self._asked.keys // (tables * ranks), self._asked.counts)

    def _backward(self, cotangent: tf.Tensor) -> list[Gradient]:
        tf_compat.allow_variables_in_backward()
        reached, self._reached = self._reached, set()

        def deliver() -> list[Gradient]:
            terms = _as_term_of_mean(self._tables[0], cotangent)
            with outside_xla():
                terms = self._wanted.sum_repeats(terms)
                terms = self._send("gradients", terms, self._wanted.counts, self._incoming)
                return [self._asked.sum_repeats(terms)]

        with outside_xla():
            (sums,) = with_adjoint(deliver, [cotangent], _refuse_second_order)
            parts = tf.split(sums, self._asked.counts)
        return [part if n in reached or not parts[1:] else None for n, part in enumerate(parts)]

    def _noting_reach(self, rows: tf.Tensor, number: int) -> tf.Tensor:
        """A tape gives zeros for a part that the loss does not use, but momentum and weight decay
        treat those unlike a missing gradient."""

        def note(cotangents: list[Gradient]) -> list[Gradient]:
            self._reached.add(number)
            return cotangents

        return with_adjoint(lambda: [rows], [rows], note)[0] if self._tables[1:] else rows

    def _send(
        self, what: str, rows: tf.Tensor, outgoing: tf.Tensor, incoming: tf.Tensor
    ) -> tf.Tensor:
        def send(wire: Wire, inputs: Tensors) -> Tensors:
            move = functools.partial(wire.alltoall, counts=inputs[1:])
            return [self._codec.move(wire, inputs[0], move)]

        inputs = [rows, outgoing, incoming, self._longest]
        return self._processes.run(self._call(what), send, inputs)[0]

    def _call(self, what: str, is_on_host: bool = False) -> Call:
        labels = tuple(table.name for table in self._tables)
        return Call(
            f"the {what} of a lookup",
            (("compression", repr(self._codec)),),
            tuple(f"{v.dtype}{[v.table.rows, v.table.width]}" for v in self._variables),
            labels=labels,
            order=TensorOrder.of_variables(labels, list(map(creation_number, self._variables))),
            on_host=is_on_host,
        )


def _is_real(table: Table) -> bool:
    """Whether the ranks look up together. They do not in a trial of the step, which one rank may
    run alone."""
    processes = current.processes_only("ShardedEmbedding", table.process_set)
    if trial.current or current.is_acting_alone():
        return False
    if processes is not table.processes:
        raise RuntimeError(
            f"The table of {table.name!r} was divided among {table.processes.size} ranks, which "
            "are not those of the job now. Save it in hvd.gathered_state before hvd.shutdown()."
        )
    if tf_compat.is_saving():
        raise RuntimeError(f"Export the layer {table.name!r} inside hvd.gathered_state(model).")
    return True


def _made_up_rows(variable: RowsVariable, ids: tf.Tensor) -> tf.Tensor:
    """Stands for a lookup in a trial, as a small table that is the same on all ranks would."""
    shard, (length, width) = variable.hvdtape_shard, variable.table.shard_shape
    phases = tf.cast(ids % _TRIAL_ROWS + 1, tf.float32)[:, None] * tf.range(1.0, width + 1)
    own = shard.sparse_read(ids % min(_TRIAL_ROWS, length))
    return _with_gradient(tf.cast(0.1 * tf.sin(phases), shard.dtype), [own], lambda c: [c])


def _with_gradient(
    rows: tf.Tensor, sources: Tensors, backward: Callable[[tf.Tensor], list[Gradient]]
) -> tf.Tensor:
    @tf.custom_gradient
    def link(*_: tf.Tensor) -> tuple[tf.Tensor, Callable[[Gradient], list[Gradient]]]:
        return tf.stop_gradient(rows), lambda cotangent: backward(tf.convert_to_tensor(cotangent))

    return link(*sources)


def _as_term_of_mean(table: Table, cotangent: tf.Tensor) -> tf.Tensor:
    """Weighs a cotangent as the average of the other gradients will weigh this rank's."""
    route = current.route_over(table.processes)
    weight = crossings.weight_of(route, [cotangent], goes_to_owner=True)
    return weigh(cotangent, (weight.factor if weight else tf.constant(1.0)) / route.size)


def _refuse_second_order(_: list[Gradient]) -> NoReturn:
    raise LookupError("The gradient of a ShardedEmbedding's table cannot be differentiated again.")
