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

from hvdtape._codecs.codec import UNCOMPRESSED, Gradients, Reduce, Uncompressed
from hvdtape._codecs.state import RESCALE, RESIDUAL, CodecState, add_state, find_state
from hvdtape._ops import Sum
from hvdtape._placement import on_host
from hvdtape._runtime.weights import weigh
from hvdtape._runtime.wire import Wire
from hvdtape._types import Variable

_Tensors = Sequence[tf.Tensor]
_Parts = Sequence[Mapping[str, tf.Variable]]


class PowerSGD(Uncompressed):
    """What it does not take, such as a sparse gradient, travels uncompressed."""

    def __init__(self, rank: int, start_step: int) -> None:
        super().__init__(f"powersgd(rank={rank}, start_step={start_step})")
        self._rank, self._start_step = rank, start_step

    def with_state(
        self, variables: Mapping[int, Variable] | None, reduce: Reduce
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
            "tally": np.float32(1),
            "steps": 0,
        }
        return add_state(self, variable, values)


def matrix_shape(shape: tuple[int | None, ...]) -> tuple[int, int]:
    """The axes are cut in two where the factors are smallest."""
    sizes = [size or 0 for size in shape]
    cuts = [(math.prod(sizes[:cut]), math.prod(sizes[cut:])) for cut in range(len(sizes) + 1)]
    return min(cuts, key=sum)


def _reduce(
    states: Mapping[int, CodecState], wire: Wire, gradients: Gradients
) -> dict[int, tf.Tensor]:
    """Two messages: every P with the tensors that would not shrink, and then every Q."""
    dense = gradients.dense
    # Factors of one shape lie side by side, to be made orthonormal together.
    large = sorted(states, key=lambda place: states[place].parts[RESIDUAL].shape[0])
    small = [place for place in dense if place not in states]
    parts = [states[place].parts for place in large]
    iteration = states[large[0]].traces.get(tuple(map(id, parts)), lambda: _Iteration(parts))
    matrices, plain = ([dense[place] for place in places] for places in (large, small))
    own = _Own(matrices, gradients.weight and gradients.weight.factor)
    with wire.sending_early():
        first = iteration.first(own, plain, gradients.others, gradients.tally)
        first = wire.allreduce(first, Sum, gradients.divisor)
        factors, second = iteration.second(own, first, gradients.tally is not None)
        second = wire.allreduce(second, Sum, gradients.divisor)
    likes = tuple((tuple(tensor.shape), tensor.dtype.name) for tensor in plain)
    results = iteration.finish(own, factors, first, wire.confirm(second), likes)
    return dict(zip([*large, *small], results, strict=True))


class _Own(NamedTuple):
    matrices: _Tensors
    factor: tf.Tensor | None


class _Factors(NamedTuple):
    left: _Tensors
    own_right: _Tensors
    tally: tf.Tensor
    """The mean of the weights that the user gave, or 1. Gradients over it have the residual's
    unit."""


class _Iteration:
    """The three stages around the two messages, each a compiled program, also in eager mode.

    M is never stored: both products are taken of the gradient and the residual apart.
    """

    def __init__(self, parts: _Parts) -> None:
        compiled = functools.partial(tf.function, jit_compile=True, autograph=False)
        self.first = compiled(functools.partial(_first, parts))
        self.second = compiled(functools.partial(_second, parts))
        self.finish = compiled(functools.partial(_finish, parts))


def _first(
    parts: _Parts, own: _Own, plain: _Tensors, others: _Tensors, tally: tf.Tensor | None
) -> tf.Tensor:
    lefts = []
    for part, matrix in zip(parts, _matrices(parts, own), strict=True):
        product = functools.partial(tf.matmul, part["basis"], transpose_b=True)
        # This step's tally is not known yet. The last one's gives as good a direction.
        unsent = product(part[RESIDUAL]) * (part[RESCALE] * part["tally"])
        lefts.append(weigh(product(matrix), own.factor) + unsent)
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in others])
    rest = [*plain, tf.where(finite, 0.0, math.nan), 1.0 if tally is None else tally]
    return tf.concat([_join(lefts), weigh(_join(rest), own.factor)], 0)


