"""The Horovod engine. Only Horovod's tensor operations are used; the rest predates Keras 3."""

import contextlib
import importlib.util
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from hvdtape._comm.engines import rendezvous
from hvdtape._comm.engines.launcher import is_elastic
from hvdtape._comm.engines.mpi import MpiEngine, allows_threads, yield_when_idle
from hvdtape._comm.engines.protocol import MAX_COUNTED_BYTES, RollCall, Topology
from hvdtape._comm.engines.roll_calls import RendezvousRollCall
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import ReduceOp
from hvdtape._compat.placement import HOST
from hvdtape._compat.traces import Traces, trace

if TYPE_CHECKING:
    from mpi4py import MPI

_GLOO_TIMEOUT = "HOROVOD_GLOO_TIMEOUT_SECONDS"
_LONGEST_SILENCE_SECONDS = 60
_CYCLE, _FUSION = "HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"
_fixed: set[str] = set()
"""Which of these two settings Horovod has been given. It keeps them until the process ends."""
_NCCL_ERROR = r"nccl\w+ failed|NCCL async|collective of NCCL failed"
_LOST_CONNECTION = (
    r"Horovod has (been shut down|not been init)|/gloo/|(has left|is silent in) the shared memory"
)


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


def silence_limit(timeout: float) -> int:
    """Returns the seconds of silence after which an elastic job takes a worker for lost. Gloo's
    thread and the heartbeat go on while a worker is busy, so this can be far below the timeout."""
    return int(os.environ.get(_GLOO_TIMEOUT) or math.ceil(min(timeout, _LONGEST_SILENCE_SECONDS)))


def lost_connection(error: tf.errors.OpError) -> str | None:
    """Returns the line of the error that points to a lost worker, or None."""
    found = re.search(f".*({_NCCL_ERROR}|{_LOST_CONNECTION}).*", error.message)
    return found[0].strip() if found else None


def is_from_nccl(cause: str) -> bool:
    """Whether NCCL reported the error. A wrong setting of NCCL looks just like a lost worker."""
    return bool(re.search(_NCCL_ERROR, cause))


def stop_horovod() -> None:
    load_horovod().shutdown()


def tuning(stays_idle: bool, uses_nccl: bool) -> dict[str, str]:
    """Returns defaults for Horovod's cycle time and fusion. It sets at most one of them, because
    Horovod crashes when it restarts after it has been given both."""
    _fixed.update(name for name in (_CYCLE, _FUSION) if name in os.environ)
    if not _fixed and not uses_nccl:
        _fixed.add(_CYCLE if stays_idle else _FUSION)
    # In every cycle, Horovod's thread meets the other ranks', which takes time from the step.
    # Fusion copies ready buckets into one buffer, which pays only on a GPU.
    values = {_CYCLE: "20" if stays_idle else "1", _FUSION: "0"}
    return {name: values[name] for name in _fixed}


