"""`hvd.verify`, for a model or a custom loop's function."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping

import keras

from hvdtape._comm.engines.strategy import replica_count
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import keras2, keras_compat
from hvdtape._compat.log import logger
from hvdtape._compat.types import Keyword, Nest
from hvdtape._compat.variables import is_seed
from hvdtape._fit.state import ModelState
from hvdtape._fit.step import Step
from hvdtape._fit.trainer import attach, process_set_of
from hvdtape._fit.verify.automatic import verify_step
from hvdtape._fit.verify.experiment import Unverifiable, Verdict, require_none, run_experiment
from hvdtape._fit.verify.rows import agree_on_parts, first_batch
from hvdtape._fit.verify.subjects import ModelStep, OwnStep
from hvdtape._ops.arguments import Among
from hvdtape._training.hook import hook_of
from hvdtape._training.state.compare import require_close
from hvdtape._training.state.inventory import Kind
from hvdtape._training.state.preprocessing import caching_layers, refresh
from hvdtape._training.state.snapshot import SnapshotsInPlace, restore


def verify(
    model: keras.Model | Callable[..., Nest],
    x: Nest,
    y: Nest = None,
    *,
    sample_weight: Nest = None,
    class_weight: Mapping[int, float] | None = None,
    process_set: Among = None,
    **fit_options: Keyword,
) -> list[str]:
    """Checks that a distributed step gives what one process gives on the same rows.

    Every rank calls it. It splits five rows unevenly, and compares gradients, logs and the state
    of layers. If they differ, it raises a `RuntimeError` on every rank. It changes nothing.

    Args:
        model: A distributed model, or a custom loop's function that takes `x`, and `y` and
            `sample_weight` if they are given, and returns reduced gradients.
        x: This rank's data, as for `fit`, but no generator.
        y: As for `fit`.
        sample_weight: As for `fit`.
        class_weight: As for `fit`.
        process_set: The ranks that take part in a function's step, if not all do.
        **fit_options: The other options of `fit`, which change nothing.

    Returns:
        What could not be checked, and why. Rank 0 also logs that as a warning.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", keras.losses.Dice())
        >>> x = hvd.shard(np.arange(8.0)[:, None])
        >>> hvd.verify(hvd.distribute(model), x, x)
        []
    """
    keras2.refuse(model, "hvd.verify of a model")
    if unknown := set(fit_options) - set(inspect.signature(keras.Model.fit).parameters):
        raise TypeError(f"hvd.verify has no option {min(unknown)!r}, and neither has fit.")
    if isinstance(model, keras.Layer):
        if not (getattr(model, "optimizer", None) and hook_of(model.optimizer)):
            raise ValueError("The model is not distributed. Compile it, and call hvd.distribute.")
        route = current.members(model.distribute_strategy, process_set_of(model))
    elif callable(model):
        route = current.route(process_set)
    else:
        raise TypeError(f"model={model!r} is no Keras model and no function. Pass one of these.")
    batch, processes = first_batch(x, y, sample_weight, class_weight), route.workers
    try:
        if isinstance(model, keras.Layer) and route.hops:
            difference, unchecked = _verify_model(model, batch)
        elif isinstance(processes, ProcessCommunicator) and not route.replicas:
            difference, unchecked = _verify_function(processes, model, batch)
        else:
            raise Unverifiable("it needs two or more ranks, or a model under a strategy")
    except Unverifiable as reason:
        difference, unchecked = None, [f"the step, because {reason}"]
    if difference:
        raise RuntimeError(difference)
    if unchecked and route.hops and processes.rank == 0:
        logger.warning("hvd.verify could not check %s.", "; ".join(unchecked))
    return unchecked


def _verify_model(model: keras.Model, batch: Nest) -> Verdict:
    trainer = attach(model)
    trainer.current_pass(training=True)  # This also hooks new optimizers and layers.
    state, method = trainer.state, trainer.state.reduction_method
    step = Step(state, True, trainer.prepare_parts)  # A new step, so that `fit`'s keeps its traces.
    if (parts := agree_on_parts(state.workers, [batch])) is None:
        raise Unverifiable("no rank has any rows")
    step.build((parts.first,) * replica_count(model.distribute_strategy), method)
    with _equal_for_now(state):
        return verify_step(state, ModelStep(state, step, method, is_asked_for=True), step, (batch,))


@contextlib.contextmanager
def _equal_for_now(state: ModelState) -> Iterator[None]:
    """Broadcasts the weights as `fit` would, and restores them afterwards."""
    weights = state.inventory().of(Kind.WEIGHT)
    snapshot = SnapshotsInPlace(weights).take()
    try:
        state.broadcast(training=False)
        yield
    finally:
        restore(weights, snapshot)
        state.generation += any(
            list(map(refresh, caching_layers(keras_compat.layers_of(state.model))))
        )


def _verify_function(
    processes: ProcessCommunicator, function: Callable[..., Nest], batch: Nest
) -> Verdict:
    if (parts := agree_on_parts(processes, [batch])) is None:
        raise Unverifiable("no rank has any rows")
    try:
        subject = OwnStep(processes, function, parts.first)
        obstacle = subject.effect
    except Exception as error:
        obstacle = f"no trace shows which variables it uses ({str(error).strip().splitlines()[-1]})"
    require_none(processes, obstacle)
    verdict = run_experiment(processes, subject, parts)
    if verdict.difference:
        require_close(
            processes,
            [variable for variable in subject.variables if not is_seed(variable)],
            "These variables differ between ranks: {}. Call hvd.broadcast_variables before the "
            "first step, and before hvd.verify.",
        )
    return verdict
