"""Training that goes on when workers leave and join."""

from hvdtape._elastic.callbacks import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hvdtape._elastic.run import run
from hvdtape._elastic.states import KerasState, ObjectState, TensorFlowKerasState, TensorFlowState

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
