"""Ranks that are all on one host. Native ops read the tensors where they are, and pack nothing."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from hvdtape._comm import ownership
from hvdtape._comm.backends.native import GroupBackend, NativeWire
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.shared_memory import SharedMemoryEngine
from hvdtape._comm.headers import identity_of
from hvdtape._comm.messages import Message
from hvdtape._comm.ownership import Part, Wholes
from hvdtape._comm.payloads import BucketLayout, Format, Terms
from hvdtape._comm.pending import Pending, finished
from hvdtape._comm.transport import Checks, GraphTransport, HostCollective, Transport
from hvdtape._comm.wire import Pacing, Wire, reducible
from hvdtape._compat.errors import is_horovod_style
from hvdtape._compat.log import logger
from hvdtape._compat.placement import on_host, runs_on_host, will_be_split
from hvdtape._compat.traces import Traces
from hvdtape._native import library, ops
from hvdtape._native.group import Group
from hvdtape._native.ledger import Cost, Ledger


class SharedMemoryBackend(GroupBackend):
    group: Group
    description = "shared memory alone"

    def __init__(self, group: Group, ledger: Ledger) -> None:
        super().__init__(SharedMemoryEngine(group, ledger.number), ledger)
        self.group = group

    def graph_transport(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor]
    ) -> GraphTransport:
        return _TokenTransport(checks, call, inputs, self.group)

    def wire_over(self, transport: Transport, prefix: str) -> Wire:
        return SharedMemoryWire(transport, prefix, self.ledger, self.traces, self.group)

    def compiles_calls(self) -> bool:
        return will_be_split() and runs_on_host() and library.load().has_custom_calls


class _TokenTransport(GraphTransport):
    """Keeps native ops in order, by passing each the token that the one before returned."""

    def __init__(
        self, checks: Checks, call: Call, inputs: Sequence[tf.Tensor], group: Group
    ) -> None:
        super().__init__(checks, call, inputs)
        self._group = group
        self._token: tf.Tensor | None = None

    def agreement(self, ready: Sequence[tf.Tensor]) -> tf.Tensor:
        """Compares the headers in one op, which XLA can run. If they differ, it calls
        `Headers.review`."""
        if self._token is None:
            call, checks = self._call, self._checks
            code = tf.errors.FAILED_PRECONDITION if is_horovod_style() else tf.errors.UNKNOWN
            settings = checks.ledger.wait_settings(call.name, identity_of(call, True))
            settings += [self._group.number, logger.isEnabledFor(logging.DEBUG), code]
            settings += ops.as_words(json.dumps(call.to_json()))
            with on_host(), tf.control_dependencies(ready):
                agreed = ops.run("Agree", checks.order.token(), settings, (), [ops.TICKET])
            self._token, self._ticket = agreed
        return self._token

    def flush(self) -> None:
        """Does nothing, since a native op does not end an XLA program."""

    def end(self, after: Sequence[tf.Tensor], cost: Cost) -> None:
        token, ledger = self.agreement(self._inputs), self._checks.ledger
        with on_host(), tf.control_dependencies(after):
            self._checks.order.pass_on(ledger.end_call(token, self._ticket, cost))

    def received(self) -> list[tf.Tensor]:
        return []  # The token already depends on all that was received.

    def _send(self, message: Message, inputs: Sequence[tf.Tensor], early: bool) -> tf.Tensor:
        with tf.control_dependencies([token := self.agreement(self._inputs)]):
            result = message.send(self.engine, *inputs)
        with on_host(), tf.control_dependencies([result]):
            self._token = tf.identity(token)
        return result

    def _among_host(
        self, collective: HostCollective, ready: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        with on_host():
            self._token, *results = collective(self.agreement(ready))
        return results


class _Batch(NamedTuple):
    """Tensors that one op reduces."""

    reduction: ops.KernelOptions
    terms: Terms
    tensors: list[tf.Tensor]
    totals: list[tf.Tensor]


class SharedMemoryWire(NativeWire):
    # With one wave in flight, a step can apply and free gradients before it has them all.
    pacing = Pacing(most_waves=32, least_wave_bytes=16 << 20, waves_under_way=1)

    def __init__(
        self, transport: Transport, prefix: str, ledger: Ledger, traces: Traces, group: Group
    ) -> None:
        super().__init__(transport, prefix, ledger, traces)
        self._group = group
        self._batches: dict[ops.KernelOptions, _Batch] = {}

    def flush(self) -> None:
        batches, self._batches = self._batches.values(), {}
        ready = [tensor for batch in batches for tensor in batch.tensors]
        for reduction, terms, tensors, totals in batches:
            # `one_program.py` expects the gradient that the backward pass finishes last to come
            # first.
            run = functools.partial(
                ops.run,
                "Allreduce",
                settings=reduction.settings(self._ledger.number, self._group.number),
                inputs=[terms.factor, *reversed(tensors)],
                results=[tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in reversed(tensors)],
            )
            totals += reversed(self.transport.among_host(run, ready))

    def packs(self, codec: Format) -> bool:
        return not codec.encoding

    def reduce(self, codec: Format, values: tf.Tensor, terms: Terms) -> Pending[tf.Tensor]:
        if not codec.encoding:
            return super().reduce(codec, values, terms)
        reduction = self._reduction(codec.encoding, values.dtype, terms)
        batch = self._batches.setdefault(
            reduction._replace(salt=0), _Batch(reduction, terms, [], [])
        )
        place = len(batch.tensors)
        batch.tensors.append(values)
        self._count_as_ring(values, reduction)

        def finish() -> tf.Tensor:
            if not batch.totals:
                self.flush()
            return batch.totals[place]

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
        reduction = self._reduction(codec.encoding, layout.dtype, terms)
        run = functools.partial(
            ops.run,
            "Reduce",
            settings=reduction.settings(self._ledger.number, self._group.number)
            + self._describe(parts, wholes, layout.dtype),
            inputs=[terms.factor, *wholes.values()],
            results=[tf.TensorSpec([p.size], layout.dtype) for p in parts if p.owner == self.rank],
        )
        self._fixed_bytes += reduction.encoded_bytes(
            sum(part.size for part in parts if part.owner != self.rank)
        )
        return finished(self.transport.among_host(run, list(wholes.values())))

    def share(
        self, parts: Sequence[Part], own: Sequence[tf.Tensor], dtype: tf.DType
    ) -> Pending[Wholes]:
        wide = reducible(dtype)  # XLA's custom calls take no 16-bit types.
        awaited = ownership.awaited_by(int(self.rank), parts)
        run = functools.partial(
            ops.run,
            "Share",
            settings=[
                self._ledger.number,
                self._group.number,
                *self._describe(parts, awaited, wide),
            ],
            inputs=[tf.cast(values, wide) for values in own],
            results=[tf.TensorSpec([sum(p.size for p in row)], wide) for row in awaited.values()],
        )
        size = sum(part.size for part in parts if part.owner == self.rank)
        self._fixed_bytes += size * wide.size * (self.size - 1)
        pairs = zip(awaited, self.transport.among_host(run, own), strict=True)
        return finished({number: tf.cast(whole, dtype) for number, whole in pairs})

    def _describe(
        self, parts: Sequence[Part], wholes: Mapping[int, object], dtype: tf.DType
    ) -> list[int]:
        """Encodes the parts as the `Piece` records that `ops.cc` reads."""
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
