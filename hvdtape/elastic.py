"""Training that goes on when workers leave and join."""

from hvdtape._horovod.elastic_callbacks import (
    CommitStateCallback,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)
from hvdtape._recovery.elastic.run import run
from hvdtape._recovery.elastic.states import (
    KerasState,
    ObjectState,
    TensorFlowKerasState,
    TensorFlowState,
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
