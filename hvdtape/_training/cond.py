"""A conditional that works where `tf.cond` does not: around a strategy's collectives."""

from collections.abc import Callable

import tensorflow as tf

from hvdtape._comm.engines.strategy import distribute_values
from hvdtape._compat.tf_compat import leave_unconverted
from hvdtape._compat.types import Nest


@leave_unconverted
def cond(
    predicate: bool | tf.Tensor,
    true_fn: Callable[[], Nest],
    false_fn: Callable[[], Nest] | None = None,
) -> Nest:
    """Runs `true_fn` or `false_fn`, which may hold collectives and optimizer updates.

    Args:
        predicate: A scalar boolean, which must be the same on every rank and replica.
        true_fn: What to run if it holds.
        false_fn: What to run otherwise. It must return the same structure as `true_fn`.

    Returns:
        The result of the branch that ran, or None if there is no `false_fn`.

    Examples:
        >>> float(hvd.cond(tf.constant(True), lambda: hvd.allreduce(3.0), lambda: 0.0))
        3.0
    """
    branches = (true_fn, false_fn) if false_fn else (lambda: _discard(true_fn()), lambda: None)
    if isinstance(predicate, bool):
        return branches[not predicate]()
    predicate = tf.convert_to_tensor(predicate)
    context = tf.distribute.get_replica_context()
    if tf.executing_eagerly() or context is None or not tf.distribute.has_strategy():
        return tf.cond(predicate, *branches)
    # A replica cannot meet the others from inside a branch, so they branch together.
    return context.merge_call(_cond_across_replicas, args=(predicate, branches))


def _discard(result: object) -> None:
    return None


@leave_unconverted
def _cond_across_replicas(
    strategy: tf.distribute.Strategy, predicate: Nest, branches: Nest
) -> Nest:
    local = strategy.experimental_local_results
    call = leave_unconverted(lambda branch: branch())

    def on_each_replica(branch: Nest) -> Callable[[], Nest]:
        # In a dict, because tf.cond unpacks a list of one.
        run = strategy.extended.call_for_each_replica
        return lambda: dict(enumerate(local(run(call, args=(branch,)))))

    results = tf.cond(local(predicate)[0], *map(on_each_replica, branches))
    return distribute_values(strategy, list(results.values())) if len(results) > 1 else results[0]
