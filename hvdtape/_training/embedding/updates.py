"""Makes an optimizer, hooked or not, update a table's shards as it would the whole table."""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat import keras_compat, private
from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.types import Gradient, Keyword, Variable
from hvdtape._compat.variables import as_rows, unwrap
from hvdtape._ops.reduction import trial
from hvdtape._ops.reduction.reducer import scale
from hvdtape._training.embedding import files
from hvdtape._training.embedding.lookup import total_over
from hvdtape._training.embedding.variable import RowsVariable, ShardShape
from hvdtape._training.optimizers import are_finite, clipping_factor, scales_loss, square_of
from hvdtape._training.sharded.abilities import updates_by_row

_CLIP = "Optimizer._clip_gradients"


def adopt(table: RowsVariable, optimizer: keras.Optimizer) -> None:
    """Prepares an optimizer that is being built for this table, and maybe for others."""

    def wrap(entry: str, method: Callable[..., object], *first: object) -> None:
        private.replace(
            optimizer, entry, functools.partial(method, *first, private.get(optimizer, entry))
        )

    files.stream_variables(optimizer)
    if scales_loss(optimizer):
        wrap("LossScaleOptimizer.check_finite", _are_finite_everywhere, table.table.processes)
    if optimizer in leaves(optimizer):
        for model in files.models_with([table]):
            files.prepare_saves(model)
        wrap("Optimizer.add_variable", _add_variable)
        wrap("Optimizer._backend_apply_gradients", _apply, optimizer, set())
        if type(optimizer).update_step is keras.optimizers.Adagrad.update_step:
            wrap("Optimizer.update_step", _adagrad_step, optimizer)


def _add_variable(
    stock: Callable[..., Variable],
    shape: Sequence[int],
    initializer: Keyword = "zeros",
    *args: Keyword,
    **kwargs: Keyword,
) -> Variable:
    if not isinstance(shape, ShardShape):
        return stock(shape, initializer, *args, **kwargs)

    def repeat_row(shape: Sequence[int], dtype: str) -> tf.Tensor:
        """Keras's `Constant` would take twice the variable's memory."""
        return tf.tile(keras.initializers.get(initializer)((1, shape[1]), dtype), [shape[0], 1])

    with tf.init_scope():
        return RowsVariable.make_of(stock(tuple(shape), repeat_row, *args, **kwargs), shape.table)


def _are_finite_everywhere(processes: Communicator, _: object, grads: list[Gradient]) -> tf.Tensor:
    return tf.equal(total_over(processes, tf.where(are_finite(grads), 0.0, 1.0)), 0)


def _apply(
    leaf: keras.Optimizer,
    checked: set[int],
    stock: Callable[[list[Gradient], list[Variable]], None],
    grads: list[Gradient],
    variables: list[Variable],
) -> None:
    if trial.current:  # A trial compares gradients, and could not undo a table's update.
        return
    tables = list(map(as_rows, variables))
    for rows in (rows for rows in tables if rows is not None and id(rows) not in checked):
        _require_exact(leaf, rows)
        checked.add(id(rows))
    # With sharded optimizer state, the gradients are clipped already.
    if private.attribute_name(_CLIP) in vars(leaf) or all(rows is None for rows in tables):
        stock(grads, variables)
        return
    with private.replacing(leaf, _CLIP, functools.partial(_clip, leaf, tables)):
        stock(grads, variables)


def _require_exact(leaf: keras.Optimizer, rows: RowsVariable) -> None:
    if not rows.table.is_reduced:
        raise ValueError(
            f"The gradient of the table of {rows.table.name!r} must come from a "
            "DistributedGradientTape, or go to a hooked optimizer without "
            "skip_gradients_aggregation. Do not reduce it by hand, or register it as local."
        )
    if not updates_by_row(leaf, rows):
        raise ValueError(
            f"{type(leaf).__name__} updates each row from the whole table, which no rank has of "
            f"{rows.table.name!r}. Train it with SGD, Adagrad, Adam or their like."
        )


def _clip(
    leaf: keras.Optimizer, tables: Sequence[RowsVariable | None], grads: list[Gradient]
) -> list[Gradient]:
    """Clips by the norms of the whole tables' gradients, and keeps those sparse."""
    own = {place: grads[place] for place, rows in enumerate(tables) if rows is not None}
    others = [gradient for place, gradient in enumerate(grads) if place not in own]
    if leaf.clipnorm or leaf.global_clipnorm:
        processes = next(rows for rows in tables if rows is not None).table.processes
        squares = total_over(processes, tf.stack(list(map(square_of, own.values()))))
        if leaf.global_clipnorm:
            factor = clipping_factor(leaf, sum(map(square_of, others), tf.reduce_sum(squares)))
            return [scale(gradient, factor) for gradient in grads]
        factors = tf.unstack(clipping_factor(leaf, squares))
        own = dict(zip(own, map(scale, own.values(), factors), strict=True))
    elif leaf.clipvalue:
        own = {place: _clip_values(gradient, leaf.clipvalue) for place, gradient in own.items()}
    clipped = iter(private.get(type(leaf), _CLIP)(leaf, others))
    return [own[place] if place in own else next(clipped) for place in range(len(grads))]


def _clip_values(gradient: Gradient, limit: float) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.clip_by_value(gradient, -limit, limit)
    values = _clip_values(gradient.values, limit)
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)


def _adagrad_step(
    leaf: keras.optimizers.Adagrad,
    stock: Callable[[Gradient, Variable, tf.Tensor], None],
    gradient: Gradient,
    variable: Variable,
    learning_rate: tf.Tensor,
) -> None:
    """Updates only the rows that have a gradient. Keras takes the root of the whole accumulator."""
    if as_rows(variable) is None or not isinstance(gradient, tf.IndexedSlices):
        stock(gradient, variable, learning_rate)
        return
    shard, sums = unwrap(variable), unwrap(keras_compat.adagrad_sums(leaf, variable))
    values, indices = tf.cast(gradient.values, shard.dtype), gradient.indices
    sums.scatter_add(tf.IndexedSlices(tf.square(values), indices))
    step = tf.cast(learning_rate, shard.dtype) * values
    step /= tf.sqrt(sums.sparse_read(indices) + leaf.epsilon)
    shard.scatter_sub(tf.IndexedSlices(step, indices))
