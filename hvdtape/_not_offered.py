"""Horovod's names that hvdtape does not have, and what to use in their place."""

_PROCESS_SETS = "Process sets are not offered yet: every collective spans all ranks."
_REASONS = {
    "Adasum": "Adasum is not offered yet. Use op=hvd.Average.",
    "elastic": "Elastic mode is not offered yet. Restart the job with BackupAndRestore.",
    "ProcessSet": _PROCESS_SETS,
    "add_process_set": _PROCESS_SETS,
    "remove_process_set": _PROCESS_SETS,
    "global_process_set": _PROCESS_SETS,
    "join": "Iterate with hvd.lockstep, or use hvd.distribute, which takes uneven data.",
    "alltoall": "Only the collectives of data-parallel training are offered.",
    "reducescatter": "Use hvd.allreduce, and take this rank's part.",
    "grouped_reducescatter": "Use hvd.grouped_allreduce, and take this rank's parts.",
    "grouped_allgather": "Call hvd.allgather for each tensor.",
    "Product": "Use op=hvd.Sum on the logarithms.",
    "broadcast_": "Use hvd.broadcast_variables.",
    "broadcast_global_variables": "Use hvd.broadcast_variables.",
    "PartialDistributedGradientTape": "Use the tape's register_local_source.",
    "PartialDistributedOptimizer": "Use the optimizer's register_local_var.",
    "start_timeline": "Use `horovodrun --timeline-filename`.",
    "stop_timeline": "Use `horovodrun --timeline-filename`.",
}


def error(name: str) -> AttributeError:
    if name in _REASONS:
        return AttributeError(f"hvdtape does not offer Horovod's `{name}`. {_REASONS[name]}")
    return AttributeError(f"module 'hvdtape' has no attribute {name!r}")
