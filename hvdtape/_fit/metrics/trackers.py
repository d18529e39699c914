"""Has a `Mean` of a batch's loss count once for each combined batch, and not once for each rank."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.types import Nest


@contextlib.contextmanager
def weighing_trackers(model: keras.Model, share: Callable[[], tf.Tensor]) -> Iterator[None]:
    """`share` gives the calling replica's part of the combined batch."""

    @tf.autograph.experimental.do_not_convert
    def update(stock: Callable[..., None], values: Nest, sample_weight: Nest = None) -> None:
        is_of_batch = sample_weight is None and len(keras.ops.convert_to_tensor(values).shape) == 0
        stock(values, sample_weight=share() if is_of_batch else sample_weight)

    with contextlib.ExitStack() as stack:
        for metric in {id(metric): metric for metric in model.metrics}.values():
            if type(metric).update_state is keras.metrics.Mean.update_state:
                weighed = functools.partial(update, metric.update_state)
                stack.enter_context(private.replacing(metric, "Metric.update_state", weighed))
        yield
