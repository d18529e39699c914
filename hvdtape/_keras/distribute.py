"""`distribute`, and the `fit` and `evaluate` that it gives a model."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable

import keras

from hvdtape import _compat
from hvdtape._job import current
from hvdtape._keras.backup import Backup
from hvdtape._keras.batch_norm import synchronize_layers
from hvdtape._keras.elastic_fit import ElasticFit
from hvdtape._keras.job_callbacks import JobCallbacks
from hvdtape._keras.journal import Journal, active_journal
from hvdtape._keras.logs import parse_method
from hvdtape._keras.trainer import Scope, Trainer, attach
from hvdtape._public import optimizer
from hvdtape._training.hook import hook_of
from hvdtape._types import Keyword, Nest

_Stock = Callable[..., Nest]
_Arguments = dict[str, Keyword]


def distribute(
    model: keras.Model, *, distribute_reduction_method: str = "auto", **hook_options: Keyword
) -> keras.Model:
    """Makes a compiled model's `fit`, `train_on_batch` and `evaluate` distributed.

    Every rank then calls them together, each with its own part of the data.

    Args:
        model: A compiled Keras model. If it is compiled again, it stays distributed.
        distribute_reduction_method: How to combine values that a custom step returns and that
            are no metric's result: "sum", "mean", "first", "concat", or "auto", which sums a
            strategy's replicas and takes the sample-weighted mean across processes. "auto"
            gives way to the model's attribute of the same name.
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
    trainer.follow_job().hook_optimizers()
    synchronize_layers(model, options.process_set)
    for name, replacement in (("fit", _fit), ("evaluate", _evaluate)):
        _compat.replace(model, f"Model.{name}", _by_keyword(trainer, name, replacement))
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
    validates = arguments.get("validation_data") is not None or arguments.get("validation_split")
    facts = {
        "initial_epoch": int(arguments.get("initial_epoch", 0)),
        "epochs": int(arguments.get("epochs", 1)),
        "validation": bool(validates) and str(arguments.get("validation_freq", 1)),
    }
    job = JobCallbacks(trainer, "fit", arguments.get("callbacks"), facts)
    if not job.same("epochs"):
        epochs = [note["epochs"] for note in job.notes]
        raise ValueError(f"The ranks call fit with epochs={epochs}. Pass the same on every rank.")
    keeper = job.first_with("save_freq")
    root = trainer.state.root = keeper or 0
    first_epoch, callbacks = job.notes[root]["initial_epoch"], job.callbacks()
    journal, elastic = active_journal.get(), None
    if journal and journal.is_kept:
        has_fixed_steps = bool(arguments.get("steps_per_epoch"))
        elastic = ElasticFit(trainer, journal, list(callbacks), first_epoch, has_fixed_steps)
        if elastic.place.is_finished:
            return elastic.skip()
    backup = None if keeper is None else _make_backup(trainer, job, keeper, journal, elastic)
    decisions = [found for found in (backup, elastic) if found]
    callbacks += [_Agreement(trainer), *decisions]
    arguments |= {"callbacks": callbacks, "initial_epoch": first_epoch}
    if trainer.rank:
        arguments["verbose"] = 0
    for training in (False, True):
        found = trainer.current_pass(training)
        found.restart()
        found.needs_broadcast = training
    trainer.rates.every_step = job.any("acts_on_batches")
    scope = Scope(
        in_fit=True,
        all_validate=job.same("validation"),
        same_callbacks=job.same("types"),
        exact_train_logs=job.any("reads_train_batches"),
        exact_test_logs=job.any("reads_test_batches"),
        looks_ahead=not (job.any("acts_on_batches") or job.any("stops_on_nan")),
        decisions=decisions,
    )
    with contextlib.ExitStack() as stack:
        if decisions:
            stack.callback(_compat.replace, trainer.model, "Model._initial_epoch", None)
        if backup and not journal:  # In an elastic job, a rank that gets SIGTERM leaves alone.
            stack.enter_context(backup.handling_sigterm())
        stack.enter_context(trainer.within(scope))
        history = stock(**arguments)
    # A callback on one rank may have restored weights, or a backup may have left no epoch to run.
    trainer.state.broadcast(training=False)
    return elastic.end(history) if elastic else history


def _make_backup(
    trainer: Trainer,
    job: JobCallbacks,
    keeper: int,
    journal: Journal | None,
    elastic: ElasticFit | None,
) -> Backup:
    # After a change of workers, what they hold is newer than any backup.
    is_outdated = elastic.resumes if elastic else bool(journal and journal.has_restarted)
    own = job.backup if keeper == trainer.rank else None
    save_freq, first_epoch = job.notes[keeper]["save_freq"], job.notes[keeper]["initial_epoch"]
    backup = Backup(trainer, own, keeper, save_freq, first_epoch, not is_outdated, job.callbacks())
    if elastic and job.backup:
        elastic.write_backup = functools.partial(backup.write_alone, str(job.backup.backup_dir))
    return backup


def _evaluate(trainer: Trainer, stock: _Stock, arguments: _Arguments) -> Nest:
    validation, scope = _compat.is_validation(arguments), trainer.scope
    # What only some ranks do, each of them does alone.
    together = scope.all_validate if validation else scope.same_callbacks
    scope = dataclasses.replace(scope, in_evaluate=True, evaluates_together=together)
    if together and not validation:
        job = JobCallbacks(trainer, "evaluate", arguments.get("callbacks"), {})
        arguments |= {"callbacks": job.callbacks(), **({"verbose": 0} if trainer.rank else {})}
        found = trainer.current_pass(training=False)
        found.restart()
        found.needs_broadcast = not scope.in_fit
        scope = dataclasses.replace(scope, exact_test_logs=job.any("reads_test_batches"))
    with trainer.within(scope):
        return stock(**arguments)


class _Agreement(keras.callbacks.Callback):
    """Runs after the user's callbacks, and turns what they decided into one decision."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def on_epoch_end(self, epoch: int, logs: Nest = None) -> None:
        stops = self._trainer.exchange("the end of an epoch", bool(self.model.stop_training))
        self.model.stop_training = any(stops)
