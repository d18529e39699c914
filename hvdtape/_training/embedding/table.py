"""Says which rank holds each row of a table, and moves blocks of rows between ranks and files."""

import dataclasses
import functools
import weakref

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import RankSet
from hvdtape._ops.codecs.codec import Codec
from hvdtape._ops.collectives.tensors import allgather
from hvdtape._training.sharded.whole_state import Span, Whole

_SPAN_VALUES = 1 << 22
"""The initial rows are drawn a span at a time, so a change of this would change them."""
_PRIME, _GOLDEN = 4294967291, 2654435761


def owners_of(ids: tf.Tensor, ranks: int) -> tf.Tensor:
    """Returns the rank of each row. The ids are int64, of TensorFlow or NumPy.

    Each rank has one of every `ranks` consecutive rows, and keeps it at `id // ranks`. A hash of
    that index rotates the order, so that ids with a common factor do not meet on one rank.
    """
    return (ids + ids // ranks * _GOLDEN % _PRIME * ranks // _PRIME) % ranks


@dataclasses.dataclass(eq=False)
class Table:
    name: str
    rows: int
    width: int
    processes: Communicator
    process_set: RankSet | None
    codec: Codec
    is_reduced: bool = False
    """Whether a distributed tape or a hook has ever handled its gradient."""

    @property
    def shard_shape(self) -> tuple[int, int]:
        """It is the same on all ranks, so the last row of some is spare."""
        return -(-self.rows // self.processes.size), self.width

    @functools.cached_property
    def spans(self) -> list[slice]:
        step = max(_SPAN_VALUES // self.width, 1)
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]


class WholeRows(Whole):
    """A table, or an optimizer's state for one."""

    def __init__(self, table: Table, shard: tf.Variable) -> None:
        super().__init__((table.rows, table.width), shard.dtype.name)
        self._table, self._shard, self.spans = table, shard, table.spans
        self._mapped: tf.Variable | None = None
        self.remedy = (
            f"This rank holds only a part of the table of {table.name!r}. To save or export it, "
            "have all ranks enter `with hvd.gathered_state(model):`, and let one save inside it."
        )

    @property
    def processes(self) -> Communicator:
        return self._table.processes

    def as_variable(self) -> tf.Variable:
        """Returns the gathered rows, which stay in their temporary file."""
        if self._mapped is None:
            self._mapped = tf_compat.plain_variable(self.require_gathered().as_tensor(), HOST)
        return self._mapped

    def forget_value(self) -> None:
        super().forget_value()
        if self._mapped is not None:
            handle, self._mapped = weakref.ref(self._mapped.handle), None
            # The search for traces is slow, and can only find one if the handle is still held.
            if (held := handle()) is not None:
                tf_compat.forget_traces_that_use(held)

    def gather(self, span: Span) -> np.ndarray:
        owners, _, places = self._locate(span)
        own = self._shard.sparse_read(places)
        with tf.device(HOST):
            (by_owner,), _ = allgather(self.processes, [tf.identity(own)])
        rows = np.empty(by_owner.shape, self.dtype)
        rows[np.argsort(owners, kind="stable")] = by_owner
        return rows

    def take_own(self, span: Span, values: np.ndarray) -> None:
        _, is_own, places = self._locate(span)
        self._shard.scatter_update(tf.IndexedSlices(values[is_own], places))
        tf_compat.allow_reading_in_place(self._shard)

    def _locate(self, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each row's owner, whether that is this rank, and the places of those that are."""
        assert isinstance(span, slice)
        ids, processes = np.arange(span.start, span.stop), self.processes
        is_own = (owners := owners_of(ids, processes.size)) == processes.rank
        return owners, is_own, ids[is_own] // processes.size
