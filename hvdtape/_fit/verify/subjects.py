"""The two kinds of step that can be verified: a model's, and a custom loop's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.engines.strategy import replica_count
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import heap, keras_compat, private, tf_compat
from hvdtape._compat.layers import is_synchronized
from hvdtape._compat.ops import Average, Sum
from hvdtape._compat.types import Keyword, Nest, Variable
from hvdtape._compat.variables import (
    VariableSet,
    creation_number,
    is_seed,
    is_variable,
    local_copies,
)
from hvdtape._fit.metrics import logs as log_tools
from hvdtape._fit.state import ModelState
from hvdtape._fit.step import Step
from hvdtape._fit.verify.experiment import NoReference, Unverifiable
from hvdtape._fit.verify.outcomes import GRADIENT
from hvdtape._fit.verify.rows import SplitBatch
from hvdtape._fit.verify.undo import lasting_effect, without_traces
from hvdtape._ops.reduction import trial
from hvdtape._training.marks import Mark, mark_of
from hvdtape._training.optimizers import optimizers_of, scales_loss
from hvdtape._training.state.compare import differing
from hvdtape._training.state.inventory import Kind, Placement

_HALF = ("float16", "bfloat16")
_LOCAL = "it has local variables, which no one process holds"
_LOSS_SCALE = 128.0  # A few rows have larger gradients than a batch, and would overflow sooner.


class ModelStep:
    def __init__(self, state: ModelState, step: Step, method: str, is_asked_for: bool) -> None:
        """`step` has been built. Unless the user has asked for this check, it leaves out the logs,
        which may be one rank's on purpose, and it trusts an op that the user has chosen."""
        self._state, self._model, self._step, self._method = state, state.model, step, method
        self._compares_logs = is_asked_for and method == "auto"
        self._layers, inventory = keras_compat.layers_of(state.model), state.inventory()
        held = tf.train.TrackableView(state.model).descendants()
        plain = [found for found in held if isinstance(found, tf.Variable)]
        used = step.graph.variables if step.graph else _small_variables()
        self.holders: list[object] = [*self._layers, *state.model.metrics]
        self.weights = state.model.trainable_weights
        recurrent = (m.states or () for m in self._layers if isinstance(m, keras.layers.RNN))
        of_batch = VariableSet(filter(is_variable, tf.nest.flatten(list(recurrent))))
        self.variables = [*inventory.variables, *of_batch, *plain, *used]
        compared = inventory.of(Kind.WEIGHT).where(lambda e: e.placement is not Placement.SHARDED)
        self.state = [v for v in compared.variables if v not in of_batch]
        self.is_half_precision = any(layer.compute_dtype in _HALF for layer in self._layers)
        self.trusts_added_losses = step.knows_added_losses
        self._is_asked_for = is_asked_for
        self.per_rank = [layer for layer in self._layers if _is_per_rank(layer)]
        """Layers that act on each rank alone in training, and so are run in inference mode."""

    @property
    def takes_mean_loss(self) -> bool:
        return self._step.takes_mean_loss

    @property
    def scales(self) -> tuple[float, ...]:
        is_free = self._step.has_explicit_op and not self._is_asked_for
        return (1, 1 / 2, 2) if is_free else (1,)

    def obstacle(self) -> Unverifiable | None:
        if self._state.inventory().placed(Placement.LOCAL).entries:
            return NoReference(_LOCAL)
        if self._step.uses_adasum:
            return NoReference("Adasum is not meant to give one process's gradients")
        return None

    def alone(self, batch: Nest) -> dict[str, Nest]:
        with without_traces(), contextlib.ExitStack() as stack:
            # This comes first, since even resetting a metric reads it.
            if self._state.members.replicas:
                stack.enter_context(tf_compat.as_one_replica(self._model.distribute_strategy))
            stack.enter_context(self._prepared())
            return self._logs(self._model.train_step(batch))

    def together(self, parts: SplitBatch) -> dict[str, Nest]:
        state, step = self._state, self._step
        replicas = replica_count(self._model.distribute_strategy)
        counts = np.zeros((state.workers.size, replicas), int)
        counts.flat[: len(parts)] = parts.counts
        batch = tuple(parts[state.rank * replicas + index == 1] for index in range(replicas))
        own, run = counts[state.rank].tolist(), _in_a_graph if state.members.replicas else _eagerly
        with self._prepared():
            logs = step.run([batch], own, counts.sum(axis=1), as_trial=run)
            if not self._compares_logs:
                return {}
            combine = functools.partial(log_tools.combine, self._model, state.workers, step.sources)
            return self._logs(
                combine(step.whole_metrics, logs, own, position=1, method="auto", keep_state=False)
            )

    def _logs(self, logs: Nest) -> dict[str, Nest]:
        if not (isinstance(logs, dict) and self._compares_logs):
            return {}
        return {f"the log {name!r}": value for name, value in logs.items()}

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.per_rank:
                call = functools.partial(_as_in_inference, layer.call)
                stack.enter_context(private.replacing(layer, "Layer.call", call))
            for optimizer in optimizers_of(self._model):
                if scales_loss(optimizer) and optimizer.built:
                    for scale in local_copies(keras_compat.scale_variable(optimizer)):
                        stack.callback(scale.assign, scale.read_value())
                        scale.assign(tf.minimum(scale, _LOSS_SCALE))
            self._model.reset_metrics()
            stack.callback(self._model.reset_metrics)  # An eager step may have made new ones.
            yield


