"""Spreads a call's buckets over the backward pass, so that they travel while it goes on."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from hvdtape._comm.pending import Pending
from hvdtape._comm.wire import Wire
from hvdtape._ops.reduction.pacing import defer, deferrable_ops
from hvdtape._ops.reduction.plan import plan_waves

Result = TypeVar("Result")


class Transfer(Generic[Result]):
    def __init__(
        self, start: Callable[[], Pending[Result]], sources: Sequence[tf.Tensor], size_bytes: int
    ) -> None:
        """`sources` are the tensors that `start` reads. No other op may have read them yet."""
        self.start, self.sources, self.size_bytes = start, sources, size_bytes


def run_in_waves(
    wire: Wire, transfers: Sequence[Transfer[Result]], bucket_bytes: int
) -> list[Result]:
    """Runs transfers, given in the order of a backward pass. Their results need `wire.confirm`."""
    pacing, sizes = wire.pacing, [transfer.size_bytes for transfer in transfers]
    waves = plan_waves(sizes, pacing.least_wave_bytes or bucket_bytes, pacing.most_waves)
    under_way = max(
        pacing.waves_under_way, pacing.bytes_under_way * len(waves) // (sum(sizes) or 1)
    )
    lag = int(min(under_way, len(waves)))
    producers = _producers(transfers) if len(waves) > lag + 1 else []
    started: list[Pending[Result]] = []

    def flush() -> None:
        if len(waves) > 1:
            wire.flush()

    with wire.sending_early():
        for number, wave in enumerate([*waves, []]):
            if number > lag and producers:
                for earlier in tf.nest.flatten(started[waves[number - lag - 1][0]].done())[:1]:
                    defer([op for index in wave for op in producers[index]], until=earlier)
            started += [transfers[index].start() for index in wave]
            flush()
            # A codec's second message runs one wave behind, so the device never waits for the
            # first.
            for index in waves[number - 1] if number else ():
                started[index].advance()
            flush()
            for index in waves[number - lag] if lag <= number < len(waves) else ():
                started[index].done()
        return [pending.done() for pending in started]


def _producers(transfers: Sequence[Transfer[Result]]) -> list[list[tf.Operation | None]]:
    """Returns the ops that compute each transfer's sources. A tensor that is sent in pieces is
    listed under its first."""
    sources = {id(tensor): tensor for transfer in transfers for tensor in transfer.sources}
    found = dict(zip(sources, deferrable_ops(list(sources.values())), strict=True))
    return [[found.pop(id(tensor), None) for tensor in transfer.sources] for transfer in transfers]
