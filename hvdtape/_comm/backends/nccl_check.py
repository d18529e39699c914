"""Sends known values through every handler of the NCCL backend, before a job relies on them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._comm.backends.nccl import NcclBackend
from hvdtape._comm.consensus import Exchange, run_on_all
from hvdtape._comm.pending import Pending
from hvdtape._comm.programs import ProgramCall
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Max, Min, Product, ReduceOp, Sum
from hvdtape._compat.placement import HOST, allow_splitting
from hvdtape._compat.traces import trace
from hvdtape._native import ops

_ROWS_EACH = 2
_FLAG = "a flag for the host"


class WrongValuesError(RuntimeError):
    pass


class _Case(NamedTuple):
    dtype: str
    start: Callable[[Wire, tf.Tensor], Pending[tf.Tensor]]
    expected: np.ndarray
    rows: int | None = None
    """How many of its values this rank sends, or None for all."""


def check_handlers(backend: NcclBackend, exchange: Exchange) -> None:
    """Runs the check on all ranks. XLA goes first, because the plain ops reuse the stream it
    names."""
    rank, size = int(backend.engine.rank), backend.engine.size
    places = np.arange(size)[:, None] + np.arange(size * _ROWS_EACH)
    # At most three ranks add to each sum, which keeps it exact in float16 on any number of ranks.
    values = np.where(places % size < 3, places % 5 + 1, 0)
    cases = _cases(values, rank)

    def send(wire: Wire, chosen: dict[str, _Case], *inputs: tf.Tensor) -> list[tf.Tensor]:
        started = [case.start(wire, own) for case, own in zip(chosen.values(), inputs, strict=True)]
        return [pending.done() for pending in started]

    def in_xla(flag: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        allow_splitting()
        transport = backend.program_transport(ProgramCall(backend))
        results = send(backend.wire_over(transport, "check"), cases, *inputs)
        transport.check(flag, backend.ledger.index(_FLAG))
        return results

    def wrong(chosen: dict[str, _Case], run: Callable[..., list[tf.Tensor]]) -> list[str]:
        with tf.device(backend.device):
            inputs = (values[rank, : case.rows].astype(case.dtype) for case in chosen.values())
            results = run(*map(tf.constant, inputs))
        pairs = zip(chosen.items(), results, strict=True)
        return [name for (name, c), found in pairs if not np.array_equal(found, c.expected)]

    specs = [tf.TensorSpec(values[rank, : c.rows].shape, c.dtype) for c in cases.values()]
    program = trace(in_xla, [tf.TensorSpec([]), *specs], jit_compile=True)
    found = [f"{name} under XLA" for name in wrong(cases, lambda *own: program(1.0, *own))]
    plain = cases | {"alltoall": _to_the_next_rank(values, rank)}
    found += wrong(plain, functools.partial(send, backend.wire("check"), plain))
    backend.settle()
    found += [_FLAG] * (backend.ledger.read().refusal != _FLAG)
    backend.ledger.dismiss_refusals()
    with tf.device(backend.device):
        (phase,) = ops.run_on_device("Recall", 0, [0, 7], [tf.constant(12, tf.int64)])
    found += ["a counter"] * (int(phase) != 12 % 7)

    def report() -> None:
        if found:
            raise WrongValuesError(
                f"NCCL has given rank {rank} wrong values in a test of {', '.join(found)}. Do "
                "not train this way. Set HVDTAPE_NCCL=0 to use Horovod's NCCL instead, after "
                "`hvdtape install-horovod --nccl`, and report this."
            )

    run_on_all(exchange, "the check of NCCL", report, WrongValuesError)


def _cases(values: np.ndarray, rank: int) -> dict[str, _Case]:
    size, sums = len(values), values.sum(axis=0)

    def reduced(dtype: str, op: ReduceOp, expected: np.ndarray) -> _Case:
        return _Case(dtype, lambda wire, own: wire.allreduce(own, op, narrow=True), expected)

    uneven = [[1, 2][member] if member < 2 else 0 for member in range(size)]
    return {
        "a sum of float32": reduced("float32", Sum, sums),
        "a sum of float16": reduced("float16", Sum, sums),
        "a maximum of uint8": reduced("uint8", Max, values.max(axis=0)),
        "a minimum of int64": reduced("int64", Min, values.min(axis=0)),
        "a product of float64": reduced("float64", Product, values.prod(axis=0)),
        "reducescatter": _Case("float32", Wire.reducescatter, np.split(sums, size)[rank]),
        "allgather": _Case("float32", Wire.allgather, values[:, :1].ravel(), rows=1),
        "an uneven allgather": _Case(
            "float32",
            lambda wire, own: wire.allgather(own, uneven),
            np.concatenate([own[:rows] for own, rows in zip(values, uneven, strict=True)]),
            rows=uneven[rank],
        ),
        "broadcast": _Case("float32", lambda wire, own: wire.broadcast(own, size - 1), values[-1]),
    }


def _to_the_next_rank(values: np.ndarray, rank: int) -> _Case:
    """An alltoall to one neighbour only, since NCCL keeps GPU buffers for each pair that has
    talked."""
    size, rows = values.shape
    with tf.device(HOST):
        peers = (np.arange(size) == (rank + step) % size for step in (1, -1))
        counts = [tf.constant(rows * is_peer, tf.int64) for is_peer in peers]
    return _Case("float32", lambda wire, own: wire.alltoall(own, counts), values[rank - 1])
