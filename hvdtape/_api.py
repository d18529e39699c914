"""Where each public name is defined. Importing this imports TensorFlow."""

import hvdtape.callbacks as callbacks
import hvdtape.elastic as elastic
from hvdtape._cli.python_launcher import run
from hvdtape._comm.job.builds import (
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
from hvdtape._comm.job.current import is_initialized, stats
from hvdtape._comm.job.lifecycle import shutdown
from hvdtape._comm.job.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from hvdtape._comm.job.start import init
from hvdtape._comm.job.timeline import start_timeline, stop_timeline
from hvdtape._comm.job.topology import (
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
from hvdtape._compat.ops import Adasum, Average, Max, Min, Product, Sum
from hvdtape._data.lockstep import lockstep
from hvdtape._data.shard import shard, shard_files, unshard
from hvdtape._fit.distribute import distribute
from hvdtape._fit.results import metric_result, predict
from hvdtape._fit.verify.public import verify
from hvdtape._horovod.loading import load_model
from hvdtape._ops.allreduce import allreduce, grouped_allreduce, join
from hvdtape._ops.codecs import Compression
from hvdtape._ops.exchanges import alltoall, grouped_reducescatter, reducescatter
from hvdtape._ops.objects import allgather_object, broadcast_object, broadcast_object_fn
from hvdtape._ops.tensors import allgather, barrier, broadcast, grouped_allgather
from hvdtape._recovery.backups.loop import Backup
from hvdtape._training.batch_norm import SyncBatchNormalization
from hvdtape._training.cond import cond
from hvdtape._training.embedding.layer import ShardedEmbedding
from hvdtape._training.optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    gathered_state,
)
from hvdtape._training.tape import DistributedGradientTape, PartialDistributedGradientTape
from hvdtape._training.variables import assert_in_sync, broadcast_, broadcast_variables
from hvdtape._training.xla.function import function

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
    "ShardedEmbedding",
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
