"""PowerSGD (Vogels, Karimireddy and Jaggi, arXiv 1905.13727): gradients as low-rank products.

With M a gradient plus what earlier steps left unsent, and Q the last step's, the members sum
P = M Q, make its columns orthonormal, and sum Q = M' P. The result is P Q', and each member keeps
what P misses of its own M. Here both factors are stored as rows, which a CPU multiplies faster.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._comm.weights import weigh
from hvdtape._comm.wire import Wire
from hvdtape._compat.ops import Sum
from hvdtape._compat.placement import on_host
from hvdtape._compat.types import Variable
from hvdtape._ops.codecs.codec import UNCOMPRESSED, Gradients, MakeCall, Uncompressed
from hvdtape._ops.codecs.state import RESCALE, RESIDUAL, CodecState, add_state, find_state


class PowerSGD(Uncompressed):
    """Tensors that it cannot factor, such as sparse gradients, travel uncompressed."""

    keeps_state = True
    reduces_to_owners = False  # Every rank needs the whole factors for its residual.

    def __init__(self, rank: int, start_step: int) -> None:
        super().__init__(f"powersgd(rank={rank}, start_step={start_step})")
        self._rank, self._start_step = rank, start_step

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: MakeCall
    ) -> list[tf.Tensor]:
        if variables is None:
            raise ValueError(
                "PowerSGD keeps state for each variable, so it can only sum or average gradients "
                "between a launcher's ranks, in the tape or the hook. Use 'int8' or 'fp16' here."
            )
        states = {place: found for place, v in variables.items() if (found := self._state(v))}
        if not states:
            return reduce(UNCOMPRESSED, None)
        if not tf.executing_eagerly():  # A graph holds its variables only weakly.
            tf.compat.v1.add_to_collection("hvdtape_originals", list(states.values()))
        steps = next(iter(states.values())).parts["steps"]

        def warm_up() -> dict[int, tf.Tensor]:
            results = reduce(UNCOMPRESSED, None)
            with on_host(), tf.control_dependencies(results):
                steps.assign_add(1, read_value=False)
            return dict(enumerate(results))

        def compress() -> dict[int, tf.Tensor]:
            return dict(enumerate(reduce(self, functools.partial(_reduce, states))))

        with on_host():
            has_started = self._start_step == 0 or steps >= self._start_step
        results = compress() if has_started is True else tf.cond(has_started, compress, warm_up)
        return [results[place] for place in range(len(results))]

    def _state(self, variable: Variable) -> CodecState | None:
        if state := find_state(self, variable):
            return state
        rows, columns = matrix_shape(tuple(variable.shape))
        if self._rank * (rows + columns) >= rows * columns:
            return None
        values = {
            RESIDUAL: np.zeros((rows, columns), np.float32),
            RESCALE: np.float32(1),
            "basis": np.random.default_rng(0).standard_normal((self._rank, columns), np.float32),
            "weight_sum": np.float32(1),
            "steps": 0,
        }
        return add_state(self, variable, values)


def matrix_shape(shape: tuple[int | None, ...]) -> tuple[int, int]:
    """Views a tensor as a matrix, by splitting its axes where the two factors come out smallest."""
    sizes = [size or 0 for size in shape]
    cuts = [(math.prod(sizes[:cut]), math.prod(sizes[cut:])) for cut in range(len(sizes) + 1)]
    return min(cuts, key=sum)


def _reduce(
    states: Mapping[int, CodecState], wire: Wire, gradients: Gradients
) -> dict[int, tf.Tensor]:
    """Two messages: every P with the tensors that would not shrink, and then every Q.

    M is never stored, but formed anew in each stage. A stage is compiled for each shape, because
    one program for the whole model takes the compiler half a minute and hundreds of megabytes.
    """
    compiled = functools.partial(wire.compiled, also_eagerly=True)
    factor = gradients.weight.factor if gradients.weight else tf.constant(1.0)
    # Factors of one shape lie side by side, to be made orthonormal together.
    large = sorted(states, key=lambda place: states[place].parts[RESIDUAL].shape[0])
    plain = {place: tensor for place, tensor in gradients.dense.items() if place not in states}
    matrices = [_Matrix.read(gradients.dense[place], states[place]) for place in large]
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(other)) for other in gradients.others])
    own_sum = 1.0 if gradients.weight_sum is None else gradients.weight_sum
    rest = weigh(_join([*plain.values(), tf.where(finite, 0.0, math.nan), own_sum]), factor)
    shapes = [(matrix.basis.shape[0], matrix.shape[0]) for matrix in matrices]
    groups = [(len(list(same)), *shape) for shape, same in itertools.groupby(shapes)]

    with wire.sending_early():
        first = _join([*(compiled(_left)(factor, *matrix) for matrix in matrices), rest])
        first = wire.allreduce(first, Sum, gradients.divisor).done()
        # This is the mean of the user's weights. Dividing by it gives gradients the residual's
        # unit.
        weight_sum = tf.constant(1.0) if gradients.weight_sum is None else first[-1]
        unit = tf.math.divide_no_nan(factor, weight_sum)
        pieces = _cut(first, [*groups, *(tensor.shape for tensor in plain.values())])
        stacks = map(compiled(orthonormal), pieces[: len(groups)])
        lefts = [left for stack in stacks for left in tf.unstack(stack)]
        own_rights = [
            compiled(_right)(unit, left, *matrix)
            for left, matrix in zip(lefts, matrices, strict=True)
        ]
        second = wire.allreduce(_join(own_rights), Sum, gradients.divisor).done()
    second = wire.confirm(second)

    # A step that is skipped for an overflow, or that has no samples, leaves the state as it was.
    counts = tf.reduce_all(tf.math.is_finite(tf.concat([first, second], 0))) & (weight_sum > 0)
    rights = _cut(second, [matrix.basis.shape for matrix in matrices])
    results = dict(zip(plain, pieces[len(groups) :], strict=True))
    for place, matrix, *factors in zip(large, matrices, lefts, own_rights, rights, strict=True):
        results[place], updates = compiled(_finish)(counts, unit, weight_sum, *factors, *matrix)
        for name, value in updates.items():
            states[place].parts[name].assign(value, read_value=False)
    return {place: tf.cast(total, gradients.dense[place].dtype) for place, total in results.items()}


class _Matrix(NamedTuple):
    """A gradient, and the state that the last step left for it."""

    gradient: tf.Tensor
    residual: tf.Tensor
    """The variable's handle, through which XLA updates it in place."""
    rescale: tf.Tensor
    basis: tf.Tensor
    weight_sum: tf.Tensor

    @classmethod
    def read(cls, gradient: tf.Tensor, state: CodecState) -> "_Matrix":
        small = (state.parts[name].read_value() for name in cls._fields[2:])
        return cls(gradient, tf.convert_to_tensor(state.parts[RESIDUAL].handle), *small)

    @property
    def shape(self) -> tuple[int, int]:
        return matrix_shape(tuple(self.gradient.shape))

    def unsent(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.residual, dtype=tf.float32)
        return tf.ensure_shape(value, self.shape)

    def whole(self, weight: tf.Tensor, residual_weight: tf.Tensor | float = 1.0) -> tf.Tensor:
        own = tf.reshape(tf.cast(self.gradient, tf.float32), self.shape)
        return weigh(own, weight) + self.unsent() * (self.rescale * residual_weight)


