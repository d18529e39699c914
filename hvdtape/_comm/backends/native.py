"""The backends whose native ops read a step's tensors where they are, in host memory."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from hvdtape._comm.backends.compiling import CompilingBackend
from hvdtape._comm.backends.native_transports import NativeProgramTransport, TokenTransport
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.native import NativeEngine
from hvdtape._comm.ownership import Part, Wholes
from hvdtape._comm.payloads import BucketLayout, Format, Terms
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.programs import Epilogue, ProgramCall
from hvdtape._comm.transport import Checks, GraphTransport, Transport
from hvdtape._comm.wire import Wire
from hvdtape._compat.placement import HOST, on_host, runs_on_host, will_be_split
from hvdtape._native import library, ops
from hvdtape._native.group import NativeGroup
from hvdtape._native.ledger import Cost, Ledger


class NativeBackend(CompilingBackend):
    engine: NativeEngine
    device = HOST

    def __init__(self, group: NativeGroup, ledger: Ledger) -> None:
        super().__init__(NativeEngine(group, ledger.number), ledger)
        self.groups = [group]

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        return TokenTransport(checks, call, inputs)

    def program_transport(self, call: ProgramCall) -> NativeProgramTransport:
        return NativeProgramTransport(self.engine, self.ledger.number, call)

    def compiles_calls(self) -> bool:
        return will_be_split() and runs_on_host() and library.load().has_custom_calls

    def announce(self, checks: Checks, call: Call | None) -> tuple[tf.Operation, Epilogue]:
        if call is None:
            with on_host():
                (token,) = ops.run("Expect", checks.order.token(), [self.ledger.number])
            return token.op, functools.partial(checks.order.leave, ())
        header = TokenTransport(checks, call, ())
        return header.agreement(()).op, functools.partial(header.end, (), Cost(calls=0))

    def require(self, condition: tf.Tensor, message: str) -> list[tf.Operation]:
        """In an XLA program, raises once that has ended."""
        if not self.compiles_calls():
            return super().require(condition, message)

        def raise_if_failed() -> None:
            with on_host():
                ops.run("Raise", 0, [self.ledger.number])

        settings = [self.ledger.number, *ops.as_words(message)]
        check = ProgramCall(self, epilogue=raise_if_failed)
        check.add(ops.NativeOp("Check", settings, [tf.cast(~condition, tf.float32)]))
        check.end()
        return []


@dataclasses.dataclass
class Batch:
    """Tensors that one op reduces."""

    reduction: ops.KernelOptions
    factor: tf.Tensor
    tensors: list[tf.Tensor] = dataclasses.field(default_factory=list)
    totals: Pending[list[tf.Tensor]] | None = None


class NativeWire(Wire):
    """Reduces all of a wave's tensors in one op, and packs none."""

    def __init__(self, transport: Transport, prefix: str, backend: NativeBackend) -> None:
        super().__init__(transport, prefix, backend.ledger, backend.traces)
        self._group = backend.engine.group.number
        self._batches: dict[ops.KernelOptions, Batch] = {}

    def flush(self) -> None:
        batches, self._batches = self._batches.values(), {}
        for batch in batches:
            batch.totals = self._start_batch(batch)

    def packs(self, codec: Format) -> bool:
        return not codec.encoding

    def reduce(self, codec: Format, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        if not codec.encoding:
            return super().reduce(codec, values, terms)
        reduction = self._kernel_options(codec.encoding, values.dtype, terms)
        if (key := reduction._replace(salt=0)) not in self._batches:
            self._batches[key] = Batch(reduction, terms.factor)
        batch, place = self._batches[key], len(self._batches[key].tensors)
        batch.tensors.append(values)
        self._count_as_ring(values, reduction)

        def finish() -> tf.Tensor:
            if batch.totals is None:
                batch.totals = self._reduce_now(self._batches.pop(key))
            return batch.totals.done()[place]

        return Pending(finish)

    def applies_join_factor(self, codec: Format) -> bool:
        return bool(codec.encoding)

    def scatters_well(self, parts: Sequence[Part]) -> bool:
        return True

    def reduce_to_owners(
        self,
        codec: Format,
        layout: BucketLayout,
        parts: Sequence[Part],
        wholes: Wholes,
        terms: Terms,
    ) -> Pending[list[tf.Tensor]]:
        if not codec.encoding:
            return super().reduce_to_owners(codec, layout, parts, wholes, terms)
        reduction = self._kernel_options(codec.encoding, layout.dtype, terms)
        self._fixed_bytes += reduction.encoded_bytes(
            sum(part.size for part in parts if part.owner != self.rank)
        )
        return self._start_parts(
            reduction,
            self._describe(parts, wholes, layout.dtype),
            [terms.factor, *wholes.values()],
            [tf.TensorSpec([part.size], layout.dtype) for part in parts if part.owner == self.rank],
        )

    def _start_batch(self, batch: Batch) -> Pending[list[tf.Tensor]]:
        return self._reduce_now(batch)

    def _reduce_now(self, batch: Batch) -> Pending[list[tf.Tensor]]:
        settings = batch.reduction.settings(self._ledger.number, self._group)
        op = ops.NativeOp.overwriting("Allreduce", settings, batch.factor, tensors=batch.tensors)
        return finished(self.transport.run_native(op))

    def _start_parts(
        self,
        reduction: ops.KernelOptions,
        pieces: list[int],
        inputs: Sequence[tf.Tensor],
        results: Sequence[tf.TensorSpec],
    ) -> Pending[list[tf.Tensor]]:
        settings = reduction.settings(self._ledger.number, self._group) + pieces
        return finished(
            self.transport.run_native(ops.NativeOp("Reduce", settings, inputs, results))
        )

    def _describe(
        self, parts: Sequence[Part], wholes: Mapping[int, object], dtype: tf.DType
    ) -> list[int]:
        """Encodes the parts as the `Piece` records that `host_ops.cc` reads."""
        places = {whole: place for place, whole in enumerate(wholes)}
        words, number = [], 0
        for part in parts:
            offset, is_own = 0, part.owner == self.rank
            for whole, start, size in part.pieces:
                spans = [dtype.size * count for count in (size, start, offset)]
                words += [part.owner, places.get(whole, -1), number if is_own else -1, *spans]
                offset += size
            number += is_own
        return words
