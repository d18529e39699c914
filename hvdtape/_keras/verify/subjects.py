"""The two kinds of step that can be verified: a model's, and a custom loop's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.ops import Adasum, Average, Sum
from hvdtape._base.types import Keyword, Nest, Variable
from hvdtape._base.variables import creation_number, is_seed, unwrap
from hvdtape._communicator.processes import ProcessCommunicator
from hvdtape._job import current
from hvdtape._keras.fit.state import ModelState, optimizers_of
from hvdtape._keras.fit.step import Step
from hvdtape._keras.metrics import logs as log_tools
from hvdtape._keras.verify.experiment import lasting_effect, without_traces
from hvdtape._keras.verify.outcomes import GRADIENT
from hvdtape._reduction import trial
from hvdtape._state.compare import differing
from hvdtape._state.inventory import Kind, Placement
from hvdtape._training.marks import Mark, mark_of
from hvdtape._training.optimizers import scales_loss

_HALF = ("float16", "bfloat16")
_LOCAL = "it has local variables, which no one process holds"
_LOSS_SCALE = 128.0  # A few rows have larger gradients than a batch, and would overflow sooner.


class ModelStep:
    def __init__(self, state: ModelState, step: Step, method: str) -> None:
        """The step has been built."""
        self._state, self._model, self._step, self._method = state, state.model, step, method
        self._layers, inventory = compat.layers_of(state.model), state.inventory()
        held = tf.train.TrackableView(state.model).descendants()
        plain = [found for found in held if isinstance(found, tf.Variable)]
        self.variables = [
            *inventory.variables,
            *plain,
            *(step.graph.variables if step.graph else ()),
        ]
        self.state = inventory.of(Kind.WEIGHT).variables
        self.is_half_precision = any(layer.compute_dtype in _HALF for layer in self._layers)
        self.per_rank = [layer for layer in self._layers if _is_per_rank(layer)]
        """Layers that run as in inference."""

    def obstacle(self) -> str | None:
        if self._state.inventory().placed(Placement.SHARDED).entries:
            return _LOCAL
        if any(hook.options.reduction.op is Adasum for hook in self._state.hooks):
            return "Adasum is not meant to give one process's gradients"
        return None

    def alone(self, batch: Nest) -> dict[str, Nest]:
        with self._prepared():
            return self._logs(self._model.train_step(batch))

    def together(self, batch: Nest, counts: list[int]) -> dict[str, Nest]:
        own, step = [counts[self._state.rank]], self._step
        with self._prepared():
            logs = step.run((batch,), own, np.array(counts), eagerly=True)
            combine = functools.partial(log_tools.combine, self._model, self._state.workers)
            return self._logs(
                combine(step.sources, logs, own, position=1, method=self._method, keep_state=False)
            )

    def _logs(self, logs: Nest) -> dict[str, Nest]:
        """A user who says how plain values are combined wants what that gives."""
        if not isinstance(logs, dict) or self._method != "auto":
            return {}
        return {f"the log {name!r}": value for name, value in logs.items()}

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.per_rank:
                call = functools.partial(_as_in_inference, layer.call)
                stack.enter_context(compat.replacing(layer, "Layer.call", call))
            for optimizer in optimizers_of(self._model):
                if scales_loss(optimizer) and optimizer.built:
                    scale = unwrap(compat.scale_variable(optimizer))
                    stack.callback(scale.assign, scale.read_value())
                    scale.assign(tf.minimum(scale, _LOSS_SCALE))
            self._model.reset_metrics()
            stack.callback(self._model.reset_metrics)  # An eager step may have made new ones.
            yield


def _is_per_rank(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.trainable and not layer.synchronized
    is_stock = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)
    takes_mode = is_stock and "training" in inspect.signature(layer.call).parameters
    return takes_mode and any(map(is_seed, layer.variables))


def _as_in_inference(call: Callable[..., Nest], *args: Keyword, **kwargs: Keyword) -> Nest:
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.arguments["training"] = False
    return call(*bound.args, **bound.kwargs)


class OwnStep:
    def __init__(
        self, processes: ProcessCommunicator, function: Callable[..., Nest], batch: Nest
    ) -> None:
        """A trace shows which variables the function uses. It raises whatever that does."""
        self._processes, self._function = processes, function
        self.state: list[Variable] = []
        self._has_local = False
        with without_traces(), current.acting_alone(), trial.recording():
            graph = tf.function(lambda: self._call(batch) and None).get_concrete_function().graph
        self.effect = lasting_effect(graph)
        self.variables = sorted(graph.variables, key=creation_number)
        dtypes = {tensor.dtype.name for op in graph.get_operations() for tensor in op.outputs}
        self.is_half_precision = not dtypes.isdisjoint(_HALF)
        self._statistics = [v for v in self.variables if "moving_mean" in v.name]
        self._has_own_statistics = False

    def obstacle(self) -> str | None:
        if self._has_own_statistics:
            return "plain batch norm goes by each rank's rows; call the model with training=False"
        return _LOCAL if self._has_local else None

    def alone(self, batch: Nest) -> dict[str, Nest]:
        gradients = self._call(batch)
        self._has_local |= Mark.LOCAL in map(mark_of, gradients)
        return {f"{GRADIENT}number {place}": found for place, found in enumerate(gradients)}

    def together(self, batch: Nest, counts: list[int]) -> dict[str, Nest]:
        """The ranks with rows stand for the whole job."""
        active = float(counts[self._processes.rank] > 0)
        share = active * len(counts) / sum(map(bool, counts))
        weights = current.route_over(self._processes).sample_weights
        assert weights
        with weights.during_step({Sum: (active,), Average: (share,), None: (share,)}):
            results = self.alone(batch)
        self._has_own_statistics = bool(differing(self._processes, self._statistics))
        return results

    def _call(self, batch: Nest) -> list[Nest]:
        return tf.nest.flatten(self._function(*batch if isinstance(batch, tuple) else [batch]))
