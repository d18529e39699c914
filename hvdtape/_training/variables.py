"""Collectives on variables."""

from collections.abc import Iterable, Sequence

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.engines.strategy import once_per_process
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import keras_compat
from hvdtape._compat.layers import is_synchronized, owners_of
from hvdtape._compat.placement import outside_xla
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import VariableSet, is_seed, is_variable, unwrap
from hvdtape._ops.arguments import Among
from hvdtape._ops.collectives.variables import assign_from
from hvdtape._training.batch_norm import synchronize_layers
from hvdtape._training.sharded.whole_state import require_loaded_alike, whole_of, wholes_of
from hvdtape._training.state.compare import require_equal
from hvdtape._training.state.preprocessing import caching_layers, refresh
from hvdtape._training.state.sync import separate_seeds


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int = 0,
    inplace: bool = False,
    *,
    process_set: Among = None,
) -> None:
    """Assigns the values of `root_rank` to every rank's variables.

    Keras's random seed states are made to differ instead, and so are dropout masks. Sharded
    tables and optimizer state are left out. A `Normalization` layer takes up its new values,
    and a batch norm with `synchronized=True` spans these ranks from then on.

    Args:
        variables: Keras or TensorFlow variables, in the same order on every rank.
        root_rank: The rank whose value counts.
        inplace: Horovod's; it changes nothing.
        process_set: The ranks that take part, if not all do.

    Examples:
        >>> w = tf.Variable(hvd.rank() + 5)
        >>> hvd.broadcast_variables([w])
        >>> int(w)
        5
    """
    variables = _listed(variables)
    with tf.init_scope():
        require_loaded_alike(wholes_of(variables))
    chosen = _shared(variables)
    workers = _workers_of(chosen, process_set)
    root = current.place_of_root(root_rank, workers, process_set)
    if not workers.is_alone:
        once_per_process(lambda: _broadcast(workers, chosen, root, process_set))
        if isinstance(workers, ProcessCommunicator) and tf.executing_eagerly():
            workers.shard_log.is_due = True
        if (seeds := list(filter(is_seed, variables))) and tf.executing_eagerly():
            once_per_process(lambda: separate_seeds(workers, seeds))


@tf.autograph.experimental.do_not_convert
def broadcast_(
    variables: Iterable[Variable],
    root_rank: int = 0,
    name: str | None = None,
    *,
    process_set: Among = None,
) -> list[tf.Tensor]:
    """Does what `broadcast_variables` does, and returns the values.

    Args:
        variables: Keras or TensorFlow variables, in the same order on every rank.
        root_rank: The rank whose value counts.
        name: Horovod's; it changes nothing.
        process_set: The ranks that take part, if not all do.

    Returns:
        The variables' new values.

    Examples:
        >>> int(hvd.broadcast_([tf.Variable(hvd.rank())], root_rank=1)[0])
        1
    """
    listed = _listed(variables)
    broadcast_variables(listed, root_rank, process_set=process_set)
    return [unwrap(variable).read_value() for variable in listed]


def _broadcast(
    workers: Communicator, variables: list[Variable], root: int, process_set: Among
) -> None:
    # Searching for a variable's layer is slow, so only these names trigger it.
    likely = [v for v in variables if v.name in ("variance", "moving_variance")]
    owners = owners_of(likely) if likely else []
    wanted = VariableSet(likely)
    owners = [
        layer
        for layer in owners
        if len(keras_compat.layers_of(layer)) == 1 and any(w in wanted for w in layer.weights)
    ]
    for layer in owners:
        if getattr(layer, "synchronized", False) and not is_synchronized(layer):
            synchronize_layers(layer, process_set)
    layers = caching_layers(owners)
    if tf.executing_eagerly():
        assign_from(workers, variables, root)
        for layer in layers:
            refresh(layer)
        return
    cached = [(layer, v, unwrap(v).read_value()) for layer in layers for v in layer.weights]
    assign_from(workers, variables, root)
    for layer, variable, before in cached:
        message = (
            f"A broadcast in a tf.function cannot change the layer {layer.name!r}, whose values "
            "are fixed in the graph. Call hvd.broadcast_variables before the first step."
        )
        with outside_xla():
            tf.debugging.assert_equal(unwrap(variable), before, message)


@tf.autograph.experimental.do_not_convert
def assert_in_sync(variables: Iterable[Variable], *, process_set: Among = None) -> None:
    """Raises on every rank, naming the variables whose bits differ between ranks or replicas.

    Only a checksum of each is sent. Seed states and all that is sharded are left out.

    Args:
        variables: Keras or TensorFlow variables, in the same order on every rank.
        process_set: The ranks that take part, if not all do.

    Examples:
        >>> w = keras.Variable(float(hvd.rank()))
        >>> hvd.broadcast_variables([w])
        >>> hvd.assert_in_sync([w])
    """
    chosen = _shared(_listed(variables))
    workers = _workers_of(chosen, process_set)
    once_per_process(lambda: require_equal(workers, chosen))


def _listed(variables: Iterable[Variable]) -> list[Variable]:
    if isinstance(variables, keras.Layer | keras.Optimizer):
        raise TypeError(f"`variables` is a {type(variables).__name__}. Pass its `.variables`.")
    found = [variables] if is_variable(variables) else tf.nest.flatten(list(variables))
    for variable in found:
        if not is_variable(variable):
            raise TypeError(
                f"`variables` holds a {type(variable).__name__}. Pass variables, such as "
                "model.variables and optimizer.variables."
            )
    return list(found)


def _shared(variables: Sequence[Variable]) -> list[Variable]:
    return [v for v in variables if not (whole_of(v) or is_seed(v))]


def _workers_of(variables: Sequence[Variable], process_set: Among) -> Communicator:
    """Returns the variables' communicator. A strategy's span its workers, even outside its
    scope."""
    strategies = (getattr(unwrap(v), "distribute_strategy", None) for v in variables)
    return current.workers(next(filter(None, strategies), None), process_set)
