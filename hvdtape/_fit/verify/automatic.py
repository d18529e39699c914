"""The check before a distributed model's first training step, if it has parts of the user's own."""

import contextlib
import weakref

import keras
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras_compat
from hvdtape._compat.log import logger
from hvdtape._fit.batches import Batch
from hvdtape._fit.losses.pooled import is_from_keras
from hvdtape._fit.state import ModelState
from hvdtape._fit.step import Step
from hvdtape._fit.verify.experiment import (
    NoReference,
    Unverifiable,
    Verdict,
    require_none,
    run_experiment,
)
from hvdtape._fit.verify.outcomes import listed
from hvdtape._fit.verify.rows import agree_on_parts
from hvdtape._fit.verify.subjects import ModelStep
from hvdtape._fit.verify.undo import lasting_effect
from hvdtape._training.optimizers import has_own_apply, optimizers_of

_METHODS = ("train_step", "compute_loss")
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative")
_OFF = "If you are sure that the step is right, pass verify=False to hvd.distribute."


def verify_step(state: ModelState, subject: ModelStep, step: Step, batch: Batch) -> Verdict:
    """Compares a built step with one process's, on all ranks together. Their weights must be
    equal."""
    workers = state.workers
    require_none(workers, subject.obstacle() or (step.graph and lasting_effect(step.graph)))
    if (parts := agree_on_parts(workers, batch)) is None:
        raise NoReference("no rank has any rows")
    try:
        verdict = run_experiment(workers, subject, parts.evenly() if subject.scales[1:] else parts)
        if verdict.difference and state.members.replicas:
            # A step may divide by all replicas' rows, or by its own and the number of replicas.
            step.is_mean_of_replica = True
            other = run_experiment(workers, subject, parts)
            step.is_mean_of_replica = not other.difference
            verdict = other if step.is_mean_of_replica else verdict
    except NoReference:
        raise
    except Unverifiable as reason:  # The step may accept only one batch size.
        wholes = agree_on_parts(workers, batch, rows=None)
        assert wholes
        try:
            verdict = run_experiment(workers, subject, wholes, regroups=True)
        except Unverifiable:
            raise reason from None
        verdict.unchecked.append(f"the scale of the gradients, because {reason}")
    if subject.per_rank:
        names = listed([repr(layer.name) for layer in subject.per_rank])
        verdict.unchecked.append(f"what {names} do in training, which is each rank's own")
    return verdict


class FirstStepCheck:
    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._passed: weakref.WeakSet[Step] = weakref.WeakSet()
        self._has_passed = False

    def __call__(self, step: Step, method: str, batch: Batch) -> None:
        """Checks the step once for each `compile`, and raises on all ranks if it is wrong."""
        state = self._state
        if step in self._passed or not (state.members.hops and _is_due(state.model, step)):
            return
        # After an elastic change the step is new, but what it computes is not.
        is_elastic = current.in_elastic_job()
        if not (is_elastic and any(state.exchange("whether to verify", self._has_passed))):
            with contextlib.suppress(NoReference):
                self._check(step, method, batch)
        self._passed.add(step)
        self._has_passed = True

    def _check(self, step: Step, method: str, batch: Batch) -> None:
        subject = ModelStep(self._state, step, method, is_asked_for=False)
        try:
            difference, unchecked = verify_step(self._state, subject, step, batch)
        except NoReference:
            raise
        except Unverifiable as reason:
            difference = f"hvdtape cannot compare this step with one process's, because {reason}."
        if difference:
            raise RuntimeError(f"{difference} {_OFF}")
        if unchecked:
            logger.debug("The check of the first step has left out %s.", "; ".join(unchecked))


def _is_due(model: keras.Model, step: Step) -> bool:
    methods = ((getattr(model, name), getattr(keras.Model, name)) for name in _METHODS)
    if any(getattr(own, "__func__", None) is not stock for own, stock in methods):
        return True
    losses = [
        part
        for part in tf.nest.flatten(vars(model).get("loss"))
        if not isinstance(part, str | None)
    ]
    return (
        not (step.knows_added_losses and all(map(is_from_keras, losses)))
        or any(map(_is_users, keras_compat.layers_of(model)))
        or any(map(has_own_apply, optimizers_of(model)))
    )


def _is_users(layer: keras.Layer) -> bool:
    """Whether it runs code that may mix the rows of a batch."""
    ops = [op for op in keras_compat.operations_of(layer) if not isinstance(op, keras.Layer)]
    ops = [op for op in ops if type(op).__name__ not in _ARITHMETIC]
    functions = (vars(layer).get(name) for name in ("activation", "activity_regularizer"))
    parts = [layer, *(found for found in functions if found is not None)]
    axes = tf.nest.flatten(vars(layer).get("axis", ()))
    is_stock = all(getattr(part, "__module__", "").startswith("keras.") for part in parts)
    return bool(ops) or not is_stock or 0 in axes or isinstance(layer, keras.layers.Lambda)
