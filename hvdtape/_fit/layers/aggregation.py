"""The variables that layers update by themselves, such as counters and running means."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._comm.sample_weights import SampleWeights, Share
from hvdtape._comm.weights import weigh
from hvdtape._compat import keras_compat, private
from hvdtape._compat.ops import Sum
from hvdtape._compat.variables import assign_locally, is_seed, local_copies, unwrap
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors

# Moving statistics are averaged after each epoch, and a recurrent state belongs to its batch.
_EXEMPT = (keras.layers.BatchNormalization, keras.layers.RNN)


def layer_variables(model: keras.Model, exempt: tuple[type, ...] = _EXEMPT) -> list[keras.Variable]:
    """Returns the variables that were created as non-trainable, but not a frozen layer's
    weights."""
    found = {
        id(variable): variable
        for layer in keras_compat.layers_of(model)
        if not isinstance(layer, exempt) and not hasattr(layer, "adapt")
        for variable in private.get(layer, "Layer._non_trainable_variables")
        if not is_seed(variable) and unwrap(variable).dtype.is_numeric
    }
    return list(found.values())


def has_aggregation(variable: keras.Variable) -> bool:
    return getattr(variable, "aggregation", "none") != "none"


@contextlib.contextmanager
def aggregating(
    variables: list[keras.Variable], processes: ProcessCommunicator, weights: SampleWeights
) -> Iterator[None]:
    """Combines what a step changes on each rank, as each variable's `aggregation` says."""

    def read(variable: keras.Variable) -> tf.Tensor:
        value = local_copies(variable)[0].read_value()
        return value if value.dtype == tf.float32 else tf.cast(value, tf.float64)

    before = list(map(read, variables))
    yield
    part = weights.factor(Share.OF_RANK)
    factors = {
        "sum": tf.sign(part),
        "mean": part / processes.size,
        "only_first_replica": weights.factor(Share.IS_FIRST_RANK),
    }
    changes = [
        weigh(read(variable) - start, factors[variable.aggregation])
        for variable, start in zip(variables, before, strict=True)
    ]
    totals = reduce_tensors(Route(workers=processes), changes, ReduceOptions(Sum))
    for variable, start, total in zip(variables, before, totals, strict=True):
        dtype, value = unwrap(variable).dtype, start + total
        assign_locally(variable, tf.cast(tf.round(value) if dtype.is_integer else value, dtype))
