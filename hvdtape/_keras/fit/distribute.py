"""`distribute`, and the `fit` and `evaluate` that it gives a model."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable

import keras

from hvdtape._base import compat, keras2
from hvdtape._base.types import Keyword, Nest
from hvdtape._data.records import reading_together
from hvdtape._job import current
from hvdtape._keras.callbacks.backup import Backup
from hvdtape._keras.callbacks.selection import JobCallbacks
from hvdtape._keras.callbacks.sharded import swap_together
from hvdtape._keras.fit.call import FitCall, supervisor
from hvdtape._keras.fit.trainer import Trainer, attach
from hvdtape._keras.layers.batch_norm import synchronize_layers
from hvdtape._keras.metrics.logs import parse_method
from hvdtape._keras.verify.automatic import FirstStepCheck
from hvdtape._public import optimizer
from hvdtape._training.hook import hook_of

_Stock = Callable[..., Nest]
_Arguments = dict[str, Keyword]


def distribute(
    model: keras.Model,
    *,
    distribute_reduction_method: str = "auto",
    verify: bool = True,
    **hook_options: Keyword,
) -> keras.Model:
    """Makes a compiled model's `fit`, `train_on_batch` and `evaluate` distributed.

    Every rank then calls them together, each with its own part of the data.

    Args:
        model: A compiled Keras model. If it is compiled again, it stays distributed.
        distribute_reduction_method: How to combine values that a custom step returns and that
            are no metric's result: "sum", "mean", "first", "concat", or "auto", which sums a
            strategy's replicas and takes the sample-weighted mean across processes. "auto"
            gives way to the model's attribute of the same name.
        verify: Whether `fit` checks its first step as `verify` does, and warns. It does so only
            if the step, a loss or a metric is your own.
        **hook_options: Those of `DistributedOptimizer`, for each optimizer that the model holds.

    Returns:
        The same model.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x = hvd.shard(np.arange(5.0)[:, None])
        >>> history = hvd.distribute(model).fit(x, 2 * x, verbose=0)
        >>> hvd.assert_in_sync(model.weights)
    """
    keras2.refuse(model, "hvd.distribute")
    if not isinstance(model, keras.Model):
        raise TypeError(f"model={model!r} is no Keras 3 model. Pass a compiled keras.Model.")
    if not model.compiled:
        raise ValueError("The model is not compiled. Call model.compile(), then hvd.distribute.")
    method = parse_method(distribute_reduction_method)
    options = optimizer.hook_options(**hook_options)
    hook = model.optimizer is not None and hook_of(model.optimizer)
    if hook and hook_options and hook.options != options:
        raise ValueError(
            "The model's optimizer is already hooked, with other options. Give the options "
            "once, to either hvd.DistributedOptimizer or hvd.distribute."
        )
    options = hook.options if hook else options
    current.processes(model.distribute_strategy, options.process_set)
    trainer = attach(model)
    trainer.method, trainer.hook_options = method, options
    trainer.check = (trainer.check or FirstStepCheck(trainer.state)) if verify else None
    trainer.follow_job().hook_optimizers()
    synchronize_layers(model, options.process_set)
    for name, replacement in (("fit", _fit), ("evaluate", _evaluate)):
        compat.replace(model, f"Model.{name}", _by_keyword(trainer, name, replacement))
    return model


def _by_keyword(
    trainer: Trainer, name: str, replacement: Callable[[Trainer, _Stock, _Arguments], Nest]
) -> _Stock:
    stock = getattr(type(trainer.model), name).__get__(trainer.model)
    names = list(inspect.signature(stock).parameters)
    if "callbacks" not in names:  # A subclass passes *args on.
        names = list(inspect.signature(getattr(keras.Model, name)).parameters)[1:]

    @functools.wraps(stock)
    def call(*args: Keyword, **kwargs: Keyword) -> Nest:
        arguments = dict(**dict(zip(names, args, strict=False)), **kwargs)
        return replacement(trainer.follow_job(), stock, arguments)

    return call


def _fit(trainer: Trainer, stock: _Stock, arguments: _Arguments) -> Nest:
    call = FitCall(trainer, stock, arguments)
    with call.cleanup:
        if supervise := supervisor.get():
            return supervise(call)
        if call.keeper is None:
            return call.run([])
        backup = Backup(call)
        backup.handle_sigterm()
        return call.run([backup])


def _evaluate(trainer: Trainer, stock: _Stock, arguments: _Arguments) -> Nest:
    validation, scope = compat.is_validation(arguments), trainer.scope
    # What only some ranks do, each of them does alone.
    together = scope.all_validate if validation else scope.same_callbacks
    scope = dataclasses.replace(scope, in_evaluate=True, evaluates_together=together)
    cleanup = contextlib.ExitStack()
    if together and not validation:
        job = JobCallbacks(trainer.state, "evaluate", arguments.get("callbacks"), {})
        arguments |= {
            "callbacks": job.callbacks(),
            **({"verbose": 0} if trainer.state.rank else {}),
        }
        swap_together(trainer.state, job, arguments["callbacks"], cleanup)
        trainer.current_pass(training=False).begin(needs_broadcast=not scope.in_fit)
        scope = dataclasses.replace(scope, exact_test_logs=job.any("reads_test_batches"))
    data = arguments.get("x") if together and not validation else None
    with cleanup, reading_together(data), trainer.within(scope):
        return stock(**arguments)
