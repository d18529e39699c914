"""Takes over the functions with which one model instance runs its steps."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator

import keras

from hvdtape._comm.engines.strategy import worker_count
from hvdtape._comm.job import current
from hvdtape._compat import private, tf_compat
from hvdtape._compat.types import Keyword, Nest
from hvdtape._fit.epochs import EpochIterator, forget_length
from hvdtape._fit.iterators import Iterators
from hvdtape._fit.metrics.logs import parse_method
from hvdtape._fit.options import FitOptions
from hvdtape._fit.passes import Pass, PassData
from hvdtape._fit.rates import Rates
from hvdtape._fit.state import ModelState
from hvdtape._fit.step import Step
from hvdtape._ops.arguments import Among
from hvdtape._training.embedding.layer import has_tables
from hvdtape._training.hook import hook_of
from hvdtape._training.optimizer import hook
from hvdtape._training.optimizers import optimizers_of

StepFunction = Callable[[Iterator[Nest]], Nest]


def attach(model: keras.Model) -> "Trainer":
    return (_trainer_of(model) or Trainer(model)).follow_job()


def process_set_of(model: keras.Model) -> Among:
    """Returns the process set of the model's optimizer, or else the one that `distribute` was
    given."""
    optimizer, trainer = getattr(model, "optimizer", None), _trainer_of(model)
    own = hook_of(optimizer) if optimizer is not None else None
    options = own.options if own else trainer.options.hook if trainer else None
    return options.process_set if options else None


def is_unchecked(model: keras.Model) -> bool:
    """Whether `distribute` was given verify=False."""
    trainer = _trainer_of(model)
    return bool(trainer and trainer.options.hook and not trainer.state.options.verify)


def _trainer_of(model: keras.Model) -> "Trainer | None":
    owner = getattr(vars(model).get("make_train_function"), "__self__", None)
    return owner if isinstance(owner, Trainer) else None


class Trainer:
    def __init__(self, model: keras.Model) -> None:
        strategy = model.distribute_strategy
        self.model = model
        self.state = ModelState(model, current.members(strategy))
        self.rates = Rates(model)
        self.trains_together = True
        """Whether `fit` runs on all ranks together without `distribute`. It is off after an elastic
        change until a callback of Horovod's asks, since a new worker's `fit` starts as stock
        Keras's."""
        self._has_tables = False
        self._passes: dict[bool, Pass] = {}
        self._data = {training: PassData() for training in (False, True)}
        self._iterators = Iterators()
        self._stock_logs = private.replace(model, "Model._get_metrics_result_or_logs", self._finish)
        private.replace(model, "Model.make_train_function", self._make_train_function)
        private.replace(model, "Model.make_test_function", self._make_test_function)
        private.replace(model, "Model.evaluate", self.evaluate)
        self._stock_build = private.replace(model, "Model._maybe_symbolic_build", self._see_data)
        for entry in ("Model.save", "Model.save_weights"):
            private.replace(model, entry, self._saving(private.get(model, entry)))

    @property
    def options(self) -> FitOptions:
        return self.state.options

    def follow_job(self) -> "Trainer":
        """Drops what was traced for earlier ranks, if the job has changed since."""
        self._has_tables = has_tables(self.model)
        if current.is_initialized():
            self.state.process_set = process_set_of(self.model)
            members = current.members(self.model.distribute_strategy, self.state.process_set)
            if members != self.state.members:
                self.state.members, self.state.root = members, 0
                self._passes.clear()
                self.trains_together = not current.job().membership
        return self

    def current_pass(self, training: bool) -> Pass:
        """The pass for the model as it is now compiled."""
        (self._make_train_function if training else self._make_test_function)()
        return self._passes[training]

    def prepare_parts(self) -> bool:
        """Hooks the optimizers and synchronises the layers. Returns whether any were new."""
        new = [found for found in optimizers_of(self.model) if not hook_of(found)]
        if self.options.hook:
            for optimizer in new:
                hook(optimizer, self.options.hook)
        return self.state.synchronize_layers() or bool(new and self.options.hook)

    def evaluate(self, *args: object, **kwargs: object) -> Nest:
        with self.within(in_evaluate=True):
            return type(self.model).evaluate(self.model, *args, **kwargs)

    @contextlib.contextmanager
    def within(self, **changes: Keyword) -> Iterator[None]:
        """Changes these options for one call of `fit` or `evaluate`."""
        state, previous = self.state, self.options
        during = state.options = dataclasses.replace(previous, **changes)
        try:
            yield
        finally:
            undone = {name: getattr(previous, name) for name in changes}
            state.options = dataclasses.replace(state.options, **undone)
            # An unfinished pass leaves its iterator in a reference cycle, which any thread might
            # collect.
            if epoch := self._data[not during.in_evaluate].epoch():
                setattr(epoch, private.attribute_name("EpochIterator._epoch_iterator"), None)
            if not (previous.in_fit or previous.in_evaluate):
                self._iterators.free_all()

    def _saving(self, stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def save(*args: object, **kwargs: object) -> object:
            for found in self.state.hooks:  # Check before Keras truncates the file.
                found.require_whole()
            # A file includes the metrics' variables, and reading those would wait for every worker.
            has_workers = worker_count(self.model.distribute_strategy) > 1
            with tf_compat.reading_local_copies() if has_workers else contextlib.nullcontext():
                return stock(*args, **kwargs)

        return save

    def _see_data(self, iterator: EpochIterator | None = None, data_batch: Nest = None) -> None:
        """Records the pass's data, in place of Keras's symbolic build. That fails under a strategy
        if the replicas' first batches differ in size, so with several members the step builds the
        model."""
        if (name := self.options.awaited_call) and iterator is not None and self.state.members.hops:
            raise ValueError(
                f"This model's `{name}` reaches Keras's in a way that hvdtape cannot follow. Call "
                f"super().{name} in it."
            )
        if not self.state.members.hops:
            self._stock_build(iterator=iterator, data_batch=data_batch)
        if iterator is not None:
            spec = private.get(iterator, "EpochIterator._distributed_dataset").element_spec
            training, data = not self.options.in_evaluate, PassData(weakref.ref(iterator), spec)
            if training and self.options.take_data and self._runs_together(training):
                data = data._replace(epochs=weakref.ref(self.options.take_data(iterator)))
            self._data[training] = data

    def _make_train_function(self, force: bool = False) -> StepFunction:
        self.prepare_parts()
        return self._make_function("train", force)

    def _make_test_function(self, force: bool = False) -> StepFunction:
        return self._make_function("test", force)

    def _make_function(self, kind: str, force: bool) -> StepFunction:
        self.follow_job()
        model, training, entry = self.model, kind == "train", f"Model.{kind}_function"
        ours = isinstance(private.get(model, entry), _Dispatch) and training in self._passes
        if force or not ours:
            self.state.synchronize_layers()
            getattr(type(model), f"make_{kind}_function")(model, force=True)
            self._passes[training] = Pass(
                Step(self.state, training, self.prepare_parts), self.state, self.rates
            )
            private.replace(model, entry, _Dispatch(self._run, training, private.get(model, entry)))
        parse_method(self.state.reduction_method)  # A bad method must raise before any step.
        return private.get(model, entry)

    def _runs_together(self, training: bool) -> bool:
        """Whether hvdtape's step function runs. If not, Keras's own does, at no cost."""
        # XLA drops assertions, so Keras's own step would not check the ids of a lone rank's table.
        is_needed = bool(self.state.members.hops or (self._has_tables and self.model.jit_compile))
        together = self.options.evaluates_together
        if training:
            is_asked = self.trains_together or self.options.hook is not None
            return (is_needed and is_asked) or bool(self.options.decisions)
        return is_needed and (self.options.hook is not None if together is None else together)

    def _run(self, training: bool, stock: StepFunction, iterator: Iterator[Nest]) -> Nest:
        if not self._runs_together(training):
            return stock(iterator)
        if self.options.in_fit or self.options.in_evaluate:
            self._iterators.hold(iterator, training)
        return self._passes[training].execute(iterator, self._data[training])

    def _finish(self, logs: Nest) -> Nest:
        training = not self.options.in_evaluate
        if not self._runs_together(training):
            return self._stock_logs(logs)
        # Keras never calls the step function of a rank whose data is known to be empty.
        logs = self._passes[training].finish(logs, self._data[training])
        if training:
            if epochs := self._data[training].epochs():
                epochs.end_epoch()
            self.state.end_epoch()
            if self.options.after_steps:
                self.options.after_steps()
        else:
            if validation := self._data[training].epoch():
                forget_length(validation)
            if self.state.options.verify and self.state.processes:
                self.state.processes.shard_log.compare()
        return logs


class _Dispatch(functools.partial):
    """Marks a step function as hvdtape's. `compile()` replaces it with Keras's own."""
