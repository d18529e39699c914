"""Makes each replica's loss stand for the loss of the combined batch.

Gradients and logs are averaged by each replica's samples. That is right for a mean over samples.
Any other term is multiplied here, so that the same average gives its one-process value.
"""

import collections
import contextlib
import enum
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._comm.sample_weights import SampleWeights, Share
from hvdtape._compat import keras_compat, private
from hvdtape._compat.ops import Adasum, Average, ReduceOp, Sum
from hvdtape._compat.types import Nest
from hvdtape._fit.losses.pooled import form_of, gathered
from hvdtape._fit.losses.row_mixing import Form
from hvdtape._fit.metrics.trackers import weighing_trackers
from hvdtape._fit.state import ModelState
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors

_UNREDUCED = (None, "none")
AddedSums = frozenset[tuple[int, int]]
"""The added losses that are sums over samples, each as its layer's id and its place there."""


class Correction(enum.IntEnum):
    """Which gradients to correct. An op that the user chose keeps its meaning."""

    NONE = 0
    MASKED_MEANS = 1
    ALL = 2

    @classmethod
    def for_ops(cls, ops: set[ReduceOp | None]) -> "Correction":
        return cls.ALL if None in ops else cls.NONE if ops & {Sum, Adasum} else cls.MASKED_MEANS


