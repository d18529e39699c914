"""Runs a model's `train_step` or `test_step` on this process's replicas."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import alone
from hvdtape._comm.engines.strategy import distribute_values, replica_count
from hvdtape._comm.sample_weights import Factors, Purpose, SampleWeights, Share
from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.errors import raising_interrupts
from hvdtape._compat.ops import Adasum, Average, Sum
from hvdtape._compat.seeds import seeded_by_rank
from hvdtape._compat.types import Nest
from hvdtape._compat.variables import local_copies
from hvdtape._data.batches import sample_count, zeros_like
from hvdtape._fit.batches import Batch, stacked
from hvdtape._fit.layers.aggregation import aggregating
from hvdtape._fit.layers.idle import without_idle_batches
from hvdtape._fit.losses.added import find_added_sums
from hvdtape._fit.losses.global_loss import Correction, GlobalLoss
from hvdtape._fit.metrics.pooled import PooledMetrics
from hvdtape._fit.metrics.sources import MetricSources, metric_variables
from hvdtape._fit.state import ModelState
from hvdtape._training.xla.function import function
from hvdtape._training.xla.schedule import holds_uncompiled


class Step:
    def __init__(
        self, state: ModelState, training: bool, prepare_parts: Callable[[], bool]
    ) -> None:
        """`prepare_parts` returns whether the model has made new layers or optimizers."""
        self.training, self._prepare_parts = training, prepare_parts
        self.sources = MetricSources()
        self._state = state
        self._model = model = state.model
        self._strategy = model.distribute_strategy
        self._replicas = replica_count(self._strategy)
        self._weights = state.members.sample_weights or SampleWeights(alone())
        self._loss = GlobalLoss(state, self._weights, training)
        self._aggregated: list[keras.Variable] = []
        self.graph: tf.Graph | None = None
        """The step's first trace, or None if the model runs eagerly."""
        self.is_mean_of_replica = False
        """Whether the user's loss is a mean over one replica, divided by the number of replicas."""
        self.knows_added_losses = True
        """Whether sums among the added losses could be found. If not, all are taken for means."""
        self._pooled = PooledMetrics(state, self._loss)
        self._spare: Nest = None
        self._built = False
        # With no trace to look at, assume that it does.
        self._holds_collectives = bool(model.run_eagerly)
        self._forget_traces()

    @property
    def needs_all_ranks(self) -> bool:
        """Whether the ranks must run it together. That is known after `build`."""
        return self._holds_collectives or self._loss.needs_all_ranks

    @property
    def takes_mean_loss(self) -> bool:
        """Whether the step has left it to `fit` how to combine the ranks' gradients."""
        return self._loss.correction is Correction.ALL and self._strategy.num_replicas_in_sync == 1

    @property
    def has_explicit_op(self) -> bool:
        return bool(self._loss.ops - {None})

    @property
    def uses_adasum(self) -> bool:
        return Adasum in self._loss.ops

    @property
    def whole_metrics(self) -> set[int]:
        """The ids of the metrics' variables that hold the state of all ranks' rows."""
        return self._pooled.variables

    def _forget_traces(self) -> None:
        self._generation = self._state.generation
        self._function = function(
            self._traced,
            jit_compile=self._model.jit_compile,
            reduce_retracing=True,
            experimental_attributes=tf_compat.INLINED,  # Its batch is there before it is called.
        )
        self._loop = tf.function(self._traced_loop, autograph=False, reduce_retracing=True)

    @property
    def can_loop(self) -> bool:
        """Whether `run` can take several batches."""
        return not self._model.run_eagerly and self._strategy.num_replicas_in_sync == 1

    def row_shapes(self, batch: Batch | None) -> int:
        """Returns a digest of the shapes of the rows that this rank will run the step on."""
        data = next((part for part in batch or () if sample_count(part)), self._spare)
        shapes = [tuple(getattr(part, "shape", ())[1:]) for part in tf.nest.flatten(data)]
        return 0 if data is None else zlib.crc32(str(shapes).encode())

    def fill(self, batch: Batch | None, element_spec: Nest) -> Batch:
        """Gives idle replicas a filler batch, since they must run the step to join its
        collectives."""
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
            # The model may run only eagerly, or only within its own step.
            with contextlib.suppress(Exception):
                self._build_symbolically(batch)
        self._loss.logs_by_default = method == "auto"
        self._prepare_parts()
        self._aggregated = self._state.aggregated_variables()
        traced = not model.run_eagerly
        outdated = traced and self._trace(batch)
        outdated |= self._prepare_parts()
        if self._state.members.hops:
            sums = find_added_sums(self._state, batch[0], self.training, traced)
            self._loss.added_sums, self.knows_added_losses = sums or frozenset(), sums is not None
        aggregated = self._state.aggregated_variables()
        outdated |= bool(self._loss.added_sums) or len(aggregated) != len(self._aggregated)
        self._aggregated = aggregated
        if traced and outdated:
            self._forget_traces()
            self._trace(batch)

    def _build_symbolically(self, batch: Batch) -> None:
        if type(self._model).call is not keras.Model.call:
            with self._strategy.scope():
                private.get(self._model, "Model._symbolic_build")(data_batch=batch[0])

    def _trace(self, batch: Batch) -> bool:
        """Returns whether the step turned out to reduce its gradients in another way."""
        correction = self._loss.correction
        self.graph = graph = self._function.get_concrete_function(batch, True).graph  # type: ignore[attr-defined]
        if not self.training:
            self._holds_collectives = any(map(holds_uncompiled, graph.get_operations()))
        self._loss.learn_correction()
        return self._loss.correction != correction and self._loss.needs_all_ranks

    def run(
        self,
        batches: Sequence[Batch],
        counts: list[int],
        rank_counts: np.ndarray,
        rows_match: bool = True,
        as_trial: Callable[[Callable[[], Nest]], Nest] | None = None,
    ) -> Sequence[Nest]:
        """Runs the step on each of these batches, which have the same shapes. Returns each
        replica's logs of the last. A filler batch changes no metric or statistic.

        `counts` are the samples of this rank's replicas, and `rank_counts` those of all ranks.
        `rows_match` says whether their rows have the same shapes. If `as_trial` is given, it is
        called to run the step eagerly.
        """
        if self._generation != self._state.generation:
            self._forget_traces()
        if len(self._loss.ops) == 1:
            self._weights.weigh_loss_for(*self._loss.ops)
        # Nearly every step is of this kind, and needs none of the work below.
        is_plain = not (as_trial or self._aggregated or self._weights.is_set) and self.can_loop
        if is_plain and counts[0] and (rank_counts == counts[0]).all():
            with raising_interrupts():
                return self._run_traced(batches, rows_match)
        idle = [index for index, count in enumerate(counts) if not count]
        before = {copy.ref(): copy.read_value() for copy in self._data_dependent(idle)}

        def weigh_again() -> None:
            with tf.init_scope():
                self._weights.set(self._factors(counts, rank_counts))

        eager = bool(as_trial) or self._model.run_eagerly
        with (
            without_idle_batches(self._state, rank_counts),
            self._weights.during_step(self._factors(counts, rank_counts)),
            raising_interrupts(),
        ):
            if eager:
                run = functools.partial(self._on_replicas, batches[0], weigh_again, rows_match)
                logs = as_trial(run) if as_trial else run()
            else:
                logs = self._run_traced(batches, rows_match)
        if eager and self._loss.learn_correction():
            raise RuntimeError(
                "This step reduces its gradients in its own way, which with run_eagerly=True came "
                "to light too late. Pass the same `op` or skip_gradients_aggregation=True to "
                "hvd.distribute, and leave out `weight`, which fit works out by itself."
            )
        for copy in self._data_dependent(idle):
            copy.assign(before.get(copy.ref(), tf.zeros_like(copy)))
        return logs

    def _run_traced(self, batches: Sequence[Batch], rows_match: bool) -> Sequence[Nest]:
        rows_match = rows_match or not self._loss.depends_on_shapes
        if len(batches) == 1:
            return self._function(batches[0], rows_match)
        return self._loop(stacked(batches), tf.constant(len(batches)), rows_match)

    def _factors(self, counts: list[int], rank_counts: np.ndarray) -> Factors:
        active = tuple(float(count > 0) for count in counts)
        mean_per_rank = float(rank_counts.mean()) or 1
        of_replica = tuple(count * len(counts) / mean_per_rank for count in counts)
        of_rank = sum(counts) / mean_per_rank
        # Keras's loss is a mean over the replica. A user's own is over the rank, unless a trial has
        # shown otherwise.
        if self.is_mean_of_replica:
            default = of_replica
        elif self._loss.is_keras_mean:
            divided = keras_compat.loss_divides_by_replicas()
            divisor = 1 if divided else self._strategy.num_replicas_in_sync
            default = tuple(factor / divisor for factor in of_replica)
        else:
            default = tuple(factor * (of_rank if self._state.processes else 1) for factor in active)
        average = active if self._loss.is_sum else of_replica
        factors: dict[Purpose, tuple[float, ...]] = {Sum: active, Average: average, None: default}
        factors |= {Adasum: active, Share.OF_REPLICA: of_replica, Share.OF_RANK: (of_rank,)}
        if self._aggregated and (processes := self._state.processes):
            is_first = any(counts) and not rank_counts[: processes.rank].any()
            factors[Share.IS_FIRST_RANK] = (float(is_first),)
        return factors

    def _data_dependent(self, replicas: list[int]) -> Iterator[tf.Variable]:
        if replicas:
            # A strategy keeps its replicas' moving statistics equal, so those cannot be undone.
            alone = self._strategy.num_replicas_in_sync == 1
            statistics = self._state.moving_statistics() if alone else []
            own = [v for v in metric_variables(self._model) if id(v) not in self.whole_metrics]
            for variable in (*own, *statistics):
                copies = local_copies(variable)
                yield from (copies[index % len(copies)] for index in replicas)

    @tf.autograph.experimental.do_not_convert
    def _traced(self, batch: Batch, rows_match: bool) -> Sequence[Nest]:
        return self._on_replicas(batch, lambda: None, rows_match)

    def _traced_loop(self, batches: Batch, count: tf.Tensor, rows_match: bool) -> Sequence[Nest]:
        def step(index: tf.Tensor) -> Sequence[Nest]:
            batch = tf.nest.map_structure(
                lambda part: None if part is None else tf.gather(part, index), batches
            )
            return self._function(batch, rows_match)

        def step_and_count(index: tf.Tensor) -> list[tf.Tensor]:
            step(index)
            return [index + 1]

        # The last step is outside the loop, which then need not carry any logs.
        (last,) = tf.while_loop(lambda i: i < count - 1, step_and_count, [0], parallel_iterations=1)
        return step(last)

    def _on_replicas(
        self, batch: Batch, on_keras_mean: Callable[[], None], rows_match: bool
    ) -> Sequence[Nest]:
        strategy, processes = self._strategy, self._state.processes
        with contextlib.ExitStack() as stack:
            if self._aggregated and processes:
                stack.enter_context(aggregating(self._aggregated, processes, self._weights))
            stack.enter_context(self._loss.applied(on_keras_mean, rows_match))
            stack.enter_context(self._pooled.applied())
            stack.enter_context(seeded_by_rank(self._state.rank))
            note = stack.enter_context(self.sources.watching(self._model))
            data = batch[0] if self._replicas == 1 else distribute_values(strategy, batch)
            outputs = strategy.run(self._on_replica, args=(data, note))
        if self._replicas == 1:
            return (outputs,)
        local = strategy.experimental_local_results(outputs)
        return tuple(local) * (self._replicas // len(local))

    def _on_replica(self, data: Nest, note_sources: Callable[[Nest], None]) -> Nest:
        logs = self._model.train_step(data) if self.training else self._model.test_step(data)
        note_sources(logs)
        return logs