def start_horovod(
    timeout: float, comm: "MPI.Intracomm | None", has_subsets: bool, stays_idle: bool = False
) -> "HorovodEngine":
    """Starts Horovod. `stays_idle` says that shared memory will carry all but the first
    messages, whatever the launcher."""
    horovod = load_horovod()
    yield_when_idle()
    # hvdtape's watchdog reports stalls and ends the job, so Horovod's must not come first.
    gloo_timeout = silence_limit(timeout) if is_elastic() else int(min(timeout, 1e6)) + 60
    defaults = {_GLOO_TIMEOUT: str(gloo_timeout)}
    if not any(name.startswith("HOROVOD_STALL_") for name in os.environ):
        defaults["HOROVOD_STALL_CHECK_DISABLE"] = "1"
    uses_nccl = horovod.nccl_built() and tf.config.list_physical_devices("GPU")
    if has_subsets:  # The sets are added later, so that the ranks can first compare them.
        defaults["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    if horovod.mpi_built() and rendezvous.ADDRESS not in os.environ:
        stays_idle |= _start_mpi() and not records_timeline()
    defaults |= tuning(stays_idle, bool(uses_nccl))
    with _environment_defaults(defaults):
        horovod.init(comm)
    mpi = MpiEngine(comm) if horovod.mpi_enabled() and allows_threads() else None
    has_store = not horovod.mpi_enabled() and rendezvous.ADDRESS in os.environ
    store = RendezvousRollCall(horovod.rank(), horovod.size()) if has_store else None
    return HorovodEngine(horovod, range(horovod.size()), 0, mpi, store)


def records_timeline() -> bool:
    """Whether Horovod writes its own timeline, which shows only the messages that it carries."""
    return bool(os.environ.get("HOROVOD_TIMELINE"))


def _start_mpi() -> bool:
    """Starts MPI through mpi4py, and returns whether hvdtape may call it beside Horovod. If Horovod
    started it, its `shutdown` would end MPI, which cannot restart."""
    if os.environ.get("HOROVOD_MPI_THREADS_DISABLE", "0") == "0":
        return allows_threads()
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_finalized():
        raise RuntimeError(
            "With --mpi-threads-disable, hvd.shutdown ends MPI for good. Call hvd.init only once."
        )
    return False


class HorovodEngine:
    sums_float16 = True
    max_bytes: int | None = MAX_COUNTED_BYTES

    def __init__(
        self,
        horovod: ModuleType,
        members: Sequence[int],
        set_id: int,
        mpi: MpiEngine | None,
        store: RendezvousRollCall | None,
    ) -> None:
        """`mpi` joins the same members, if hvdtape may call MPI beside Horovod's thread."""
        self.has_nccl = bool(horovod.nccl_built())
        self.topology = Topology(*(getattr(horovod, query)() for query in Topology._fields))
        self.members = members
        self.rank, self.size = members.index(self.topology.rank), len(members)
        self.roll_call: RollCall | None = mpi.roll_call if mpi else store
        self.comm = mpi.comm if mpi else None
        self._mpi, self._store = mpi, store
        self._horovod = horovod
        self._set_id = set_id
        self._subsets: dict[tuple[int, ...], object] = {}
        self._traces = Traces(capacity=1024)

    @property
    def prefers_allreduce(self) -> bool:
        # Horovod never fuses an alltoall, and on a GPU it stops the host twice for each.
        return self.has_nccl and bool(tf.config.get_visible_devices("GPU"))

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        # Horovod scales the sum in place, by a factor that is precise enough only for float32.
        in_place = tensor.dtype == tf.float32
        with self._keeping_bits(tensor):
            total = self._run(
                "horovod_allreduce",
                tensor,
                key,
                reduce_op=getattr(self._horovod, op.value.title()),
                prescale_factor=1.0,
                postscale_factor=1 / divisor if in_place else 1.0,
            )
        return total if divisor == 1 or in_place else total / divisor

    def reducescatter(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        options = {"reduce_op": self._horovod.Sum, "prescale_factor": 1.0, "postscale_factor": 1.0}
        with self._keeping_bits(tensor):
            return self._run("horovod_reducescatter", tensor, key, **options)

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        return self._run("horovod_allgather", tensor, key)

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        if splits is None:
            return self._run("horovod_alltoall", tensor, key, splits=())
        with tf.device(HOST):
            splits = tf.cast(splits, tf.int32)
        return self._run("horovod_alltoall", tensor, key, splits)

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        return self._run("horovod_broadcast", tensor, key, root_rank=self.members[root])

    def subset(self, ranks: Sequence[int]) -> "HorovodEngine | None":
        try:
            added = self._subsets[tuple(ranks)] = self._horovod.add_process_set(list(ranks))
        except ValueError as error:
            raise ValueError(
                'Horovod cannot add a process set to this job. Pass process_sets="dynamic" to '
                "hvd.init."
            ) from error
        mpi = self._mpi.subset(ranks) if self._mpi else None
        store = self._store.subset(ranks) if self._store else None
        if self.rank not in ranks:
            return None
        return HorovodEngine(self._horovod, list(ranks), added.process_set_id, mpi, store)

    def remove_subset(self, ranks: Sequence[int]) -> None:
        self._horovod.remove_process_set(self._subsets.pop(tuple(ranks)))

    def shutdown(self) -> None:
        self._traces.clear()
        if self._mpi:
            self._mpi.shutdown()
        if not self._set_id:
            self._horovod.shutdown()

    def abort(self) -> None:
        if self._mpi:
            self._mpi.abort()

    def _keeping_bits(self, tensor: tf.Tensor) -> contextlib.AbstractContextManager[object]:
        """Keeps int64 on the host, since Horovod's fusion kernel for GPUs rounds it through
        float64."""
        return tf.device(HOST) if tensor.dtype == tf.int64 else contextlib.nullcontext()

    def _run(
        self, operation: str, tensor: tf.Tensor, key: str, *more: tf.Tensor, **options: object
    ) -> tf.Tensor:
        def emit(*inputs: tf.Tensor) -> tf.Tensor:
            # Horovod matches ops by the last part of their name. A fresh scope keeps it exact.
            with tf.name_scope("horovod"):
                add_op = getattr(self._horovod.MPI_LIB, operation)
                results = add_op(
                    *inputs,
                    ignore_name_scope=True,
                    process_set_id=self._set_id,
                    name=key,
                    **options,
                )
            result = tf.nest.flatten(results)[0]
            # A rank must take part even if it ignores the result, or sends one tensor twice.
            tf_compat.keep_in_graph(result.op, key)
            return result

        if not tf.executing_eagerly():
            return emit(tensor, *more)
        # An eager op has no name, so it could not carry the key.
        inputs = [tensor, *more]
        specs = [tf.TensorSpec(None, value.dtype) for value in inputs]
        found = (operation, tensor.dtype, key, *options.values())
        return tf_compat.call_flat(self._traces.get(found, lambda: trace(emit, specs)), inputs)


@contextlib.contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Sets variables only while Horovod starts, so that this process's children do not inherit
    them."""
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