class GlobalLoss:
    def __init__(self, state: ModelState, weights: SampleWeights, training: bool) -> None:
        self._model = model = state.model
        self._process_set = state.process_set
        self._weights = weights
        self._training = training
        step = "train_step" if training else "test_step"
        self._is_stock = getattr(getattr(model, step), "__func__", 0) is getattr(keras.Model, step)
        self._replicas = model.distribute_strategy.num_replicas_in_sync
        self._members = self._replicas * (workers.size if (workers := state.processes) else 1)
        self._keras_divisor = self._replicas if keras_compat.loss_divides_by_replicas() else 1
        compiled = [loss for loss in tf.nest.flatten(vars(model).get("loss")) if loss is not None]
        reductions = [getattr(loss, "reduction", "mean") for loss in compiled]
        self.is_sum = set(reductions) == {"sum"}
        # A custom step reduces an unreduced loss itself.
        self._has_vector = self._is_stock and any(found in _UNREDUCED for found in reductions)
        options = [hook.options for hook in state.hooks]
        ops = {found.reduction.op for found in options if not found.skip_gradients_aggregation}
        self.ops = ops
        """The ops by which the step reduces its gradients, as far as they are known."""
        self.correction = Correction.for_ops(ops) if options else Correction.ALL
        self.added_sums: AddedSums = frozenset()
        self.logs_by_default = True
        """Whether `distribute_reduction_method` is "auto"."""
        self.is_keras_mean = self._is_stock
        """Whether the step's gradients come from losses that Keras has scaled for a strategy."""
        self.needs_all_ranks = False
        self.depends_on_shapes = False
        """Whether the step differs where the ranks' rows differ in shape."""
        self.rows_match, self._gathers = True, 0
        self._corrected = Correction.NONE
        self._rows: tf.Tensor | None = None
        self._reductions_before = collections.Counter(weights.gradient_reductions)
        self._on_keras_mean: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def applied(self, on_keras_mean: Callable[[], None], rows_match: bool) -> Iterator[None]:
        """Applies the corrections during one trace, or one eager step."""
        self.rows_match, self._gathers = rows_match, self._weights.gathers
        self._reductions_before = collections.Counter(self._weights.gradient_reductions)
        self._on_keras_mean, self._corrected = on_keras_mean, Correction.NONE
        with contextlib.ExitStack() as stack:
            if self._members > 1:
                self._wrap_compiled_loss(stack)
                self._wrap_attributes(stack)
                self._wrap_added_losses(stack)
                stack.enter_context(weighing_trackers(self._model, self.share))
                if self._is_stock and (tracker := private.get(self._model, "Model._loss_tracker")):
                    self._weigh_by_rows(stack, tracker)
            yield
        self._rows = None

    def learn_correction(self) -> bool:
        """Updates the correction after a trace or an eager step. Returns whether that corrected too
        much."""
        if self._training:
            self.ops = self._ops_so_far()
            self.correction = Correction.for_ops(self.ops)
        return self._corrected > self.correction

    def _ops_so_far(self) -> set[ReduceOp | None]:
        return set(self._weights.gradient_reductions - self._reductions_before)

    @tf.autograph.experimental.do_not_convert
    def _see_keras_mean(self) -> None:
        if not self.is_keras_mean and None not in self._ops_so_far():
            self.is_keras_mean = True
            self._on_keras_mean()

    def _wrap_compiled_loss(self, stack: contextlib.ExitStack) -> None:
        compile_loss = private.get(self._model, "Model._compile_loss")
        if compile_loss is None:
            return

        def wrap() -> None:
            term = functools.partial(
                _Term, self._compiled_term, self.tokens, stack, compute=self._compute
            )
            stack.enter_context(keras_compat.wrapping_losses(compile_loss, term))
            for tracker in getattr(compile_loss, "metrics", ()):
                self._weigh_by_rows(stack, tracker)

        @tf.autograph.experimental.do_not_convert
        def build(*args: Nest) -> None:
            type(compile_loss).build(compile_loss, *args)
            wrap()

        if compile_loss.built:
            wrap()
        else:
            stack.enter_context(private.replacing(compile_loss, "CompileLoss.build", build))

    def _wrap_attributes(self, stack: contextlib.ExitStack) -> None:
        """Wraps the losses that the model holds as attributes, since a custom step may call
        those."""
        attributes, compiled = vars(self._model), private.get(self._model, "Model._compile_loss")
        for name, value in list(attributes.items()):
            if isinstance(value, keras.losses.Loss) and value is not compiled:
                correct = self._correct if name == "loss" else self._correct_if_masked
                compute = self._compute if name == "loss" else None
                attributes[name] = _Term(correct, self.tokens, stack, value, compute)
                stack.callback(attributes.__setitem__, name, value)

    def _wrap_added_losses(self, stack: contextlib.ExitStack) -> None:
        """Rescales the added losses that are sums, which Keras would treat as means."""

        def wrap(layer: keras.Layer) -> None:
            stock = private.get(layer, "Layer._get_own_losses")

            @tf.autograph.experimental.do_not_convert
            def losses() -> list[tf.Tensor]:
                if self._replicas > 1 and not self.is_keras_mean:
                    return stock()  # A custom step scales them for the strategy itself.
                return [
                    self._scale(loss, self._inverse_part(), Correction.ALL)
                    if (id(layer), place) in self.added_sums
                    else loss
                    for place, loss in enumerate(stock())
                ]

            stack.enter_context(private.replacing(layer, "Layer._get_own_losses", losses))

        for layer in keras_compat.layers_of(self._model) if self.added_sums else ():
            wrap(layer)

    def _compute(
        self, loss: keras.Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest
    ) -> tf.Tensor | None:
        """Computes a loss whose `call` reduces the batch itself. Returns None for any other
        loss."""
        # A step may have gathered the rows itself, or may scale its loss for a strategy.
        has_gathered = self._weights.gathers > self._gathers
        is_users_job = has_gathered if self._replicas == 1 else not self._is_stock
        form = form_of(loss, y_true, y_pred) if self.correction and not is_users_job else None
        if form in (None, Form.EACH_ROW):
            return None
        self._see_keras_mean()
        self._rows = _rows(y_pred)
        masks = [keras_compat.mask_of(batch) for batch in tf.nest.flatten(y_pred)]
        is_weighted = any(found is not None for found in (sample_weight, *masks))
        if form in (Form.MEAN, Form.MEAN_OF_TOKENS, Form.SUM) and not is_weighted:
            # Keras does not divide a loss that is already a scalar.
            value = loss(y_true, y_pred) / self._keras_divisor
            if form is Form.SUM:
                return self._scale(value, self._inverse_part(), Correction.ALL)
            tokens = self.tokens(y_pred) if form is Form.MEAN_OF_TOKENS else None
            return self._correct_if_masked(loss, value, tokens, y_pred)
        arguments = self.gather([y_true, y_pred, sample_weight], loss)
        self._corrected = max(self._corrected, Correction.MASKED_MEANS)
        # Keras divides a mean over values by a strategy's replicas, and nothing else.
        is_mean = loss.reduction not in ("sum", *_UNREDUCED) and (
            is_weighted or form is Form.ALL_ROWS
        )
        return tf.reduce_sum(loss(*arguments)) / (1 if is_mean else self._keras_divisor)

    def _compiled_term(
        self, loss: keras.losses.Loss, value: tf.Tensor, count: tf.Tensor | None, y_pred: Nest
    ) -> tf.Tensor:
        self._see_keras_mean()
        value = self._correct(loss, value, count, y_pred)
        self._rows = _rows(y_pred)
        if self._has_vector and loss.reduction not in _UNREDUCED:
            # Keras adds this term to each sample's loss, so it counts once for each.
            return _scaled(value, None, self._gradient_factor(self._inverse_part(), Correction.ALL))
        return value

    def _correct(
        self, loss: keras.losses.Loss, value: tf.Tensor, count: tf.Tensor | None, y_pred: Nest
    ) -> tf.Tensor:
        if loss.reduction == "sum":
            self._see_keras_mean()
            return self._scale(value, self._inverse_part() / self._keras_divisor, Correction.ALL)
        if loss.reduction in _UNREDUCED and self._is_stock:
            factor = self._gradient_factor(
                self._inverse_part() / self._keras_divisor, Correction.ALL
            )
            return _scaled(value, 1 / self._keras_divisor, factor)
        return self._correct_if_masked(loss, value, count, y_pred)

    def _correct_if_masked(
        self, loss: keras.losses.Loss, value: tf.Tensor, count: tf.Tensor | None, y_pred: Nest
    ) -> tf.Tensor:
        if count is None or not (self._is_stock or self.correction):
            return value
        self._see_keras_mean()
        factor = tf.math.divide_no_nan(self.share(count), self.share())
        return self._scale(value, factor, Correction.MASKED_MEANS)

    def gather(self, arguments: list[Nest], probe: Callable[..., Nest]) -> list[Nest]:
        """Returns the labels, outputs and sample weights of the combined batch."""
        self.depends_on_shapes = self.needs_all_ranks = True
        gathers = self._weights.gathers
        with self._keeping_added_losses():
            found = gathered(self._process_set, arguments, None if self.rows_match else probe)
        self._gathers += self._weights.gathers - gathers
        return found

    def tokens(self, values: Nest) -> tf.Tensor | None:
        """Returns the number of values, if the ranks' rows differ in length, and otherwise None."""
        first = tf.nest.flatten(values)[0]
        if not isinstance(first, tf.Tensor) or (first.shape.rank or 0) < 2:
            return None
        self.depends_on_shapes = self.needs_all_ranks = True
        return None if self.rows_match else tf.cast(tf.size(first), tf.float32)

    @contextlib.contextmanager
    def _keeping_added_losses(self) -> Iterator[None]:
        """Restores this replica's added losses after a collective, in which others run the same
        layers."""
        layers = keras_compat.layers_of(self._model) if self._replicas > 1 else []
        added = [(found := private.get(layer, "Layer._losses"), list(found)) for layer in layers]
        yield
        for found, own in added:
            found[:] = own

    def share(self, count: tf.Tensor | None = None) -> tf.Tensor:
        """The calling replica's part of the combined batch: of its rows, or of all `count`s."""
        self.needs_all_ranks = True
        if count is None:
            return self._weights.factor(Share.OF_REPLICA) / self._members
        route = current.route(self._process_set)
        with self._keeping_added_losses():
            (mean,) = reduce_tensors(route, [count], ReduceOptions(Average), route.weight(Sum))
        return tf.math.divide_no_nan(count, mean * self._members)

    def _inverse_part(self) -> tf.Tensor:
        """Returns the combined batch's number of samples, divided by this replica's."""
        self.needs_all_ranks = True
        return self._members * tf.math.reciprocal_no_nan(self._weights.factor(Share.OF_REPLICA))

    def _scale(
        self, value: tf.Tensor, factor: tf.Tensor | float, correction: Correction
    ) -> tf.Tensor:
        # A custom step that has chosen how its values are combined gets them unscaled.
        by_default = self.logs_by_default or correction is Correction.MASKED_MEANS
        shown = self._is_stock or (by_default and self.correction >= correction)
        return _scaled(value, factor if shown else None, self._gradient_factor(factor, correction))

    def _gradient_factor(
        self, factor: tf.Tensor | float, correction: Correction
    ) -> Callable[[], tf.Tensor | float | None]:
        def choose() -> tf.Tensor | float | None:
            # A distributed tape has named its op by the time of the backward pass.
            ops = self._ops_so_far()
            if (Correction.for_ops(ops) if ops else self.correction) < correction:
                return None
            self._corrected = max(self._corrected, correction)
            return factor

        return choose

    def _weigh_by_rows(self, stack: contextlib.ExitStack, tracker: keras.Metric) -> None:
        """Weights the loss tracker by the outputs' rows. Keras uses the first input's, which may be
        wrong."""
        stock = tracker.update_state

        @tf.autograph.experimental.do_not_convert
        def update(values: tf.Tensor, sample_weight: Nest = None) -> None:
            rows = sample_weight if self._rows is None else tf.cast(self._rows, tf.float32)
            stock(values, sample_weight=rows)

        stack.enter_context(private.replacing(tracker, "Metric.update_state", update))


