"""Runs a model's `train_step` or `test_step` on this process's replicas."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtape import _compat
from hvdtape._engines.strategy import distribute_values
from hvdtape._keras.batches import Batch, replica_count, sample_count, zeros_like
from hvdtape._keras.metrics import MetricSources, metric_variables
from hvdtape._keras.state import ModelState
from hvdtape._reduction.shares import Share, sharing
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
        self._spare: Any = None
        self._built = False
        with self._strategy.scope():
            # A variable, so that it also reaches a tf.function that the step calls.
            self._share = tf.Variable(
                [1.0, 1.0], trainable=False, synchronization=tf.VariableSynchronization.ON_READ
            )
        self._function: Any = self._on_replicas
        if not model.run_eagerly:
            self._function = function(
                self._on_replicas, jit_compile=model.jit_compile, reduce_retracing=True
            )

    def fill(self, batch: Batch | None, element_spec: Any) -> Batch:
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
                _compat.symbolic_build(model, batch[0])
        if not model.run_eagerly:
            self._function.get_concrete_function(batch, np.ones([self._replicas, 2], np.float32))

    def run(self, batch: Batch, shares: np.ndarray) -> Sequence[Any]:
        """Returns each replica's logs. One whose share is zero leaves no trace of its data."""
        idle = [index for index, share in enumerate(shares) if not share[0]]
        before = {copy.ref(): copy.read_value() for copy in self._data_dependent(idle)}
        logs: Sequence[Any] = self._function(batch, shares)
        for copy in self._data_dependent(idle):
            copy.assign(before.get(copy.ref(), tf.zeros_like(copy)))
        return logs

    def reset_share(self) -> None:
        for copy in local_copies(self._share):
            copy.assign([1.0, 1.0])

    def _data_dependent(self, replicas: list[int]) -> Iterator[tf.Variable]:
        if replicas:
            # A strategy keeps its replicas' moving statistics equal, so those cannot be undone.
            alone = self._strategy.num_replicas_in_sync == 1
            statistics = self._state.moving_statistics() if alone else []
            for variable in (*metric_variables(self._model), *statistics):
                copies = local_copies(variable)
                yield from (copies[index % len(copies)] for index in replicas)

    @tf.autograph.experimental.do_not_convert
    def _on_replicas(self, batch: Batch, shares: Any) -> Sequence[Any]:
        model, strategy = self._model, self._strategy
        losses = tf.nest.flatten(vars(model).get("loss"))
        summed = all(getattr(loss, "reduction", None) == "sum" for loss in losses)
        divisor = 1 if _compat.loss_divides_by_replicas() else strategy.num_replicas_in_sync
        with contextlib.ExitStack() as stack:
            calls = stack.enter_context(_compat.watching_compute_loss(model))
            stack.enter_context(sharing(Share(self._share, summed, calls, divisor)))
            note_sources = stack.enter_context(self.sources.watching(model))
            if self._replicas == 1:
                arguments = (batch[0], shares[0])
            else:
                parts = [list(batch), tf.unstack(shares)]
                arguments = tuple(distribute_values(strategy, part) for part in parts)
            outputs = strategy.run(self._on_replica, args=(*arguments, note_sources))
        if self._replicas == 1:
            return (outputs,)
        local: Sequence[Any] = strategy.experimental_local_results(outputs)
        return tuple(local) * (self._replicas // len(local))

    def _on_replica(self, data: Any, share: tf.Tensor, note_sources: Any) -> Any:
        self._share.assign(share)
        logs = self._model.train_step(data) if self._training else self._model.test_step(data)
        note_sources(logs)
        return logs