def _left(factor: tf.Tensor, *fields: tf.Tensor) -> tf.Tensor:
    matrix = _Matrix(*fields)
    # This step's weight sum is not known yet. The last one's gives as good a direction.
    return tf.matmul(matrix.basis, matrix.whole(factor, matrix.weight_sum), transpose_b=True)


def _right(unit: tf.Tensor, left: tf.Tensor, *fields: tf.Tensor) -> tf.Tensor:
    return left @ _Matrix(*fields).whole(unit)


def _finish(
    counts: tf.Tensor,
    unit: tf.Tensor,
    weight_sum: tf.Tensor,
    left: tf.Tensor,
    own_right: tf.Tensor,
    right: tf.Tensor,
    *fields: tf.Tensor,
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Updates the residual. Returns the result, and the rest of the next state."""
    matrix, basis = _Matrix(*fields), _normalize(right)
    # A basis vector of zero would stay zero forever.
    is_zero = tf.reduce_all(basis == 0, axis=1, keepdims=True)
    residual = tf.where(counts, matrix.whole(unit) - _product(left, own_right), matrix.unsent())
    tf.raw_ops.AssignVariableOp(resource=matrix.residual, value=residual)
    updates = {
        RESCALE: 1.0,
        "basis": tf.where(is_zero, matrix.basis, basis),
        "weight_sum": weight_sum,
    }
    kept = {name: tf.where(counts, value, getattr(matrix, name)) for name, value in updates.items()}
    return tf.reshape(_product(left, right * weight_sum), matrix.gradient.shape), kept


def orthonormal(stack: tf.Tensor) -> tf.Tensor:
    """Gram-Schmidt on the rows of each matrix. One that adds no direction becomes zero."""
    rows: list[tf.Tensor] = []
    for row in tf.split(_normalize(stack), stack.shape[1], axis=1):
        if rows:
            earlier = tf.concat(rows, 1)
            # Twice, because the first pass may leave only rounding errors, which point anywhere.
            row = _without(earlier, _normalize(_without(earlier, row)))
            is_new = tf.reduce_sum(row * row, axis=2, keepdims=True) > 0.25
            row = _normalize(row * tf.cast(is_new, tf.float32))
        rows.append(row)
    return tf.concat(rows, 1)


def _without(earlier: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    overlaps = tf.reduce_sum(earlier * row, axis=2, keepdims=True)
    return row - tf.reduce_sum(overlaps * earlier, axis=1, keepdims=True)


def _normalize(rows: tf.Tensor) -> tf.Tensor:
    """Scales rows to length 1. It divides by the peak first, so that no square overflows."""
    rows = tf.math.divide_no_nan(rows, tf.reduce_max(tf.abs(rows), axis=-1, keepdims=True))
    return tf.math.divide_no_nan(rows, tf.sqrt(tf.reduce_sum(rows * rows, -1, keepdims=True)))


def _product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Multiplies the factors with no matmul, which each GPU might round in its own way."""
    pairs = zip(tf.unstack(left), tf.unstack(right), strict=True)
    return functools.reduce(tf.add, (column[:, None] * row for column, row in pairs))


def _join(tensors: Sequence[tf.types.experimental.TensorLike]) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors], 0)


def _cut(vector: tf.Tensor, shapes: Sequence[Sequence[int]]) -> list[tf.Tensor]:
    """Undoes `_join` for the start of the vector."""
    pieces = tf.split(vector, [*map(math.prod, shapes), -1])
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=False)]
