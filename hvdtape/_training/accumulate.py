"""The hook's first part: sums gradients on each rank, so that a window needs one reduction.

With `gradient_accumulation_steps`, the sums and the count live in the optimizer's own variables
and mean what they mean to Keras, so saved files stay stock.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat import keras_compat, private
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.types import Gradient, Variable
from hvdtape._compat.variables import (
    as_rows,
    assign_locally,
    identity,
    is_overwritten,
    label,
    unwrap,
)
from hvdtape._ops.reduction.given_weights import Weighing
from hvdtape._ops.reduction.reducer import scale
from hvdtape._ops.reduction.sparse import nonzero_rows
from hvdtape._training.cond import cond
from hvdtape._training.embedding.variable import RowsVariable
from hvdtape._training.optimizers import loss_scale


def keras_steps(optimizer: keras.Optimizer) -> int:
    """Returns `gradient_accumulation_steps`. It is 1 if inner optimizers differ, as each then
    accumulates by itself."""
    steps = {leaf.gradient_accumulation_steps or 1 for leaf in leaves(optimizer)}
    return int(steps.pop()) if len(steps) == 1 else 1


class Window:
    def __init__(self, optimizer: keras.Optimizer, steps: int, average: bool) -> None:
        """`optimizer` must be built. If it has accumulators of its own, the window uses those."""
        self._optimizer = optimizer
        self._steps = steps
        self._divisor = steps if average else 1
        self._leaves = [leaf for leaf in leaves(optimizer) if leaf.built]
        self._in_keras = keras_steps(optimizer) > 1
        self._updating, self._plain_update = 0, contextlib.ExitStack()
        self.variables = [
            v for leaf in self._leaves for v in keras_compat.optimized_variables(leaf)
        ]
        if self._in_keras:
            sums = [unwrap(s) for leaf in self._leaves for s in keras_compat.accumulators(leaf)]
            self._counters = [unwrap(keras_compat.call_counter(leaf)) for leaf in self._leaves]
        else:
            sums = list(map(_zeros_like, self.variables))
            self._counters = [_zeros((), tf.int64)]
        self.sums = dict(zip(map(identity, self.variables), sums, strict=True))
        self.weight_sum = _zeros([2], tf.float32)
        """The sum of the weights that the user has given, if any."""
        self._has_weights: bool | None = None
        self.unreduced: dict[int, bool] = {}
        """For each variable that has had a gradient, whether its sum has yet to be reduced."""
        self._settled_at: int | None = None
        self._sparse: set[int] = set()
        self._expected: set[int] = set()
        """Variables with a gradient in this eager window, or in any graph."""

    @property
    def own_counters(self) -> list[tf.Variable]:
        return [] if self._in_keras else self._counters

    @property
    def own_state(self) -> list[tf.Variable]:
        """The window's variables that do not belong to the optimizer."""
        return [
            *self.own_counters,
            *([] if self._in_keras else self.sums.values()),
            self.weight_sum,
        ]

    def is_empty(self) -> bool:
        return int(self._counters[0].numpy()) % self._steps == 0

    def note_settled(self) -> None:
        """Records that every rank now holds the mean of all ranks' sums."""
        self._settled_at = int(self._counters[0].numpy())

    def require_settled(self) -> None:
        """Refuses a save in mid-window, since the file would hold only this rank's sums."""
        is_own = self._in_keras and any(self.unreduced.values()) and not self.is_empty()
        if is_own and self._settled_at != int(self._counters[0].numpy()):
            raise RuntimeError(
                "The optimizer is in the middle of an accumulation window, so a file would lack "
                "the other ranks' gradients. Have all ranks enter `with "
                "hvd.gathered_state(optimizer):`, and let one save inside it."
            )

    def restart(self) -> None:
        """Marks the window as empty, before a broadcast replaces its sums."""
        for counter in self._counters:
            assign_locally(counter, 0)

    def _is_known_empty(self) -> bool:
        return tf.executing_eagerly() and self.is_empty()

    def add(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        unreduced: Sequence[bool],
        weighing: Weighing,
    ) -> None:
        """Adds one step's gradients, without their loss scale. Unreduced ones are weighted, but
        a table's were so on the way to their owner."""
        weight, has_weight = (
            weighing.weight and weighing.weight.factor,
            weighing.weight_sum is not None,
        )
        if self._has_weights not in (None, has_weight) and not self._is_known_empty():
            raise ValueError("Pass `weight` in every step of an accumulation window, or in none.")
        self._has_weights = has_weight
        if has_weight:
            self.weight_sum.assign_add(tf.multiply(weighing.weight_sum, weight) / self._steps)
        scale_factor = loss_scale(self._optimizer)
        unscale = None if scale_factor is None else 1 / scale_factor
        weighted = unscale if weight is None else weight if unscale is None else weight * unscale
        for gradient, variable, flag in zip(gradients, variables, unreduced, strict=True):
            is_weighted = not flag or as_rows(variable) is not None
            self._add(gradient, variable, flag, unscale if is_weighted else weighted)

    def _add(
        self, gradient: Gradient, variable: Variable, unreduced: bool, factor: tf.Tensor | None
    ) -> None:
        key = identity(variable)
        if key not in self.sums:
            raise ValueError(
                f"The optimizer was not built for {label(variable)!r}. Call optimizer.build with "
                "all the variables that it will update."
            )
        if gradient is None:
            return
        changed = self.unreduced.get(key, unreduced) != unreduced
        if changed and not self._is_known_empty():
            raise ValueError(
                f"The gradients of {label(variable)!r} in one accumulation window are reduced in "
                "some steps and not in others. Use the same tape and the same "
                "skip_gradients_aggregation for every step."
            )
        self.unreduced[key] = unreduced
        self._expected.add(key)
        total = self.sums[key]
        if is_overwritten(variable):
            total.assign(tf.maximum(total, gradient))
            return
        gradient = scale(tf.cast(gradient, total.dtype), factor)
        if isinstance(gradient, tf.IndexedSlices):
            self._sparse.add(key)
            total.scatter_add(gradient)
        else:
            total.assign_add(gradient)

    def end_step(
        self,
        update: Callable[[list[Gradient], tf.Tensor | None], None],
        otherwise: Callable[[], None],
        is_sent_sparse: Callable[[Variable], bool],
        workers: Communicator,
    ) -> None:
        """Counts a step. If that fills the window, calls `update` with each variable's gradient and
        the weight sum, and else calls `otherwise`. `workers` is the communicator that `update`
        uses."""

        def flush() -> None:
            gradients = [self._take(v, is_sent_sparse(v), workers) for v in self.variables]
            weight_sum = tf.identity(self.weight_sum) if self._has_weights else None
            if self._has_weights:
                self.weight_sum.assign(tf.zeros([2]))
            with self._counting_updates():
                update(gradients, weight_sum)
            if tf.executing_eagerly() and not tf.distribute.has_strategy():
                self._expected.clear()

        def count() -> None:
            otherwise()
            for counter in self._counters:
                counter.assign_add(1)

        with workers.is_cycle_ending(self._counters[0], self._steps) as is_full:
            cond(is_full, flush, count)

    def _take(self, variable: Variable, sparse: bool, workers: Communicator) -> Gradient:
        key = identity(variable)
        total = tf.convert_to_tensor(self.sums[key])
        if key not in self._expected and not _may_hold_gradient(total, variable, workers):
            return None
        self.sums[key].assign(tf.zeros_like(total))
        if is_overwritten(variable):
            return total
        factor = loss_scale(self._optimizer)
        total *= tf.cast((1.0 if factor is None else factor) / self._divisor, total.dtype)
        return nonzero_rows(total) if sparse and key in self._sparse else total

    @contextlib.contextmanager
    def _counting_updates(self) -> Iterator[None]:
        """Makes Keras do a plain update, by setting its counter to the number of updates for a
        while.

        If the update is skipped for an overflow, the counter returns to the window's start.
        """
        if not self._in_keras:
            self._counters[0].assign(0)
            yield
            return
        if not self._updating:  # A strategy's replicas are in the update at the same time.
            self._stop_accumulating()
        self._updating += 1
        try:
            for counter in self._counters:
                counter.assign(counter // self._steps)
            yield
        finally:
            self._updating -= 1
            if not self._updating:
                self._plain_update.close()
        for counter in self._counters:
            counter.assign(counter * self._steps)

    def _stop_accumulating(self) -> None:
        for leaf in self._leaves:
            if (
                keras_compat.learning_rate_variable(leaf) is None
            ):  # Keras's schedules count batches.
                rate = functools.partial(tf.identity, leaf.learning_rate)
                entry = "Optimizer._get_current_learning_rate"
                self._plain_update.enter_context(private.replacing(leaf, entry, rate))
            leaf.gradient_accumulation_steps = None
            self._plain_update.callback(setattr, leaf, "gradient_accumulation_steps", self._steps)


def advance_moving_average(leaf: keras.Optimizer) -> None:
    """Updates the moving average, which Keras does after every batch, and not only after an
    update."""
    variables = keras_compat.built_variables(leaf)
    private.get(leaf, "Optimizer._update_model_variables_moving_average")(variables)
    if frequency := leaf.ema_overwrite_frequency:
        overwrite = private.get(leaf, "Optimizer._overwrite_model_variables_with_average_value")
        cond((leaf.iterations + 1) % frequency == 0, functools.partial(overwrite, variables))


def _zeros(shape: Sequence[int], dtype: tf.DType) -> tf.Variable:
    with tf.init_scope():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def _zeros_like(variable: Variable) -> tf.Variable:
    if (rows := as_rows(variable)) is None:
        return _zeros(variable.shape, unwrap(variable).dtype)
    with tf.init_scope():
        total = keras.Variable("zeros", rows.table.shard_shape, rows.dtype, trainable=False)
        return unwrap(RowsVariable.make_of(total, rows.table))


def _may_hold_gradient(total: tf.Tensor, variable: Variable, workers: Communicator) -> bool:
    """Whether a sum is nonzero although its variable is not known to have had a gradient. A graph
    cannot adapt to that, so there it is an error."""
    if tf.executing_eagerly():
        return bool(tf.reduce_any(total != 0))
    message = (
        f"{label(variable)!r} had a gradient earlier in this accumulation window, but has none "
        'in the graph that ends it. Pass unconnected_gradients="zero" to tape.gradient.'
    )
    workers.require(tf.reduce_all(total == 0), message)
    return False
