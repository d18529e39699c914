"""Runs a model's `train_step` or `test_step` on this process's replicas."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base import compat
from hvdtape._base.errors import raising_interrupts
from hvdtape._base.log import logger
from hvdtape._base.ops import Adasum, Average, Sum
from hvdtape._base.types import Nest
from hvdtape._base.variables import local_copies
from hvdtape._engines.strategy import distribute_values, replica_count
from hvdtape._keras.fit.batches import Batch, sample_count, zeros_like
from hvdtape._keras.fit.state import ModelState
from hvdtape._keras.layers.aggregation import aggregating
from hvdtape._keras.layers.idle import without_idle_batches
from hvdtape._keras.losses.added import find_added_losses
from hvdtape._keras.losses.joint import JointLoss
from hvdtape._keras.metrics.sources import MetricSources, metric_variables
from hvdtape._reduction.sample_weights import Factors, Part, Purpose, SampleWeights
from hvdtape._xla.function import function
from hvdtape._xla.schedule import holds_uncompiled


class Step:
    def __init__(self, state: ModelState, training: bool) -> None:
        self.sources = MetricSources()
        self._state = state
        self._model = model = state.model
        self._training = training
        self._strategy = model.distribute_strategy
        self._replicas = replica_count(self._strategy)
        self._weights = state.members.sample_weights or SampleWeights()
        self._loss = JointLoss(state, self._weights, training)
        self._aggregated: list[keras.Variable] = []
        self.graph: tf.Graph | None = None
        """Its first trace, unless the model runs eagerly."""
        self.layers_that_add_losses: list[keras.Layer] = []
        self._spare: Nest = None
        self._has_warned_of_shapes = False
        self._built = False
        self._holds_collectives = bool(model.run_eagerly)  # Only a trace could tell.
        self._forget_traces()

    @property
    def needs_all_ranks(self) -> bool:
        """Whether the ranks must run it together. That is known after `build`."""
        return self._holds_collectives or self._loss.needs_all_ranks

    def _forget_traces(self) -> None:
        self._generation = self._state.generation
        self._function = function(
            self._traced, jit_compile=self._model.jit_compile, reduce_retracing=True
        )

    def row_shapes(self, batch: Batch | None) -> int:
        """A digest of those that this rank will run the step with."""
        data = next((part for part in batch or () if sample_count(part)), self._spare)
        shapes = [tuple(getattr(part, "shape", ())[1:]) for part in tf.nest.flatten(data)]
        return 0 if data is None else zlib.crc32(str(shapes).encode())

    def fill(self, batch: Batch | None, element_spec: Nest) -> Batch:
        """Gives idle replicas some data: they must run the step to join its collectives."""
        batch = batch or (None,) * self._replicas
        real = [data is not None and sample_count(data) > 0 for data in batch]
        if any(real):
            self._spare = batch[real.index(True)]
        elif self._spare is None:
            self._spare = zeros_like(element_spec if batch[0] is None else batch[0])
        return tuple(data if ok else self._spare for data, ok in zip(batch, real, strict=True))

    def build(self, batch: Batch, method: str, needs_metrics: bool = False) -> None:
        """Creates the model's and the optimizer's variables, and changes none."""
        if self._built:
            return
        model, self._built = self._model, True
        # Replicas cannot create metrics while they are traced, and an eager step has no trace.
        if self._strategy.num_replicas_in_sync > 1 or (model.run_eagerly and not model.built):
            self._build_symbolically(batch)
        elif model.run_eagerly and needs_metrics:
            with contextlib.suppress(Exception):  # It may run only eagerly, or in its own step.
                self._build_symbolically(batch)
        self._loss.logs_by_default = method == "auto"
        self._aggregated = self._state.aggregated_variables()
        traced = not model.run_eagerly
        outdated = traced and self._trace(batch)
        if self._state.members.hops:
            added = find_added_losses(self._state, batch[0], self._training, traced)
            self._loss.added_sums = frozenset(key for key, is_sum in added.items() if is_sum)
            owners = {owner for owner, _ in added}
            self.layers_that_add_losses = [m for m in compat.layers_of(model) if id(m) in owners]
        aggregated = self._state.aggregated_variables()
        outdated |= bool(self._loss.added_sums) or len(aggregated) != len(self._aggregated)
        self._aggregated = aggregated
        if traced and outdated:
            self._forget_traces()
            self._trace(batch)

    def _build_symbolically(self, batch: Batch) -> None:
        if type(self._model).call is not keras.Model.call:
            with self._strategy.scope():
                compat.get(self._model, "Model._symbolic_build")(data_batch=batch[0])

    def _trace(self, batch: Batch) -> bool:
        """Returns whether the step turned out to reduce its gradients in another way."""
        correction = self._loss.correction
        self.graph = graph = self._function.get_concrete_function(batch, True).graph  # type: ignore[attr-defined]
        if not self._training:
            self._holds_collectives = any(map(holds_uncompiled, graph.get_operations()))
        self._loss.learn_correction()
        return self._loss.correction != correction and self._loss.needs_all_ranks

    def run(
        self,
        batch: Batch,
        counts: list[int],
        rank_counts: np.ndarray,
        rows_match: bool = True,
        eagerly: bool = False,
    ) -> Sequence[Nest]:
        """Returns each replica's logs. One that counts no sample leaves no trace of its data.

        `counts` are the samples of this rank's replicas, and `rank_counts` those of all ranks.
        `rows_match` says whether their rows have the same shapes.
        """
        if self._generation != self._state.generation:
            self._forget_traces()
        idle = [index for index, count in enumerate(counts) if not count]
        before = {copy.ref(): copy.read_value() for copy in self._data_dependent(idle)}

        def weigh_again() -> None:
            self._weights.set(self._factors(counts, rank_counts))

        eager = eagerly or self._model.run_eagerly
        with (
            without_idle_batches(self._state, rank_counts),
            self._weights.during_step(self._factors(counts, rank_counts)),
            raising_interrupts(),
        ):
            if eager:
                logs = self._on_replicas(batch, weigh_again, rows_match)
            else:
                logs = self._function(batch, rows_match or not self._loss.pools)
        if self._loss.pools and not rows_match:
            self._warn_of_shapes()
        if eager and self._loss.learn_correction():
            raise RuntimeError(
                "This step reduces its gradients in its own way, which with run_eagerly=True came "
                "to light too late. Pass the same `op` or skip_gradients_aggregation=True to "
                "hvd.distribute, and leave out `weight`, which fit works out by itself."
            )
        for copy in self._data_dependent(idle):
            copy.assign(before.get(copy.ref(), tf.zeros_like(copy)))
        return logs

    def _warn_of_shapes(self) -> None:
        if not self._has_warned_of_shapes and self._state.rank == 0:
            logger.warning(
                "The loss does not split by samples, and the ranks' rows differ in shape, so each "
                "rank pools over its own. Pad all batches alike, or return a loss for each token "
                "and let a Keras mask or ignore_class leave out the padding."
            )
        self._has_warned_of_shapes = True

    def _factors(self, counts: list[int], rank_counts: np.ndarray) -> Factors:
        active = tuple(float(count > 0) for count in counts)
        mean_per_rank = float(rank_counts.mean()) or 1
        of_replica = tuple(count * len(counts) / mean_per_rank for count in counts)
        of_rank = sum(counts) / mean_per_rank
        # Keras's loss is a mean over the replica. A user's own is taken to be over the rank.
        if self._loss.is_keras_mean:
            divided = compat.loss_divides_by_replicas()
            divisor = 1 if divided else self._strategy.num_replicas_in_sync
            default = tuple(factor / divisor for factor in of_replica)
        else:
            default = tuple(factor * (of_rank if self._state.processes else 1) for factor in active)
        average = active if self._loss.is_sum else of_replica
        factors: dict[Purpose, tuple[float, ...]] = {Sum: active, Average: average, None: default}
        factors |= {Adasum: active, Part.OF_REPLICA: of_replica, Part.OF_RANK: (of_rank,)}
        if self._aggregated and (processes := self._state.processes):
            is_first = any(counts) and not rank_counts[: processes.rank].any()
            factors[Part.IS_FIRST_RANK] = (float(is_first),)
        return factors

    def _data_dependent(self, replicas: list[int]) -> Iterator[tf.Variable]:
        if replicas:
            # A strategy keeps its replicas' moving statistics equal, so those cannot be undone.
            alone = self._strategy.num_replicas_in_sync == 1
            statistics = self._state.moving_statistics() if alone else []
            for variable in (*metric_variables(self._model), *statistics):
                copies = local_copies(variable)
                yield from (copies[index % len(copies)] for index in replicas)

    @tf.autograph.experimental.do_not_convert
    def _traced(self, batch: Batch, may_gather: bool) -> Sequence[Nest]:
        return self._on_replicas(batch, lambda: None, may_gather)

    def _on_replicas(
        self, batch: Batch, on_keras_mean: Callable[[], None], may_gather: bool
    ) -> Sequence[Nest]:
        strategy, processes = self._strategy, self._state.processes
        with contextlib.ExitStack() as stack:
            if self._aggregated and processes:
                stack.enter_context(aggregating(self._aggregated, processes, self._weights))
            stack.enter_context(self._loss.applied(on_keras_mean, may_gather))
            note = stack.enter_context(self.sources.watching(self._model))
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
