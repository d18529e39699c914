"""Engines over tf.distribute: one for a strategy's replicas, one for its worker processes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.ops import ReduceOp
from hvdtape._compat.types import Nest

_Result = TypeVar("_Result")
_ALONG_AXIS = {
    ReduceOp.SUM: tf.reduce_sum,
    ReduceOp.MIN: tf.reduce_min,
    ReduceOp.MAX: tf.reduce_max,
    ReduceOp.PRODUCT: tf.reduce_prod,
}


def require_supported(strategy: tf.distribute.Strategy) -> None:
    supported = (
        tf.distribute.MirroredStrategy,
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.OneDeviceStrategy,
    )
    if not isinstance(strategy, supported) and not is_default(strategy):
        raise ValueError(
            f"hvdtape does not work under {type(strategy).__name__}. Use MirroredStrategy or "
            "MultiWorkerMirroredStrategy, or start one process per device with horovodrun."
        )


def is_default(strategy: tf.distribute.Strategy) -> bool:
    """Whether this is the default strategy, which TensorFlow uses outside any scope."""
    return type(strategy).__name__.startswith("_Default")


def replica_number() -> int:
    context = replica_context()
    return int(tf.get_static_value(context.replica_id_in_sync_group)) if context else 0


def worker_count(strategy: tf.distribute.Strategy) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return int(strategy.num_replicas_in_sync // len(strategy.extended.worker_devices))


def replica_context() -> tf.distribute.ReplicaContext | None:
    """The context of the replica that runs this code, if a strategy has several."""
    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def replica_count(strategy: tf.distribute.Strategy) -> int:
    """Returns the number of replicas in this process."""
    return len(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else 1


def once_per_process(function: Callable[..., _Result], *args: Nest) -> _Result:
    """Runs `function` once, on the first local replica's arguments. All replicas get its result."""
    context = replica_context()
    if context is None:
        return function(*args)

    def merged(strategy: tf.distribute.Strategy, per_replica: Nest) -> _Result:
        with tf.device(strategy.extended.worker_devices[0]):
            return function(*strategy.experimental_local_results(per_replica)[0])

    return context.merge_call(merged, args=(args,))


class ReplicaEngine:
    """All replicas of a strategy, as seen from inside one of them."""

    sums_float16, prefers_allreduce = True, False
    max_bytes: int | None = None

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def _context(self) -> tf.distribute.ReplicaContext:
        return tf.distribute.get_replica_context()

    @property
    def rank(self) -> tf.Tensor:
        return self._context.replica_id_in_sync_group

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        if op is not ReduceOp.SUM:  # tf.distribute only sums.
            return _ALONG_AXIS[op](self._context.all_gather(tensor[None], axis=0), axis=0)
        # The identity gives a device to a tensor that was made outside the replica.
        total = self._context.all_reduce(tf.distribute.ReduceOp.SUM, tf.identity(tensor))
        return total if divisor == 1 else total / divisor

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        if tensor.shape[0]:
            return self._gather(tensor)
        return self._gather(_with_spare_row(tensor, tf.equal(self.rank, self.size - 1)))[:-1]

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        assert splits is None
        return _narrow(self._context.merge_call(_alltoall, args=(_widen(tensor),)), tensor)

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        rows = tf.cast(tf.equal(self.rank, root), tf.int32)
        return self._gather(tensor[None][:rows])[0]

    def _gather(self, tensor: tf.Tensor) -> tf.Tensor:
        return _narrow(self._context.all_gather(_widen(tensor), axis=0), tensor)


def _with_spare_row(tensor: tf.Tensor, is_last: tf.Tensor | bool) -> tf.Tensor:
    """Appends a row on the last member, since TensorFlow crashes in a gather of no rows at all."""
    shape = tf.concat([[tf.cast(is_last, tf.int32)], tf.shape(tensor)[1:]], 0)
    padded = tf.concat([tensor, tf.zeros(shape, tensor.dtype)], 0)
    return tf.ensure_shape(padded, [None, *tensor.shape[1:]])


