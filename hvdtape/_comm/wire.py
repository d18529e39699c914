"""The wire is the seam between the collectives and a backend. A call sends all through one.

Each method starts a collective, and returns a `Pending`. This class builds them from an engine's
plain messages: it gives each a key, handles any dtype, and counts the bytes. A backend that can do
better subclasses it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm import chunks, ownership
from hvdtape._comm.engines.protocol import MAX_COUNTED_BYTES
from hvdtape._comm.host import branch
from hvdtape._comm.messages import Collective, Message
from hvdtape._comm.ownership import Part, Piece, Wholes
from hvdtape._comm.payloads import BucketLayout, Format, Terms
from hvdtape._comm.pending import Pending
from hvdtape._comm.transport import Transport
from hvdtape._comm.weights import Weight, weigh
from hvdtape._compat.ops import ReduceOp, Sum
from hvdtape._compat.placement import HOST, on_host, outside_xla, will_be_split
from hvdtape._compat.traces import Traced, Traces, trace
from hvdtape._native import ops
from hvdtape._native.ledger import Ledger

_WORDS = {1: tf.uint8, 2: tf.float16, 4: tf.float32, 8: tf.float64}
_REDUCIBLE = (tf.int32, tf.int64, tf.float32, tf.float64)
_WORTH_A_BRANCH = 1 << 16  # Below this size, multiplying is faster than a branch that skips it.


def reducible(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed."""
    if dtype in _REDUCIBLE:
        return dtype
    if dtype.is_floating or dtype.is_integer:
        return tf.float32 if dtype.is_floating else tf.int64
    raise TypeError(f"A tensor of {dtype.name} cannot be reduced. Cast it to a real number type.")


class Pacing(NamedTuple):
    """How a backend wants a call's buckets grouped into waves, and spread over the step."""

    most_waves: int = 8
    """The limit is low by default, because each wave may end an XLA program, and so cost a
    launch."""
    least_wave_bytes: int | None = None
    """The least size of a wave. None stands for the size of a bucket."""
    waves_under_way: float = math.inf
    bytes_under_way: int = 0
    """A wave is awaited, which frees its memory, once this many bytes and `waves_under_way` waves
    have started after it."""
    closes_buckets: bool = False
    """Whether a wave closes its half-filled buckets. A gradient that waits for a later wave keeps
    alive the activations that it is computed from."""

    def wave_bytes(self, total_bytes: int, bucket_bytes: int) -> float:
        return max(total_bytes / self.most_waves, self.least_wave_bytes or bucket_bytes)


