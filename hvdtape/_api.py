"""Where each public name is defined. Importing this imports TensorFlow."""

import hvdtape.callbacks as callbacks
import hvdtape.elastic as elastic
from hvdtape._base.ops import Adasum, Average, Max, Min, Product, Sum
from hvdtape._codecs import Compression
from hvdtape._job.current import is_initialized, stats
from hvdtape._job.lifecycle import shutdown
from hvdtape._job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from hvdtape._keras.backups.loop import Backup
from hvdtape._keras.fit.distribute import distribute
from hvdtape._keras.loading import load_model
from hvdtape._keras.results import metric_result, predict
from hvdtape._keras.verify.public import verify
from hvdtape._public.batch_norm import SyncBatchNormalization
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
from hvdtape._public.data import shard, shard_files, unshard
from hvdtape._public.exchanges import alltoall, grouped_reducescatter, reducescatter
from hvdtape._public.lockstep import lockstep
from hvdtape._public.objects import allgather_object, broadcast_object, broadcast_object_fn
from hvdtape._public.optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    gathered_state,
)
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
    local_rank_op,
    local_size,
    local_size_op,
    process_set_included_op,
    rank,
    rank_op,
    size,
    size_op,
)
from hvdtape._public.variables import assert_in_sync, broadcast_, broadcast_variables
from hvdtape._run import run
from hvdtape._start import init
from hvdtape._training.cond import cond
from hvdtape._xla.function import function

__all__ = [
    "Adasum",
    "Average",
    "Backup",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedGradientTape",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "assert_in_sync",
    "backend",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cond",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "distribute",
    "elastic",
    "function",
    "gathered_state",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "load_model",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "lockstep",
    "metric_result",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "predict",
    "process_set_included_op",
    "rank",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "rocm_built",
    "run",
    "shard",
    "shard_files",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stats",
    "stop_timeline",
    "unshard",
    "verify",
]
