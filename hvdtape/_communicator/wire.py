"""What the body of a call sends with: gives each message a key, takes any dtype, counts bytes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from hvdtape._base.ops import ReduceOp, Sum
from hvdtape._base.placement import HOST, cut_after, on_host, outside_xla, will_be_split
from hvdtape._base.traces import Traced, Traces, trace
from hvdtape._communicator import pieces
from hvdtape._communicator.host import branch
from hvdtape._communicator.locality import Locality
from hvdtape._communicator.messages import Collective, Message
from hvdtape._communicator.transports import HostCollective, Transport
from hvdtape._communicator.weights import Weight, weigh
from hvdtape._engines.shared_memory import SharedMemoryEngine
from hvdtape._native import ops
from hvdtape._native.ledger import Ledger

_WORDS = {1: tf.uint8, 2: tf.float16, 4: tf.float32, 8: tf.float64, 16: tf.float64}
_REDUCIBLE = (tf.int32, tf.int64, tf.float32, tf.float64)
_WORTH_A_BRANCH = 1 << 16  # Fewer values are multiplied faster than a branch is taken.


def reducible(dtype: tf.DType) -> tf.DType:
    """The dtype in which values of `dtype` are summed."""
    if dtype in _REDUCIBLE:
        return dtype
    if dtype.is_floating or dtype.is_integer:
        return tf.float32 if dtype.is_floating else tf.int64
    raise TypeError(f"A tensor of {dtype.name} cannot be reduced. Cast it to a real number type.")


class Wire:
    def __init__(
        self, transport: Transport, prefix: str, traces: Traces, ledger: Ledger, locality: Locality
    ) -> None:
        self.engine = transport.engine
        self.size = self.engine.size
        self.ledger = ledger
        self.locality = locality
        self.gate = transport.gate
        self.received: list[tf.Tensor] = []
        self.confirm = transport.confirm
        self._transport = transport
        self._keys = (f"hvdtape_{prefix}_{index}" for index in itertools.count())
        self._traces = traces
        self._calls_before: tf.Tensor | None = None
        self._early = False
        self._before_cut = 0
        self._fixed_bytes = 0
        self._varying_bytes: list[tf.Tensor] = []

    @property
    def bytes_sent(self) -> int | tf.Tensor:
        with outside_xla(), tf.device(HOST):
            return sum(self._varying_bytes, self._fixed_bytes)

    @contextlib.contextmanager
    def sending_early(self) -> Iterator[None]:
        """Messages need not wait for the header. What they give must pass through `confirm`."""
        before, self._early = self._early, True
        try:
            yield
        finally:
            self._early = before

    def allreduce(
        self, tensor: tf.Tensor, op: ReduceOp, divisor: int = 1, *, narrow: bool = False
    ) -> tf.Tensor:
        """Reduces in a wide dtype, unless `narrow` asks for one that the engine has."""
        if tensor.dtype.is_integer and divisor != 1:
            return self.allreduce(tensor, op) // divisor
        has_it = tensor.dtype == (tf.float16 if op is Sum else tf.uint8)
        keep = narrow and has_it and self.engine.sums_float16
        sent = tensor if keep else tf.cast(tensor, reducible(tensor.dtype))
        message = Message("allreduce", f"{next(self._keys)}_{op.value}", op, divisor)
        total = self._send(message, [sent], 2 * (self.size - 1) / self.size, sent.shape)
        return tf.cast(total, tensor.dtype)

    def reducescatter(self, tensor: tf.Tensor) -> tf.Tensor:
        """The sum of this member's rows. All have equally many, of a dtype that the engine sums."""
        message = Message("reducescatter", f"{next(self._keys)}_reducescatter")
        shape = tf.TensorShape([tensor.shape[0] // self.size, *tensor.shape[1:]])
        return self._send(message, [tensor], (self.size - 1) / self.size, shape)

    def reduce_in_place(
        self,
        tensors: Sequence[tf.Tensor],
        reduction: ops.Reduction,
        factor: tf.Tensor | None,
        ready: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        """On one host. It takes any number of tensors, and packs none."""
        assert isinstance(self.engine, SharedMemoryEngine)
        for tensor in tensors:
            self.count_as_ring(tensor, reduction)
        reduce = functools.partial(self.engine.reduce_in_place, reduction, factor, tensors)
        return self.among_host(reduce, ready)

    def among_host(self, collective: HostCollective, ready: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        results = self._transport.among_host(collective, ready)
        self.received += results[:1]
        return results

    def send_parts(self, vector: tf.Tensor, lengths: Sequence[int], incoming: int) -> tf.Tensor:
        """An alltoall whose lengths a trace knows. It is left to the caller to count."""
        message = Message("alltoall", f"{next(self._keys)}_parts", splits=tuple(lengths))
        return self._send(message, [vector], 0, tf.TensorShape([incoming]))

    def count_bytes(self, count: int) -> None:
        self._fixed_bytes += count

    def count_as_ring(self, tensor: tf.Tensor, reduction: ops.Reduction) -> None:
        self._count(tensor, 2 * (self.size - 1) / self.size, reduction.encoded_bytes)

    def allgather(
        self, tensor: tf.Tensor, rows: int | None = None, most_rows: int | None = None
    ) -> tf.Tensor:
        """`rows` is the length of the result, and `most_rows` the most that a member can have.

        Without either, the members first learn whether they must send in pieces.
        """
        row_bytes = (tensor.shape[1:].num_elements() or math.inf) * tensor.dtype.size
        most_bytes = (most_rows or math.inf) * row_bytes * self.size
        if rows is None and most_bytes > (self.engine.max_bytes or math.inf):
            return self.allgather_each([tensor])[0][0]
        return self._move("allgather", tensor, self.size - 1, [rows])

    def allgather_each(self, tensors: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Also returns how many rows each member had, with a column for each tensor."""
        with outside_xla():
            shapes = [tf.shape(tensor, tf.int64) for tensor in tensors]
            with tf.device(HOST):
                own = tf.stack([shape[0] for shape in shapes])[None]
                counts = self.exchange_counts("allgather", own, after=tensors[0])
                columns = tf.unstack(counts, axis=1)
        kind: Collective = "allgatherv" if self.engine.max_bytes else "allgather"
        pairs = zip(tensors, columns, strict=True)
        return [self._move(kind, t, self.size - 1, [None], counts=[c]) for t, c in pairs], counts

    def alltoall(self, tensor: tf.Tensor, counts: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """The parts are equal, unless there are `counts`, which are those of `pieces.alltoall`."""
        copies = (self.size - 1) / self.size
        if counts:
            return self._move("alltoallv", tensor, copies, [None], counts=counts)
        return self._move("alltoall", tensor, copies, [])

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        parts = pieces.cut(tensor.shape.num_elements() or 0, tensor.dtype.size)
        if len(parts) <= 1:
            return self._move("broadcast", tensor, 1, [], root)
        flat = tf.reshape(tensor, tf.constant([-1], tf.int64))
        return tf.reshape(
            tf.concat([self.broadcast(flat[p], root) for p in parts], 0), tensor.shape
        )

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
                return self.confirm(self._send(message, [tf.identity(counts)], 0, shape))

    def await_all_members(self) -> None:
        """A message on the host, which each member sends once it has received all others."""
        message = Message("allreduce", f"{next(self._keys)}_seal", on_host=True)
        with on_host(), tf.control_dependencies(self.received):
            self._send(message, [tf.identity([0])], 0, tf.TensorShape([1]))

    def cut(self) -> None:
        """Under XLA, lets the messages since the last cut leave while the step goes on."""
        if will_be_split() and (messages := self.received[self._before_cut :]):
            cut_after(messages)
        self._before_cut = len(self.received)

    def call_number(self) -> tf.Tensor:
        """A uint32 that differs between members, and from one call to the next."""
        if self._calls_before is None:
            with on_host():
                self._calls_before = self.ledger.calls_ended()
        calls, rank = self._calls_before, self.engine.rank
        return tf.cast(calls, tf.uint32) * self.size + tf.cast(rank, tf.uint32)

    def compiled(
        self, stage: Callable[..., tf.Tensor], *constants: Hashable, also_eagerly: bool = False
    ) -> Callable[..., tf.Tensor]:
        """`stage`, with its first arguments given. In a graph, XLA compiles it."""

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

    def _move(
        self,
        collective: Collective,
        tensor: tf.Tensor,
        copies: float,
        rows: list[int | None],
        root: int = 0,
        counts: Sequence[tf.Tensor] = (),
    ) -> tf.Tensor:
        if tensor.dtype == tf.bool:
            moved = self._move(collective, tf.cast(tensor, tf.uint8), copies, rows, root, counts)
            return tf.cast(moved, tf.bool)
        if not tensor.dtype.is_numeric:
            raise TypeError(
                f"A tensor of {tensor.dtype.name} cannot be sent. Use hvd.broadcast_object or "
                "hvd.allgather_object."
            )
        message = Message(collective, f"{next(self._keys)}_{collective}", root=root)
        with outside_xla():
            words = tf.bitcast(tensor, _WORDS[tensor.dtype.size])
            shape = tf.TensorShape(rows).concatenate(words.shape[len(rows) :])
            return tf.bitcast(self._send(message, [words, *counts], copies, shape), tensor.dtype)

    def _send(
        self, message: Message, inputs: list[tf.Tensor], copies: float, shape: tf.TensorShape
    ) -> tf.Tensor:
        """`copies` is how many times the first input's bytes leave this member."""
        with outside_xla():
            self._count(inputs[0], copies, lambda values: values * inputs[0].dtype.size)
            result = self._transport.send(message, inputs, self._early)
        result.set_shape(shape)
        self.received.append(result)
        return result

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