def _in_pairs(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 2 and (tensor.shape[1] or 1) % 2 == 0


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    """Converts bytes to float16, since the collectives of tf.distribute take no uint8."""
    if tensor.dtype != tf.uint8:
        return tensor
    if _in_pairs(tensor):
        return tf.bitcast(tf.reshape(tensor, [-1, tensor.shape[1] // 2, 2]), tf.float16)
    return tf.cast(tensor, tf.float16)


def _narrow(wide: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if like.dtype == tf.uint8 and _in_pairs(like):
        return tf.reshape(tf.bitcast(wide, tf.uint8), [-1, like.shape[1]])
    return tf.cast(wide, like.dtype)


def _alltoall(strategy: tf.distribute.Strategy, per_replica: Nest) -> Nest:
    tensors = strategy.experimental_local_results(per_replica)
    size = strategy.num_replicas_in_sync
    received = []
    if worker_count(strategy) == 1:
        parts = [tf.split(tensor, size) for tensor in tensors]
        for index, device in enumerate(strategy.extended.worker_devices):
            with tf.device(device):
                received.append(tf.concat([part[index] for part in parts], 0))
    else:

        def exchange() -> list[tf.Tensor]:
            results = []
            for index, device in enumerate(strategy.extended.worker_devices):
                with tf.device(device):
                    parts = tf.raw_ops.CollectiveAllToAllV2(
                        input=tf.reshape(tensors[index], [size, -1]),
                        communication_hint="nccl" if "GPU" in device else "auto",
                        **tf_compat.next_collective(strategy, index),
                    )
                    results.append(tf.reshape(parts, tf.shape(tensors[index])))
            return results

        # Run eagerly, the first device would wait forever for the second to start.
        received = exchange() if tf.inside_function() else tf.function(exchange, autograph=False)()
    return distribute_values(strategy, received)


def distribute_values(strategy: tf.distribute.Strategy, local_values: Sequence[Nest]) -> Nest:
    """Makes a per-replica value from a list with one entry for each replica of this process."""
    values = iter(local_values)
    return strategy.experimental_distribute_values_from_function(lambda _: next(values))


class WorkerEngine:
    """The processes of a MultiWorkerMirroredStrategy, for eager calls outside the replicas."""

    sums_float16 = prefers_allreduce = False
    max_bytes: int | None = None

    def __init__(self, strategy: tf.distribute.MultiWorkerMirroredStrategy) -> None:
        self._strategy = strategy
        self._devices = len(strategy.extended.worker_devices)
        self._gathers: dict[tf.TensorSpec, Callable[[tf.Tensor], tf.Tensor]] = {}
        self.size = worker_count(strategy)
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.rank = int(strategy.experimental_local_results(ids)[0]) // self._devices

    def allreduce(self, tensor: tf.Tensor, key: str, op: ReduceOp, divisor: int) -> tf.Tensor:
        total = _ALONG_AXIS[op](self.allgather(tensor[None], key), axis=0)
        return total if divisor == 1 else total / divisor

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        wide = _with_spare_row(_widen(tensor), self.rank == self.size - 1)
        spec = tf.TensorSpec([None, *wide.shape[1:]], wide.dtype)
        if spec not in self._gathers:  # Called eagerly, `gather` would trace anew each time.
            self._gathers[spec] = tf.function(self._gather, input_signature=[spec], autograph=False)
        return _narrow(self._gathers[spec](wide)[:-1], tensor)

    def _gather(self, tensor: tf.Tensor) -> tf.Tensor:
        once = distribute_values(self._strategy, [tensor] + [tensor[:0]] * (self._devices - 1))
        return self._strategy.gather(once, axis=0)

    def alltoall(self, tensor: tf.Tensor, key: str, splits: tf.Tensor | None = None) -> tf.Tensor:
        raise ValueError("Under tf.distribute, compression and Adasum need `strategy.run`.")

    def broadcast(self, tensor: tf.Tensor, key: str, root: int) -> tf.Tensor:
        return self.allgather(tensor[None][: int(self.rank == root)], key)[0]