def _second(
    parts: _Parts, own: _Own, first: tf.Tensor, has_tally: bool
) -> tuple[_Factors, tf.Tensor]:
    tally = first[-1] if has_tally else tf.constant(1.0)
    shapes = [(part["basis"].shape[0], part[RESIDUAL].shape[0]) for part in parts]
    groups = [(len(list(same)), *shape) for shape, same in itertools.groupby(shapes)]
    lefts = [left for group in _cut(first, groups) for left in tf.unstack(orthonormal(group))]
    rights = [
        weigh(left @ matrix, _unit(own, tally)) + (left @ part[RESIDUAL]) * part[RESCALE]
        for part, matrix, left in zip(parts, _matrices(parts, own), lefts, strict=True)
    ]
    return _Factors(lefts, rights, tally), _join(rights)


def _finish(
    parts: _Parts,
    own: _Own,
    factors: _Factors,
    first: tf.Tensor,
    second: tf.Tensor,
    plain: Sequence[tuple[tuple[int, ...], str]],
) -> list[tf.Tensor]:
    # A step that is skipped for an overflow, or that has no samples, leaves the state as it was.
    counts = tf.reduce_all(tf.math.is_finite(tf.concat([first, second], 0))) & (factors.tally > 0)
    rights = _cut(second, [part["basis"].shape for part in parts])
    results = []
    for part, gradient, matrix, left, own_right, right in zip(
        parts, own.matrices, _matrices(parts, own), *factors[:2], rights, strict=True
    ):
        total = _product(left, right * factors.tally)
        results.append(tf.cast(tf.reshape(total, gradient.shape), gradient.dtype))
        whole = weigh(matrix, _unit(own, factors.tally)) + part[RESIDUAL] * part[RESCALE]
        basis = _normalize(right)
        is_zero = tf.reduce_all(basis == 0, axis=1, keepdims=True)  # It could never recover.
        updates = {
            RESIDUAL: whole - _product(left, own_right),
            RESCALE: 1.0,
            "basis": tf.where(is_zero, part["basis"], basis),
            "tally": factors.tally,
        }
        for name, value in updates.items():
            part[name].assign(tf.where(counts, value, part[name]), read_value=False)
    start = sum(left.shape.num_elements() for left in factors.left)
    totals = _cut(first[start:], [shape for shape, _ in plain])
    return results + [tf.cast(t, dtype) for t, (_, dtype) in zip(totals, plain, strict=True)]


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
    """Zero stays zero. The peak comes first, so that no square overflows or vanishes."""
    rows = tf.math.divide_no_nan(rows, tf.reduce_max(tf.abs(rows), axis=-1, keepdims=True))
    return tf.math.divide_no_nan(rows, tf.sqrt(tf.reduce_sum(rows * rows, -1, keepdims=True)))


def _product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """With no matmul, whose algorithm each GPU would choose for itself, and so round its way."""
    pairs = zip(tf.unstack(left), tf.unstack(right), strict=True)
    return functools.reduce(tf.add, (column[:, None] * row for column, row in pairs))


def _unit(own: _Own, tally: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(1.0 if own.factor is None else own.factor, tally)


def _matrices(parts: _Parts, own: _Own) -> list[tf.Tensor]:
    pairs = zip(parts, own.matrices, strict=True)
    return [tf.reshape(tf.cast(m, tf.float32), part[RESIDUAL].shape) for part, m in pairs]


def _join(tensors: Sequence[tf.types.experimental.TensorLike]) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors], 0)


def _cut(vector: tf.Tensor, shapes: Sequence[Sequence[int]]) -> list[tf.Tensor]:
    """Undoes `_join` for the start of the vector."""
    pieces = tf.split(vector, [*map(math.prod, shapes), -1])
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=False)]