def _eagerly(run: Callable[[], Nest]) -> Nest:
    with without_traces():
        return run()


def _in_a_graph(run: Callable[[], Nest]) -> Nest:
    """Runs the step in a throwaway graph, which a strategy's collectives need."""
    recorded = trial.current
    assert recorded

    @tf_compat.leave_unconverted
    def with_gradients() -> Nest:
        return run(), [gradient for gradient, _ in recorded.applied]

    with without_traces():
        traced = tf.function(with_gradients).get_concrete_function()
    results, gradients = traced()
    for place, ((symbolic, variable), found) in enumerate(
        zip(recorded.applied, gradients, strict=True)
    ):
        trial.set_origin(found, trial.origin_of(symbolic))
        recorded.applied[place] = found, variable
    return results


def _small_variables() -> list[tf.Variable]:
    """Finds all scalar variables, since an eager step may keep a counter outside its model."""
    found = heap.instances_of(tf.Variable)
    plain = (v for v in found if type(v).__name__ == "ResourceVariable" and tf_compat.is_eager(v))
    return [v for v in plain if v.shape.rank == 0]


def _is_per_rank(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.trainable and not is_synchronized(layer)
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
        """Traces the function to find the variables that it uses. Its errors are passed on."""
        self._processes, self._function = processes, function
        self.state: list[Variable] = []
        self._has_local = False
        with without_traces(), current.acting_alone(), trial.recording():
            graph = tf.function(lambda: self._call(batch) and None).get_concrete_function().graph
        self.effect = lasting_effect(graph)
        self.variables = sorted(graph.variables, key=creation_number)
        self.weights = [variable for variable in self.variables if variable.trainable]
        self.holders: list[object] = []
        self.takes_mean_loss, self.trusts_added_losses, self.scales = False, True, (1.0,)
        dtypes = {tensor.dtype.name for op in graph.get_operations() for tensor in op.outputs}
        self.is_half_precision = not dtypes.isdisjoint(_HALF)
        self._statistics = [v for v in self.variables if "moving_mean" in v.name]
        self._has_own_statistics = False

    def obstacle(self) -> Unverifiable | None:
        if self._has_own_statistics:
            return Unverifiable("plain batch norm goes by each rank's rows; call hvd.distribute")
        return NoReference(_LOCAL) if self._has_local else None

    def alone(self, batch: Nest) -> dict[str, Nest]:
        gradients = _eagerly(functools.partial(self._call, batch))
        self._has_local |= Mark.LOCAL in map(mark_of, gradients)
        return {f"{GRADIENT}number {place}": found for place, found in enumerate(gradients)}

    def together(self, parts: SplitBatch) -> dict[str, Nest]:
        """Runs the step on all ranks, each weighted by its rows, as `lockstep` would do."""
        rank, size = self._processes.rank, self._processes.size
        batch, active = parts[rank == 1], float(rank < len(parts))
        share = active * size * parts.counts[rank == 1] / sum(parts.counts)
        weights = current.route_over(self._processes).sample_weights
        assert weights
        with weights.during_step({Sum: (active,), Average: (share,), None: (share,)}):
            results = self.alone(batch)
        self._has_own_statistics = bool(differing(self._processes, self._statistics))
        return results

    def _call(self, batch: Nest) -> list[Nest]:
        return tf.nest.flatten(self._function(*batch if isinstance(batch, tuple) else [batch]))
