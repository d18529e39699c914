"""Where each public name is defined. Importing this imports TensorFlow."""

import hvdtape.callbacks as callbacks
import hvdtape.elastic as elastic
from hvdtape._codecs import Compression
from hvdtape._job.current import is_initialized, stats
from hvdtape._job.lifecycle import init, shutdown
from hvdtape._job.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from hvdtape._keras.batch_norm import SyncBatchNormalization
from hvdtape._keras.distribute import distribute
from hvdtape._keras.loading import load_model
from hvdtape._keras.results import metric_result, predict
from hvdtape._ops import Adasum, Average, Max, Min, Product, Sum
from hvdtape._public.builds import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from hvdtape._public.data import lockstep, shard, unshard
from hvdtape._public.exchanges import alltoall, grouped_reducescatter, reducescatter
from hvdtape._public.objects import allgather_object, broadcast_object, broadcast_object_fn
from hvdtape._public.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from hvdtape._public.reductions import allreduce, grouped_allreduce, join
from hvdtape._public.tape import DistributedGradientTape, PartialDistributedGradientTape
from hvdtape._public.tensors import allgather, barrier, broadcast, grouped_allgather
from hvdtape._public.timeline import start_timeline, stop_timeline
from hvdtape._public.topology import (
    backend,
    cross_rank,
    cross_size,
    is_homogeneous,
    local_rank,
    local_size,
    rank,
    size, local_rank_op, local_size_op, process_set_included_op, rank_op, size_op,
)
from hvdtape._public.variables import assert_in_sync, broadcast_, broadcast_variables
from hvdtape._run import run
from hvdtape._training.cond import cond
from hvdtape._xla.function import function

__all__ = [
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "Sum",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "assert_in_sync",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cond",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "distribute",
    "function",
    "gloo_built",
    "gloo_enabled",
    "grouped_allreduce",
    "init",
    "is_homogeneous",
    "is_initialized",
    "load_model",
    "local_rank",
    "local_size",
    "lockstep",
    "metric_result",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "predict",
    "rank",
    "rocm_built",
    "shard",
    "shutdown",
    "size",
    "stats",
    "unshard",
    "Adasum",
    "Product",
    "ProcessSet",
    "add_process_set",
    "global_process_set",
    "remove_process_set",
    "alltoall",
    "grouped_reducescatter",
    "reducescatter",
    "broadcast_object_fn",
    "PartialDistributedOptimizer",
    "PartialDistributedGradientTape",
    "join",
    "grouped_allgather",
    "start_timeline",
    "stop_timeline",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "size_op",
    "broadcast_",
    "run",
    "elastic",
]
