"""The Horovod engine. Only Horovod's tensor operations are used; the rest predates Keras 3."""

import functools
import importlib.util
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.boards import MpiBoard, RendezvousBoard
from hvdtape._engines.mpi import yield_when_idle
from hvdtape._engines.protocol import Board, Topology
from hvdtape._ops import ReduceOp


def load_horovod() -> ModuleType:
    """Imports Horovod's operations, unless they were built for another TensorFlow."""
    package = importlib.util.find_spec("horovod")
    if package is None or package.origin is None:
        raise RuntimeError(
            "Horovod is not installed. Run `hvdtape install-horovod`, or use backend='mpi'."
        )
    # Checked first, because loading a library built for another TensorFlow can crash.
    record = Path(package.origin).with_name("metadata.json")
    built_for = json.loads(record.read_bytes()).get("tensorflow") if record.exists() else None
    if built_for != tf.__version__:
        raise RuntimeError(
            f"Horovod was built for TensorFlow {built_for}, but this is TensorFlow "
            f"{tf.__version__}. Run `hvdtape install-horovod`, or use backend='mpi'."
        )
    from horovod.tensorflow import mpi_ops

    return mpi_ops


class HorovodEngine:
    sums_float16 = True

    def __init__(self, timeout: float) -> None:
        self._horovod = horovod = load_horovod()
        yield_when_idle()
        # hvdtape's watchdog reports stalls and ends the job, so Horovod's must not come first.
        os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(int(min(timeout, 1e6)) + 60))
        horovod.init()
        self.topology = Topology(*(getattr(horovod, query)() for query in Topology._fields))
        self.rank, self.size = self.topology.rank, self.topology.size
        self._operations = {
            ReduceOp.SUM: horovod.Sum,
            ReduceOp.MIN: horovod.Min,
            ReduceOp.MAX: horovod.Max,
        }
        self.board: Board | None = None
        if horovod.mpi_enabled():
            self.board = MpiBoard.open()
        elif "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
            self.board = RendezvousBoard(self.rank, self.size)

    @property
    def wants_turns(self) -> bool:
        # Horovod copies buckets that are ready together into one. With MPI on a CPU, that
        # costs a third more.
        return self._horovod.mpi_enabled() and not tf.config.get_visible_devices("GPU")

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        # Horovod scales the sum in place, by a factor that is precise enough only for float32.
        in_place = tensor.dtype == tf.float32
        total = _run(
            self._horovod.MPI_LIB.horovod_allreduce,
            tensor,
            key,
            reduce_op=self._operations[op],
            prescale_factor=1.0,
            postscale_factor=1 / divisor if in_place else 1.0,
        )
        return total if divisor == 1 or in_place else total / divisor

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        return _run(self._horovod.MPI_LIB.horovod_allgather, tensor, key)

    def alltoall(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        evenly = tf.zeros([0], tf.int32)
        return _emit(self._horovod.MPI_LIB.horovod_alltoall, tensor, key, splits=evenly)[0]

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        return _run(self._horovod.MPI_LIB.horovod_broadcast, tensor, key, root_rank=root)

    def shutdown(self) -> None:
        self._horovod.shutdown()

    def abort(self) -> None:
        if isinstance(self.board, MpiBoard):
            from mpi4py import MPI

            MPI.COMM_WORLD.Abort(1)


def _run(operation: Any, tensor: tf.Tensor, key: str, **attributes: Any) -> tf.Tensor:
    if tf.executing_eagerly():  # An eager op has no name, so it could not carry the key.
        return _traced(operation, tensor.dtype, key, **attributes)(tensor)
    return _emit(operation, tensor, key, **attributes)


def _emit(operation: Any, tensor: tf.Tensor, key: str, **attributes: Any) -> Any:
    # Horovod matches ops by the last part of their name. A fresh scope keeps that part exact.
    with tf.name_scope("horovod"):
        result = operation(tensor, ignore_name_scope=True, name=key, **attributes)
    if not tf.executing_eagerly():  # A rank must take part, even if it ignores the result.
        _compat.keep_in_graph(tf.nest.flatten(result)[0].op)
    return result


@functools.lru_cache(maxsize=1024)
def _traced(operation: Any, dtype: tf.DType, key: str, **attributes: Any) -> Any:
    emit = tf.function(lambda tensor: _emit(operation, tensor, key, **attributes), autograph=False)
    return emit.get_concrete_function(tf.TensorSpec(None, dtype))
