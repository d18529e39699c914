"""Turns a wave's messages into two native ops: one that starts them, and one that awaits them.

They travel on a side stream meanwhile. The same pair serves eagerly, in a graph and under XLA, and
the ranks may differ in that. `src/nccl_ops.cc` has the layout of the settings.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm.backends.compiling import ProgramTransport
from hvdtape._comm.messages import Message
from hvdtape._comm.pending import Pending
from hvdtape._comm.programs import ProgramCall
from hvdtape._comm.transport import Transport
from hvdtape._compat.ops import Max, Min, Product, Sum
from hvdtape._compat.placement import HOST
from hvdtape._native import ops
from hvdtape._native.ledger import Cost

_ALLREDUCE, _REDUCESCATTER, _ALLGATHER, _ALLTOALL, _BROADCAST, _CHECK = range(6)
NCCL_TYPES = {tf.uint8: 1, tf.int64: 4, tf.float16: 6, tf.float32: 7, tf.float64: 8}
NCCL_OPERATIONS = {Sum: 0, Product: 1, Max: 2, Min: 3}


class Link(NamedTuple):
    """A communicator of NCCL, as the ops need it."""

    group: int
    device: str
    slots: Iterator[int]
    """Numbers that pair the op that starts a wave with the op that waits for it."""


class _Transfer(NamedTuple):
    words: Sequence[int | tf.Tensor]
    source: tf.Tensor
    length: int | None = None
    """The length of the result, which is a vector unless it overwrites the source."""

    @property
    def is_in_place(self) -> bool:
        return self.words[0] in (_ALLREDUCE, _BROADCAST, _CHECK)

    @property
    def result(self) -> tf.TensorSpec:
        shape = self.source.shape if self.is_in_place else [self.length]
        return tf.TensorSpec(shape, self.source.dtype)


class _Wave:
    def __init__(self) -> None:
        self.transfers: list[_Transfer] = []
        self.started: Pending[list[tf.Tensor]] | None = None


class NcclTransport(Transport):
    """Sends a call that the ranks have agreed on. Messages in host memory go through `host`."""

    def __init__(self, link: Link, host: Transport) -> None:
        super().__init__(host.engine)
        self._link, self._host = link, host
        self._token: tf.Tensor | int = 0
        self._wave = _Wave()

    def start(
        self, message: Message, inputs: Sequence[tf.Tensor], early: bool
    ) -> Pending[tf.Tensor]:
        if message.on_host:
            return self._host.start(message, inputs, early=False)
        tensor, *counts = inputs
        if tensor.dtype == tf.int32:  # TensorFlow keeps int32 tensors in host memory.
            total = self.start(message, [tf.cast(tensor, tf.int64)], early)
            return total.then(functools.partial(tf.cast, dtype=tf.int32))
        transfer, shape = _transfer(message, tensor, counts, self.engine.size)

        def finish(result: tf.Tensor) -> tf.Tensor:
            with self.scope():
                result = result if transfer.is_in_place else tf.reshape(result, shape)
            return result if message.divisor == 1 else result / message.divisor

        return self._add(transfer).then(finish)

    def check(self, has_failed: tf.Tensor, message: int) -> None:
        """If `has_failed`, makes the ranks' next call raise the ledger's message with that
        number."""
        self._add(_Transfer([_CHECK, 0, message], tf.cast(has_failed, tf.float32))).done()

    def flush(self) -> None:
        wave, self._wave = self._wave, _Wave()
        if not (transfers := wave.transfers):
            return
        settings = [self._link.group, next(self._link.slots)]
        words = [word for transfer in transfers for word in transfer.words]
        sources, specs = [t.source for t in transfers], [t.result for t in transfers]
        in_place = {place: place for place, t in enumerate(transfers) if t.is_in_place}
        results = self._run_native(
            ops.NativeOp("Start", settings + words, sources, specs, in_place)
        )
        # The wait holds on to the sources, or XLA would reuse their memory while they travel.
        held = [*results, *(t.source for t in transfers if not t.is_in_place)]
        same = {place: place for place in range(len(results))}
        done = ops.NativeOp("Done", settings, held, specs, same)
        wave.started = Pending(functools.partial(self._run_native, done))
        transfers.clear()

    def received(self) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(self._token), *self._host.received()]

    def _add(self, transfer: _Transfer) -> Pending[tf.Tensor]:
        wave, place = self._wave, len(self._wave.transfers)
        wave.transfers.append(transfer)

        def finish() -> tf.Tensor:
            if wave.started is None:
                self.flush()
            assert wave.started
            return wave.started.done()[place]

        return Pending(finish)

    def _run_native(self, op: ops.NativeOp) -> list[tf.Tensor]:
        self.await_turn()
        with self.scope(), tf.device(self._link.device):
            self._token, *found = ops.run_on_device(
                op.name, self._token, op.settings, op.inputs, op.results
            )
        return found


class NcclGraphTransport(NcclTransport):
    """Sends nothing before the ranks have agreed, since only an abort can end an NCCL
    collective."""

    def __init__(
        self,
        link: Link,
        host: Transport,
        agree: Callable[[Sequence[tf.Tensor]], tf.Tensor | tf.Operation],
        conclude: Callable[[Sequence[tf.Tensor | tf.Operation], Cost], object],
    ) -> None:
        """`agree` adds the ops that compare the headers, after the tensors that it is given."""
        super().__init__(link, host)
        self._agree, self._conclude = agree, conclude
        self._agreed: list[tf.Tensor | tf.Operation] = []

    def flush(self) -> None:
        if self._wave.transfers and not self._agreed:
            self._agreed = [self._agree([transfer.source for transfer in self._wave.transfers])]
        with tf.control_dependencies(self._agreed):
            super().flush()

    def agreed(self) -> Sequence[tf.Tensor | tf.Operation]:
        return self._agreed

    def received(self) -> list[tf.Tensor]:
        return []  # `end` seals the call, so the backend has nothing to wait for.

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        sent = [self._token] if self._agreed else [self._agree(())]
        self._conclude([*sent, *self._host.received()], cost)


class NcclProgramTransport(ProgramTransport, NcclTransport):
    def __init__(self, link: Link, host: Transport, call: ProgramCall) -> None:
        super().__init__(link, host)
        self.call = call


def _transfer(
    message: Message, tensor: tf.Tensor, counts: Sequence[tf.Tensor], size: int
) -> tuple[_Transfer, tf.TensorShape | tf.Tensor]:
    """Describes a message for the native op, and returns that with the shape of the result."""
    if message.collective == "broadcast":
        return _Transfer([_BROADCAST, 0, message.root], tensor), tensor.shape
    if message.collective == "allreduce":
        words = [_ALLREDUCE, NCCL_TYPES[tensor.dtype], NCCL_OPERATIONS[message.op]]
        return _Transfer(words, tensor), tensor.shape
    rows, *row = tensor.shape
    row_bytes = tensor.shape[1:].num_elements() * tensor.dtype.size
    if counts:
        kind, *lengths = (_ALLGATHER, *counts) if len(counts) == 1 else (_ALLTOALL, *counts[:2])
        with tf.device(HOST):
            total = tf.reduce_sum(lengths[-1], keepdims=True)
            shape = tf.concat([total, tf.constant(row, tf.int64)], 0)
            return _Transfer([kind, 0, 0, *(found * row_bytes for found in lengths)], tensor), shape
    if message.collective == "reducescatter":
        words, rows = [_REDUCESCATTER, NCCL_TYPES[tensor.dtype], NCCL_OPERATIONS[Sum]], rows // size
    elif message.collective == "allgather":
        incoming = message.splits or [rows] * size
        words, rows = [_ALLGATHER, 0, 0, *(count * row_bytes for count in incoming)], sum(incoming)
    else:
        words = [_ALLTOALL, 0, 0, *[rows // size * row_bytes] * (2 * size)]
    shape = tf.TensorShape([rows, *row])
    return _Transfer(words, tensor, shape.num_elements()), shape