class Wire:
    pacing = Pacing()

    def __init__(self, transport: Transport, prefix: str, ledger: Ledger, traces: Traces) -> None:
        self.transport = transport
        self.rank, self.size = transport.engine.rank, transport.engine.size
        self.confirm = transport.confirm
        self._ledger = ledger
        self._keys = (f"hvdtape_{prefix}_{index}" for index in itertools.count())
        self._traces = traces
        self._calls_before: tf.Tensor | None = None
        self._early = False
        self._fixed_bytes = 0
        self._varying_bytes: list[tf.Tensor] = []

    @property
    def sums_float16(self) -> bool:
        """Whether a `narrow` allreduce sums float16, and takes the maximum of uint8."""
        return self.transport.engine.sums_float16

    @property
    def prefers_allreduce(self) -> bool:
        """Whether 16-bit values travel faster by `allreduce` than by the other collectives."""
        return self.transport.engine.prefers_allreduce

    @property
    def bytes_sent(self) -> int | tf.Tensor:
        with self.transport.scope(), tf.device(HOST):
            return sum(self._varying_bytes, self._fixed_bytes)

    @contextlib.contextmanager
    def sending_early(self) -> Iterator[None]:
        """Lets messages leave before the header. Their results must then pass through `confirm`."""
        before, self._early = self._early, True
        try:
            yield
        finally:
            self._early = before

    def flush(self) -> None:
        """Ends a wave. The messages started so far are sent, together if the backend can do
        that."""
        self.transport.flush()

    # Reductions in a codec's format.

    def packs(self, codec: Format) -> bool:
        """Whether small tensors are worth copying into buckets."""
        return True

    def reduce(self, codec: Format, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        """Reduces values in the codec's format. Every member gets the same bits."""
        return codec.reduce(self, values, terms)

    def join_factor(self) -> tf.Tensor | None:
        """Returns the factor that corrects a finished average for the ranks that have joined."""
        return self.transport.join_factor(self._ledger)

    def applies_join_factor(self, codec: Format) -> bool:
        """Whether `reduce` applies the join factor itself."""
        return False

    def scatters_well(self, parts: Sequence[Part]) -> bool:
        """Whether `reduce_to_owners` sends less for these parts than `reduce` would."""
        return ownership.is_even(parts, self.size)

    def reduce_to_owners(
        self,
        codec: Format,
        layout: BucketLayout,
        parts: Sequence[Part],
        wholes: Wholes,
        terms: Terms,
    ) -> Pending[list[tf.Tensor]]:
        """A reducescatter. Returns, for each of this member's parts, a vector of its pieces'
        sums."""
        # Each piece starts a new block, so that no two tensors share a scale.
        block = 1 if codec.encoding == "exact" else ops.BLOCK
        rows = ownership.pieces_by_owner(parts, self.size)
        matrix = ownership.in_rows(rows, wholes, block)
        column_bytes = block * self.size * layout.dtype.size
        most_bytes = min(layout.max_bytes, MAX_COUNTED_BYTES)
        spans = chunks.cut(matrix.shape[1] // block, column_bytes, most_bytes)
        columns = [matrix[:, s.start * block : s.stop * block] for s in spans if len(spans) > 1]
        sums = [
            codec.reduce_to_owners(self, tf.reshape(m, [-1]), terms) for m in columns or [matrix]
        ]

        def finish() -> list[tf.Tensor]:
            total = ownership.join([pending.done() for pending in sums])
            found = ownership.out_of_row(total, rows[int(self.rank)], block)
            own = (part for part in parts if part.owner == self.rank)
            return [ownership.join([found[piece] for piece in part.pieces]) for part in own]

        return Pending(finish, lambda: [pending.advance() for pending in sums])

    def share(
        self, parts: Sequence[Part], own: Sequence[tf.Tensor], dtype: tf.DType
    ) -> Pending[Wholes]:
        """An allgather of the parts. Takes this member's, and returns a vector for each whole
        tensor."""
        rank, sizes = int(self.rank), ownership.sizes_by_owner(parts, self.size)
        # NCCL has a faster collective for equal lengths.
        lengths = [max(sizes)] * self.size if ownership.is_even(parts, self.size) else sizes
        flat = [tf.reshape(values, [-1]) for values in own]
        flat += ownership.zeros(lengths[rank] - sizes[rank], dtype)
        vector, messages = ownership.join(flat or [tf.zeros([0], dtype)]), []
        for span in chunks.cut(max(lengths), dtype.size * self.size):
            counts = [len(range(length)[span]) for length in lengths]
            gathered = self.allgather(vector if counts == lengths else vector[span], counts)
            messages.append(gathered.then(functools.partial(tf.split, num_or_size_splits=counts)))

        def finish() -> Wholes:
            found: dict[Piece, tf.Tensor] = {}
            for owner, row in enumerate(ownership.pieces_by_owner(parts, self.size)):
                if row:
                    received = ownership.join([message.done()[owner] for message in messages])
                    found |= ownership.out_of_row(received, row)
            awaited = ownership.awaited_by(rank, parts).items()
            return {whole: ownership.join([found[p] for p in row]) for whole, row in awaited}

        return Pending(finish)

    # Plain messages, from which the codecs build their reductions.

    def allreduce(
        self, tensor: tf.Tensor, op: ReduceOp, divisor: int = 1, *, narrow: bool = False
    ) -> Pending[tf.Tensor]:
        """Reduces in a dtype of 32 bits or more. With `narrow`, float16 and uint8 travel as they
        are, if the backend can reduce them."""
        if tensor.dtype.is_integer and divisor != 1:
            return self.allreduce(tensor, op).then(lambda total: total // divisor)
        has_it = tensor.dtype == (tf.float16 if op is Sum else tf.uint8)
        keep = narrow and has_it and self.sums_float16
        sent = tensor if keep else tf.cast(tensor, reducible(tensor.dtype))
        message = Message("allreduce", f"{next(self._keys)}_{op.value}", op, divisor)
        total = self._start(message, [sent], 2 * (self.size - 1) / self.size, sent.shape)
        return total.then(functools.partial(tf.cast, dtype=tensor.dtype))

    def reducescatter(self, tensor: tf.Tensor) -> Pending[tf.Tensor]:
        """Splits the rows evenly between the members, and returns the sum of this member's rows."""
        message = Message("reducescatter", f"{next(self._keys)}_reducescatter")
        shape = tf.TensorShape([tensor.shape[0] // self.size, *tensor.shape[1:]])
        return self._start(message, [tensor], (self.size - 1) / self.size, shape)

    def allgather(self, tensor: tf.Tensor, rows: Sequence[int] = ()) -> Pending[tf.Tensor]:
        """Concatenates the members' tensors. `rows` has their lengths, if those differ."""
        total = sum(rows) if rows else tensor.shape[0] and tensor.shape[0] * self.size
        return self._move("allgather", tensor, self.size - 1, [total], splits=tuple(rows))

    def alltoall(self, tensor: tf.Tensor, counts: Sequence[tf.Tensor] = ()) -> Pending[tf.Tensor]:
        """Sends equal parts, or with `counts` those that `chunks.alltoall` describes."""
        copies = (self.size - 1) / self.size
        if counts:
            return self._move("alltoallv", tensor, copies, [None], counts=counts)
        return self._move("alltoall", tensor, copies, [])

    def broadcast(self, tensor: tf.Tensor, root: int) -> Pending[tf.Tensor]:
        spans = chunks.cut(tensor.shape.num_elements() or 0, tensor.dtype.size)
        if len(spans) <= 1:
            return self._move("broadcast", tensor, 1, [], root)
        flat = tf.reshape(tensor, tf.constant([-1], tf.int64))
        parts = [self.broadcast(flat[span], root) for span in spans]
        return Pending(lambda: tf.reshape(tf.concat([p.done() for p in parts], 0), tensor.shape))

    # Rows whose number a trace does not know.

    def gather_rows(self, tensor: tf.Tensor, most_rows: int | None = None) -> Pending[tf.Tensor]:
        """Gathers rows. If `most_rows` from each member might not fit one message, it counts them
        first."""
        row_bytes = (tensor.shape[1:].num_elements() or math.inf) * tensor.dtype.size
        if (most_rows or math.inf) * row_bytes * self.size > self._most_uncounted_bytes:
            return self.gather_counted([tensor])[0][0]
        return self._move("allgather", tensor, self.size - 1, [None])

    def gather_counted(
        self, tensors: Sequence[tf.Tensor]
    ) -> tuple[list[Pending[tf.Tensor]], tf.Tensor]:
        """Gathers rows, and also returns each member's count of them, with a column for each
        tensor."""
        with outside_xla():
            shapes = [tf.shape(tensor, tf.int64) for tensor in tensors]
            with tf.device(HOST):
                own = tf.stack([shape[0] for shape in shapes])[None]
                counts = self.exchange_counts("allgather", own, after=tensors[0])
                columns = tf.unstack(counts, axis=1)
        kind: Collective = "allgatherv" if self._most_uncounted_bytes < math.inf else "allgather"
        pairs = zip(tensors, columns, strict=True)
        return [self._move(kind, t, self.size - 1, [None], counts=[c]) for t, c in pairs], counts

    def exchange_counts(
        self, collective: Collective, counts: tf.Tensor, after: tf.Tensor
    ) -> tf.Tensor:
        """Sends a small int64 matrix on the host, with the header, once `after` is ready."""
        message = Message(collective, f"{next(self._keys)}_counts", on_host=True)
        with outside_xla(), self.sending_early():
            with tf.device(None):
                ready = tf.identity(after)
            with tf.device(HOST), tf.control_dependencies([ready]):
                shape = tf.TensorShape([self.size, counts.shape[1]])
                return self.confirm(self._start(message, [tf.identity(counts)], 0, shape).done())

    # For the stages of a codec.

    def call_number(self) -> tf.Tensor:
        """Returns a uint32 that differs between members and between calls, to seed rounding
        noise."""
        if self._calls_before is None:
            with on_host():
                self._calls_before = self._ledger.calls_ended()
        return tf.cast(self._calls_before, tf.uint32) * self.size + tf.cast(self.rank, tf.uint32)

    def compiled(
        self, stage: Callable[..., tf.Tensor], *constants: Hashable, also_eagerly: bool = False
    ) -> Callable[..., tf.Tensor]:
        """Binds `constants` as the first arguments of `stage`. In a graph, XLA compiles the
        result."""

        def call(*tensors: tf.Tensor) -> tf.Tensor:
            known = all(tensor.shape.is_fully_defined() for tensor in tensors)
            if (tf.executing_eagerly() and not also_eagerly) or will_be_split() or not known:
                return stage(*constants, *tensors)
            specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)

            def hvdtape_codec(*inputs: tf.Tensor) -> tf.Tensor:
                return stage(*constants, *inputs)

            make = functools.partial(trace, hvdtape_codec, specs, jit_compile=True)
            return self._traces.get((stage, constants, specs), make)(*tensors)

        return call

    def weigh(self, tensor: tf.Tensor, weight: Weight | None) -> tf.Tensor:
        """As `weigh`, but an uncompiled graph skips a large pass while the factor is 1."""
        if weight is None:
            return tensor
        small = (tensor.shape.num_elements() or 0) < _WORTH_A_BRANCH
        if small or weight.is_needed is None or will_be_split():
            return weigh(tensor, weight.factor)
        dtype = tensor.dtype
        branches = self._traces.get((weigh, dtype), functools.partial(_weighing_or_not, dtype))
        result = branch(weight.is_needed(), *branches, [tensor, weight.factor])
        result.set_shape(tensor.shape)
        return result

    def _kernel_options(
        self, encoding: ops.Encoding, dtype: tf.DType, terms: Terms
    ) -> ops.KernelOptions:
        salt = terms.number * self.size + int(self.rank)
        return ops.KernelOptions(encoding, dtype, terms.op, terms.divisor, salt)

    def _count_as_ring(self, tensor: tf.Tensor, reduction: ops.KernelOptions) -> None:
        self._count(tensor, 2 * (self.size - 1) / self.size, reduction.encoded_bytes)

    @property
    def _most_uncounted_bytes(self) -> float:
        return self.transport.engine.max_bytes or math.inf

    def _move(
        self,
        collective: Collective,
        tensor: tf.Tensor,
        copies: float,
        rows: list[int | None],
        root: int = 0,
        counts: Sequence[tf.Tensor] = (),
        splits: Sequence[int] = (),
    ) -> Pending[tf.Tensor]:
        dtype = tensor.dtype
        move = functools.partial(
            self._move,
            collective,
            copies=copies,
            rows=rows,
            root=root,
            counts=counts,
            splits=splits,
        )
        if dtype == tf.bool:
            return move(tf.cast(tensor, tf.uint8)).then(functools.partial(tf.cast, dtype=dtype))
        if dtype.is_complex:  # XLA cannot reinterpret their bits.
            pairs = move(tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1))
            return pairs.then(lambda found: tf.complex(*tf.unstack(found, 2, axis=-1)))
        if not dtype.is_numeric:
            raise TypeError(
                f"A tensor of {dtype.name} cannot be sent. Use hvd.broadcast_object or "
                "hvd.allgather_object."
            )

        def restore(words: tf.Tensor) -> tf.Tensor:
            with self.transport.scope():
                return tf.bitcast(words, dtype)

        message = Message(collective, f"{next(self._keys)}_{collective}", root=root, splits=splits)
        with self.transport.scope():
            words = tf.bitcast(tensor, _WORDS[dtype.size])
        shape = tf.TensorShape(rows).concatenate(words.shape[len(rows) :])
        return self._start(message, [words, *counts], copies, shape).then(restore)

    def _start(
        self, message: Message, inputs: list[tf.Tensor], copies: float, shape: tf.TensorShape
    ) -> Pending[tf.Tensor]:
        """`copies` is how many times the first input's bytes leave this member."""

        def shaped(result: tf.Tensor) -> tf.Tensor:
            result.set_shape(shape)
            return result

        with self.transport.scope():
            self._count(inputs[0], copies, lambda values: values * inputs[0].dtype.size)
            return self.transport.start(message, inputs, self._early).then(shaped)

    def _count(
        self, tensor: tf.Tensor, copies: float, bytes_of: Callable[[tf.Tensor], tf.Tensor]
    ) -> None:
        if tensor.shape.is_fully_defined():
            self._fixed_bytes += round(bytes_of(tensor.shape.num_elements()) * copies)
            return
        elements = tf.size(tensor, tf.int64)  # Its result is in host memory.
        with tf.device(HOST):
            scaled = tf.cast(bytes_of(elements), tf.float64) * copies
            self._varying_bytes.append(tf.cast(scaled, tf.int64))


def _weighing_or_not(dtype: tf.DType) -> tuple[Traced, Traced]:
    specs = [tf.TensorSpec(None, dtype), tf.TensorSpec([], tf.float32)]
    return trace(weigh, specs), trace(lambda tensor, factor: tensor, specs)
