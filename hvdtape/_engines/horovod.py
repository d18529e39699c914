"""The Horovod engine. Only Horovod's tensor operations are used; the rest predates Keras 3."""

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.mpi import yield_when_idle
from hvdtape._engines.protocol import RollCall, Topology
from hvdtape._engines.roll_calls import MpiRollCall, RendezvousRollCall
from hvdtape._ops import ReduceOp
from hvdtape._traces import Traces, trace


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
    sums_float16 = has_graph_ops = True

    def __init__(self, timeout: float) -> None:
        self._horovod = horovod = load_horovod()
        self.has_nccl = bool(horovod.nccl_built())
        yield_when_idle()
        # hvdtape's watchdog reports stalls and ends the job, so Horovod's must not come first.
        defaults = {
            "HOROVOD_STALL_CHECK_DISABLE": "1",
            "HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(min(timeout, 1e6)) + 60),
        }
        if not (self.has_nccl and tf.config.list_physical_devices("GPU")):
            # Horovod copies buckets that are ready together into one, which only a GPU gains by.
            defaults["HOROVOD_FUSION_THRESHOLD"] = "0"
        with _environment_defaults(defaults):
            horovod.init()
        self.topology = Topology(*(getattr(horovod, query)() for query in Topology._fields))
        self.rank, self.size = self.topology.rank, self.topology.size
        self._operations = {
            ReduceOp.SUM: horovod.Sum,
            ReduceOp.MIN: horovod.Min,
            ReduceOp.MAX: horovod.Max,
        }
        self._traces = Traces(capacity=1024)
        self.roll_call: RollCall | None = None
        if horovod.mpi_enabled():
            self.roll_call = MpiRollCall.open()
        elif "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
            self.roll_call = RendezvousRollCall(self.rank, self.size)

    @property
    def prefers_allreduce(self) -> bool:
        # Horovod never fuses an alltoall, and on a GPU it stops the host twice for each.
        return self.has_nccl and bool(tf.config.get_visible_devices("GPU"))

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        # Horovod scales the sum in place, by a factor that is precise enough only for float32.
        in_place = tensor.dtype == tf.float32
        total = self._run(
            "horovod_allreduce",
            tensor,
            key,
            reduce_op=self._operations[op],
            prescale_factor=1.0,
            postscale_factor=1 / divisor if in_place else 1.0,
        )
        return total if divisor == 1 or in_place else total / divisor

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        return self._run("horovod_allgather", tensor, key)

    def alltoall(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        return self._run("horovod_alltoall", tensor, key, splits=())  # No splits: equal parts.

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        return self._run("horovod_broadcast", tensor, key, root_rank=root)

    def shutdown(self) -> None:
        self._traces.clear()
        self._horovod.shutdown()

    def abort(self) -> None:
        if isinstance(self.roll_call, MpiRollCall):
            from mpi4py import MPI

            MPI.COMM_WORLD.Abort(1)

    def _run(self, operation: str, tensor: tf.Tensor, key: str, **options: object) -> tf.Tensor:
        def emit(value: tf.Tensor) -> tf.Tensor:
            # Horovod matches ops by the last part of their name. A fresh scope keeps it exact.
            with tf.name_scope("horovod"):
                add_op = getattr(self._horovod.MPI_LIB, operation)
                results = add_op(value, ignore_name_scope=True, name=key, **options)
            result = tf.nest.flatten(results)[0]
            _compat.keep_in_graph(result.op)  # A rank must take part, even if it ignores this.
            return result

        if not tf.executing_eagerly():
            return emit(tensor)
        # An eager op has no name, so it could not carry the key.
        spec = tf.TensorSpec(None, tensor.dtype)
        found = (operation, tensor.dtype, key, *options.values())
        return _compat.call_flat(self._traces.get(found, lambda: trace(emit, [spec])), [tensor])


@contextlib.contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Horovod reads its settings as it starts. They must not pass to jobs that this one starts."""
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
