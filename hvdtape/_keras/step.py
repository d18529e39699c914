"""Runs a model's `train_step` or `test_step` on this process's replicas."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.strategy import distribute_values, replica_count
from hvdtape._keras.batches import Batch, sample_count, zeros_like
from hvdtape._keras.metrics import MetricSources, metric_variables
from hvdtape._keras.state import ModelState
from hvdtape._ops import Average, Sum
from hvdtape._runtime.processes import ProcessCommunicator
from hvdtape._runtime.weights import Factors, SampleWeights
from hvdtape._types import Nest
from hvdtape._variables import local_copies
from hvdtape._xla.function import function


class Step:
    def __init__(self, state: ModelState, training: bool) -> None:
        self.sources = MetricSources()
        self._state = state
        self._model = model = state.model
        self._training = training
        self._strategy = model.distribute_strategy
        self._replicas = replica_count(self._strategy)
        hops = state.members.hops
        self._weights = hops[0].sample_weights if hops else SampleWeights()
        losses = tf.nest.flatten(vars(model).get("loss"))
        self._loss_is_sum = all(getattr(loss, "reduction", None) == "sum" for loss in losses)
        self._uses_compiled_loss = False
        self._spare: Nest = None
        self._built = False
        self._function = function(
            self._traced, jit_compile=model.jit_compile, reduce_retracing=True
        )

    def fill(self, batch: Batch | None, element_spec: Nest) -> Batch:
        """Gives idle replicas some data: they must run the step to join its collectives."""
        batch = batch or (None,) * self._replicas
        real = [data is not None and sample_count(data) > 0 for data in batch]
        if any(real):
            self._spare = batch[real.index(True)]
        elif self._spare is None:
            self._spare = zeros_like(element_spec if batch[0] is None else batch[0])
        return tuple(data if ok else self._spare for data, ok in zip(batch, real, strict=True))

    def build(self, batch: Batch) -> None:
        """Creates the model's and the optimizer's variables, and changes none."""
        if self._built:
            return
        model, self._built = self._model, True
        # Replicas cannot create metrics while they are traced, and an eager step has no trace.
        early = self._strategy.num_replicas_in_sync > 1 or (model.run_eagerly and not model.built)
        if early and type(model).call is not keras.Model.call:
            with self._strategy.scope():
                _compat.get(model, "Model._symbolic_build")(data_batch=batch[0])
        if not model.run_eagerly:
            self._function.get_concrete_function(batch)  # type: ignore[attr-defined]

    def run(self, batch: Batch, counts: list[int], mean_per_rank: float) -> Sequence[Nest]:
        """Returns each replica's logs. One that counts no sample leaves no trace of its data."""
        idle = [index for index, count in enumerate(counts) if not count]
        before = {copy.ref(): copy.read_value() for copy in self._data_dependent(idle)}

        def weigh_again() -> None:
            self._weights.set(self._factors(counts, mean_per_rank))

        with self._weights.during_step(self._factors(counts, mean_per_rank)):
            eager = self._model.run_eagerly
            logs = self._on_replicas(batch, weigh_again) if eager else self._function(batch)
        for copy in self._data_dependent(idle):
            copy.assign(before.get(copy.ref(), tf.zeros_like(copy)))
        return logs

    def _factors(self, counts: list[int], mean_per_rank: float) -> Factors:
        active = tuple(float(count > 0) for count in counts)
        if self._loss_is_sum:
            return {Sum: active, Average: active, None: active}
        of_replica = tuple(count * len(counts) / (mean_per_rank or 1) for count in counts)
        # Keras's loss is a mean over the replica. A user's own is taken to be over the rank.
        if self._uses_compiled_loss:
            divided = _compat.loss_divides_by_replicas()
            divisor = 1 if divided else self._strategy.num_replicas_in_sync
            default = tuple(factor / divisor for factor in of_replica)
        elif isinstance(self._state.hosts, ProcessCommunicator):
            default = tuple(factor * sum(of_replica) / len(counts) for factor in active)
        else:
            default = active
        return {Sum: active, Average: of_replica, None: default}

    def _data_dependent(self, replicas: list[int]) -> Iterator[tf.Variable]:
        if replicas:
            # A strategy keeps its replicas' moving statistics equal, so those cannot be undone.
            alone = self._strategy.num_replicas_in_sync == 1
            statistics = self._state.moving_statistics() if alone else []
            for variable in (*metric_variables(self._model), *statistics):
                copies = local_copies(variable)
                yield from (copies[index % len(copies)] for index in replicas)

    @tf.autograph.experimental.do_not_convert
    def _traced(self, batch: Batch) -> Sequence[Nest]:
        return self._on_replicas(batch, lambda: None)

    def _on_replicas(self, batch: Batch, on_compiled_loss: Callable[[], None]) -> Sequence[Nest]:
        strategy = self._strategy
        with self._watching_loss(on_compiled_loss), self.sources.watching(self._model) as note:
            data = batch[0] if self._replicas == 1 else distribute_values(strategy, batch)
            outputs = strategy.run(self._on_replica, args=(data, note))
        if self._replicas == 1:
            return (outputs,)
        local = strategy.experimental_local_results(outputs)
        return tuple(local) * (self._replicas // len(local))

    def _on_replica(self, data: Nest, note_sources: Callable[[Nest], None]) -> Nest:
        logs = self._model.train_step(data) if self._training else self._model.test_step(data)
        note_sources(logs)
        return logs

    def _watching_loss(self, then: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Learns whether the step calls the compiled loss before it reduces its gradients."""
        loss = _compat.get(self._model, "Model._compile_loss")
        if loss is None or self._uses_compiled_loss:
            return contextlib.nullcontext()
        compute, reads = loss.call, self._weights.default_reads

        @tf.autograph.experimental.do_not_convert
        def see() -> None:
            if self._weights.default_reads == reads:
                self._uses_compiled_loss = True
                then()

        def watched(*args: object, **kwargs: object) -> tf.Tensor:
            see()
            return compute(*args, **kwargs)

        return _compat.replacing(loss, "Loss.call", watched)
