"""Takes over the functions with which one model instance runs its steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from hvdtape import _compat
from hvdtape._engines.strategy import worker_count
from hvdtape._keras.batch_norm import synchronize_layers
from hvdtape._keras.logs import parse_method
from hvdtape._keras.passes import Pass, Rider
from hvdtape._keras.rates import Rates
from hvdtape._keras.state import ModelState, optimizers_of
from hvdtape._runtime import world
from hvdtape._training.hook import Hook, HookOptions, hook_of


def trainer_of(model: Any) -> "Trainer | None":
    owner = getattr(vars(model).get("make_train_function"), "__self__", None)
    return owner if isinstance(owner, Trainer) else None


def attach(model: Any) -> "Trainer":
    return trainer_of(model) or Trainer(model)


class Trainer:
    def __init__(self, model: Any) -> None:
        strategy = model.distribute_strategy
        self.model = model
        self.state = ModelState(model, world.host_group(strategy))
        self.rates = Rates(model)
        self.hook_options: HookOptions | None = None
        """Set by `distribute`. Horovod's callbacks leave the hooking to the script."""
        self.method = "auto"
        self.shares_evaluation = False
        self.in_fit = self.in_evaluate = False
        self.all_validate = self.same_callbacks = True
        self.backup: Rider | None = None
        self._alone = self.state.group is None and strategy.num_replicas_in_sync == 1
        self._passes: dict[bool, Pass] = {}
        self._stock_logs = _compat.replace_epoch_logs(model, self._finish)
        model.make_train_function = self._make_train_function
        model.make_test_function = self._make_test_function
        model.evaluate = self.evaluate
        self._element_specs: dict[bool, Any] = {}
        if not self._alone:
            _compat.replace_first_build(model, self._see_data)
        if worker_count(strategy) > 1:
            for name in ("save", "save_weights"):
                setattr(model, name, functools.partial(_save_alone, getattr(model, name)))

    @property
    def rank(self) -> int:
        return int(self.state.group.engine.rank) if self.state.group else 0

    def exchange(self, name: str, note: Any) -> list[Any]:
        return self.state.group.exchange_json(name, note) if self.state.group else [note]

    def current_pass(self, training: bool) -> Pass:
        """The pass for the model as it is now compiled."""
        (self._make_train_function if training else self._make_test_function)()
        return self._passes[training]

    def hook_optimizers(self) -> None:
        for optimizer in optimizers_of(self.model):
            if self.hook_options and not hook_of(optimizer):
                Hook(optimizer, self.hook_options)
        for hook in self.state.hooks:
            hook.drift_check.enabled = False  # Each epoch ends with a stricter check.

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self.setting(in_evaluate=True):
            return type(self.model).evaluate(self.model, *args, **kwargs)

    @contextlib.contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(previous)

    def _see_data(self, dataset: Any) -> None:
        # Keras never calls the step function of a rank whose data is known to be empty.
        self._element_specs[not self.in_evaluate] = dataset.element_spec

    def _make_train_function(self, force: bool = False) -> Any:
        self.hook_optimizers()
        return self._make_function("train", force)

    def _make_test_function(self, force: bool = False) -> Any:
        return self._make_function("test", force)

    def _make_function(self, kind: str, force: bool) -> Any:
        model, training, name = self.model, kind == "train", f"{kind}_function"
        current = getattr(model, name)
        if force or not isinstance(current, _Dispatch):
            synchronize_layers(model)
            getattr(type(model), f"make_{name}")(model, force=True)
            self._passes[training] = Pass(self.state, training)
            setattr(model, name, _Dispatch(self._run, training, getattr(model, name)))
        chosen = self.method if self.method != "auto" else _compat.reduction_method(model)
        self._passes[training].method = parse_method(chosen)
        return getattr(model, name)

    def _is_shared(self, training: bool) -> bool:
        """Otherwise Keras's own function runs, at no cost."""
        if training:
            return not self._alone or self.backup is not None
        return not self._alone and self.shares_evaluation

    def _run(self, training: bool, stock: Callable[[Any], Any], iterator: Any) -> Any:
        if not self._is_shared(training):
            return stock(iterator)
        current = self._passes[training]
        current.riders = self._riders() if training else []
        return current(iterator)

    def _riders(self) -> list[Rider]:
        return [self.rates, *([self.backup] if self.backup else [])]

    def _finish(self, logs: Any) -> Any:
        training = not self.in_evaluate
        if not self._is_shared(training):
            return self._stock_logs(logs)
        current = self._passes[training]
        current.riders = self._riders() if training else []
        logs = current.finish(logs, self._element_specs.get(training))
        if training:
            self.state.average_moving_statistics()
            self.state.settle_windows()
            self.state.require_in_sync()
        return logs


class _Dispatch(functools.partial):
    """A step function of ours. `compile()` drops it, and Keras's own then takes its place."""


def _save_alone(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A file includes the metrics' variables, and reading those would wait for every worker."""
    with _compat.reading_local_copies():
        return save(*args, **kwargs)
