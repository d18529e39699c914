"""The check that `fit` makes by itself, of a model that has parts of the user's own."""

import contextlib

import keras
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.log import logger
from hvdtape._base.types import Nest
from hvdtape._communicator.calls import MismatchError
from hvdtape._engines.horovod import lost_connection
from hvdtape._keras.fit.state import ModelState
from hvdtape._keras.fit.step import Step
from hvdtape._keras.losses.pooled import is_from_keras
from hvdtape._keras.verify.experiment import (
    Unverifiable,
    Verdict,
    lasting_effect,
    require_none,
    run_experiment,
)
from hvdtape._keras.verify.outcomes import listed
from hvdtape._keras.verify.rows import agree_on_parts
from hvdtape._keras.verify.subjects import ModelStep

_METHODS = ("train_step", "compute_loss", "compute_metrics")


def verify_step(state: ModelState, step: Step, method: str, batch: Nest) -> Verdict:
    """Collective. The step has been built, and the ranks' weights are equal."""
    assert state.processes
    require_none(state.processes, step.graph and lasting_effect(step.graph))
    if (parts := agree_on_parts(state.processes, state.process_set, batch)) is None:
        raise Unverifiable("no rank has any rows")
    subject = ModelStep(state, step, method)
    verdict = run_experiment(state.processes, subject, parts)
    if subject.per_rank:
        names = listed([repr(layer.name) for layer in subject.per_rank])
        verdict.unchecked.append(f"what {names} do in training, which is each rank's own")
    return verdict


class FirstStepCheck:
    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._checked_optimizer: keras.Optimizer | None = None

    def __call__(self, step: Step, method: str, batch: Nest) -> None:
        """Collective, before a pass's first step. It warns, once for each compiled model."""
        state, model = self._state, self._state.model
        if not state.processes or state.members.replicas or not _is_due(model, step):
            return
        is_new = model.optimizer is not self._checked_optimizer
        self._checked_optimizer = model.optimizer
        if not all(state.exchange("whether to verify", is_new)):  # An elastic job has newcomers.
            return
        try:
            difference, unchecked = verify_step(state, step, method, batch)
        except Exception as error:  # A check must not end a job that would have run.
            if isinstance(error, tf.errors.OpError) and lost_connection(error):
                raise
            difference, unchecked = None, [f"the step, because {error}"]
        _meet_again(state)
        if state.rank == 0 and difference:
            logger.warning(
                "%s To skip this check, pass verify=False to hvd.distribute.", difference
            )
        if state.rank == 0 and unchecked:
            logger.info("hvd.verify could not check %s.", "; ".join(unchecked))


def _meet_again(state: ModelState) -> None:
    """A rank whose trial has failed breaks off the others' calls, until all are here."""
    for _ in range(2):
        with contextlib.suppress(MismatchError):
            state.exchange("the end of verify", None)
            return
    state.exchange("the end of verify", None)


def _is_due(model: keras.Model, step: Step) -> bool:
    methods = ((getattr(model, name), getattr(keras.Model, name)) for name in _METHODS)
    if any(getattr(own, "__func__", None) is not stock for own, stock in methods):
        return not model.run_eagerly  # Only a trace shows what such a step changes.
    compiled = [vars(model).get("loss"), compat.compiled_metrics(model), model.metrics]
    parts = [part for part in tf.nest.flatten(compiled) if not isinstance(part, str | None)]
    layers = step.layers_that_add_losses
    return not all(map(is_from_keras, [*parts, *layers]))
