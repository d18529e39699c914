"""Horovod's elastic states. A job that uses them runs, but keeps the ranks that it began with."""

from hvdtape._keras.elastic_state import (
    CommitStateCallback,
    KerasState,
    ObjectState,
    TensorFlowKerasState,
    TensorFlowState,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
    run,
)

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "TensorFlowKerasState",
    "TensorFlowState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