class _Term:
    """A proxy for a Keras loss, which passes that loss's result through `correct`."""

    def __init__(
        self,
        correct: Callable[..., tf.Tensor],
        tokens: Callable[[Nest], tf.Tensor | None],
        stack: contextlib.ExitStack,
        loss: keras.Loss,
        compute: Callable[..., tf.Tensor | None] | None = None,
    ) -> None:
        """If `compute` returns a value, that is used in place of the corrected loss."""
        self._loss, self._correct, self._compute = loss, correct, compute
        self._tokens = tokens
        self._unreduced: tf.Tensor | None = None
        call = loss.call

        @tf.autograph.experimental.do_not_convert
        def keep_result(*args: Nest) -> tf.Tensor:
            self._unreduced = call(*args)
            return self._unreduced

        stack.enter_context(private.replacing(loss, "Loss.call", keep_result))

    def __getattr__(self, name: str) -> object:
        return getattr(self._loss, name)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        value = self._compute(self._loss, y_true, y_pred, sample_weight) if self._compute else None
        if value is not None:
            return value
        value = self._loss(y_true, y_pred, sample_weight)
        return self._correct(self._loss, value, self._count(y_pred, sample_weight), y_pred)

    def _count(self, y_pred: Nest, sample_weight: Nest) -> tf.Tensor | None:
        """What the loss divides by, unless that follows from the number of samples."""
        if self._loss.reduction in ("sum", *_UNREDUCED):
            return None
        masks = (keras_compat.mask_of(t) for t in (y_pred, self._unreduced))
        found = [mask for mask in masks if mask is not None]
        mask = functools.reduce(tf.logical_and, found) if found else None
        by_weight = self._loss.reduction == "mean_with_sample_weight"
        weights = keras_compat.masked_weights(sample_weight if by_weight else None, mask)
        if weights is None:
            return self._tokens(self._unreduced)
        return tf.stop_gradient(tf.reduce_sum(tf.cast(weights, tf.float32)))


def _rows(y_pred: Nest) -> tf.Tensor:
    return keras.ops.shape(tf.nest.flatten(y_pred)[0])[0]


def _scaled(
    value: tf.Tensor,
    factor: tf.Tensor | float | None,
    gradient_factor: Callable[[], tf.Tensor | float | None],
) -> tf.Tensor:
    def times(tensor: tf.Tensor, by: tf.Tensor | float | None) -> tf.Tensor:
        return tf.identity(tensor) if by is None else tensor * tf.cast(by, tensor.dtype)

    @tf.custom_gradient
    def scale(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return times(tensor, factor), lambda upstream: times(upstream, gradient_factor())

    return scale(tf.convert_to_tensor(value))
