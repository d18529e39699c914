"""`horovod.tensorflow.elastic`."""

from hvdtape.elastic import ObjectState, TensorFlowKerasState, TensorFlowState, run

__all__ = ["ObjectState", "TensorFlowKerasState", "TensorFlowState", "run"]
