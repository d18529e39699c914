"""Reduces the gradients of a set of variables. The tape and the hook both end up here."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from hvdtape import _compat
from hvdtape._compression import Compression
from hvdtape._ops import Average, Max, Sum
from hvdtape._reduction import finite
from hvdtape._reduction.adjoint import with_adjoint
from hvdtape._reduction.dense import reduce_dense, weigh
from hvdtape._reduction.options import Options
from hvdtape._reduction.sparse import reduce_sparse
from hvdtape._runtime import world
from hvdtape._runtime.calls import Call
from hvdtape._runtime.groups import Group, ProcessGroup, ReplicaGroup, replica_context
from hvdtape._runtime.wire import Wire
from hvdtape._variables import is_overwritten, label

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


class Slot(NamedTuple):
    """What the reducer needs to know of a variable."""

    shape: tuple[int | None, ...]
    dtype: str
    overwritten: bool

    @classmethod
    def of(cls, variable: Any) -> "Slot":
        dtype = variable.dtype
        return cls(
            tuple(variable.shape),
            dtype if isinstance(dtype, str) else dtype.name,
            is_overwritten(variable),
        )


def reduce_gradients(
    gradients: Sequence[Gradient],
    variables: Sequence[Any],
    options: Options,
    weight: tf.Tensor | None = None,
) -> list[Gradient]:
    """Returns the gradients reduced over all replicas and ranks, after scaling by `weight`."""
    gradients = [_normalize(gradient, options.sparse_as_dense) for gradient in gradients]
    groups = world.groups()
    if not groups:
        return [scale(gradient, weight) for gradient in gradients]
    if not gradients:
        return []
    finite.watch(variables)
    slots = tuple(Slot.of(variable) for variable in variables)
    labels = tuple(label(variable) for variable in variables)

    def reduce(local: list[Gradient], weight: tf.Tensor | None) -> list[Gradient]:
        for group in groups:
            # With several groups only the last crosses hosts, so only it is compressed.
            reduction = _Reduction(group, group is groups[-1], slots, options, labels)
            local, weight = reduction.run(local, weight), None
        return local

    if _compat.a_tape_is_recording():  # The reduction is its own adjoint.
        adjoint = functools.partial(reduce, weight=weight)
        return with_adjoint(lambda: adjoint(gradients), gradients, adjoint)
    return reduce(gradients, weight)


def scale(gradient: Gradient, weight: tf.Tensor | None) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = weigh(gradient.values, weight)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else weigh(gradient, weight)


def densify(slices: tf.IndexedSlices) -> tf.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TensorFlow warns of the memory; here it is intended.
        return tf.convert_to_tensor(slices)


def _normalize(gradient: Any, sparse_as_dense: bool) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return densify(gradient) if sparse_as_dense else gradient
    if gradient is None or isinstance(gradient, tf.Tensor):
        return gradient
    return tf.convert_to_tensor(gradient)


def _kinds(gradients: Sequence[Gradient]) -> str:
    return "".join(
        "n" if g is None else "s" if isinstance(g, tf.IndexedSlices) else "d" for g in gradients
    )


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """The reduction of one set of variables over one group. Equal ones share their trace."""

    group: Group
    is_last: bool
    slots: tuple[Slot, ...]
    options: Options
    labels: tuple[str, ...] = dataclasses.field(compare=False)

    def run(self, gradients: list[Gradient], weight: tf.Tensor | None) -> list[Gradient]:
        eager = tf.executing_eagerly() and isinstance(self.group, ProcessGroup)
        if not eager or replica_context():
            return self.emit(gradients, weight)
        gradients = self._fill_missing(gradients)
        with tf.profiler.experimental.Trace("hvdtape_gradients"):
            return self._run_traced(gradients, weight)

    def call(self, kinds: str) -> Call:
        return _call(self.slots, self.options, kinds, self.labels)

    def emit(self, gradients: list[Gradient], weight: tf.Tensor | None) -> list[Gradient]:
        call = self.call(_kinds(gradients))
        inputs = (weight, gradients)
        return list(self.group.run(call, self._send, inputs, reductions=int(self.is_last)))

    def _send(self, wire: Wire, inputs: Any) -> list[Gradient]:
        weight, gradients = inputs
        op = self.options.op or (Sum if isinstance(self.group, ReplicaGroup) else Average)
        divisor = wire.size if op is Average else 1
        compression = self.options.compression if self.is_last else Compression.none
        dense = [i for i, gradient in enumerate(gradients) if isinstance(gradient, tf.Tensor)]
        totals = reduce_dense(
            wire,
            [self._shaped(gradients[i], i) for i in dense],
            [Max if self.slots[i].overwritten else Sum for i in dense],
            compression=compression,
            divisor=divisor,
            bucket_bytes=self.options.bucket_bytes,
            weight=weight,
        )
        results = dict(zip(dense, totals, strict=True))
        for i, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                shape = self.slots[i].shape
                values = tf.ensure_shape(gradient.values, (None, *shape[1:]))
                whole = gradient.dense_shape if None in shape else tf.constant(shape)
                slices = tf.IndexedSlices(values, gradient.indices, whole)
                results[i] = reduce_sparse(wire, slices, compression, divisor, weight)
        return [results.get(i) for i in range(len(gradients))]

    def _shaped(self, gradient: tf.Tensor, index: int) -> tf.Tensor:
        """The header describes the variable, so the gradient must really be like it."""
        slot = self.slots[index]
        if not gradient.shape.is_compatible_with(slot.shape):
            raise ValueError(
                f"The gradient of {self.labels[index]!r} has shape {gradient.shape}, but the "
                f"variable has {slot.shape}. Pass gradients and variables in the same order."
            )
        if not gradient.shape.is_fully_defined():
            gradient = tf.ensure_shape(gradient, slot.shape)
        return gradient if gradient.dtype.name == slot.dtype else tf.cast(gradient, slot.dtype)

    def _fill_missing(self, gradients: list[Gradient]) -> list[Gradient]:
        """Eager ranks can adapt to each other: a gradient that only some have is zero here."""
        own = _kinds(gradients)
        kinds = [k.decode() for k in self.group.exchange(self.call(""), own.encode())]
        if set(kinds) == {own}:
            return gradients
        filled = list(gradients)
        for i, (slot, found) in enumerate(zip(self.slots, zip(*kinds, strict=True), strict=True)):
            if "d" in found and own[i] != "d":
                filled[i] = densify(filled[i]) if own[i] == "s" else tf.zeros(*slot[:2])
            elif "s" in found and own[i] == "n":
                values = tf.zeros((0, *slot.shape[1:]), slot.dtype)
                filled[i] = tf.IndexedSlices(
                    values, tf.zeros([0], tf.int32), tf.constant(slot.shape)
                )
        return filled

    def _run_traced(self, gradients: list[Gradient], weight: tf.Tensor | None) -> list[Gradient]:
        kinds = _kinds(gradients)
        flat = [] if weight is None else [tf.cast(weight, tf.float32)]
        for i, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                values = tf.cast(gradient.values, self.slots[i].dtype)
                flat += [values, tf.cast(gradient.indices, tf.int64)]
            elif gradient is not None:
                flat.append(self._shaped(gradient, i))
        return list(_trace(self, kinds, weight is not None)(*flat))


@functools.lru_cache(maxsize=256)
def _call(slots: tuple[Slot, ...], options: Options, kinds: str, labels: tuple[str, ...]) -> Call:
    tensors = tuple(f"{s.dtype}{list(s.shape)}{' overwritten' * s.overwritten}" for s in slots)
    return Call("gradients", options.settings(), tensors, kinds, labels)


@functools.lru_cache(maxsize=64)
def _trace(reduction: _Reduction, kinds: str, weighted: bool) -> Any:
    """The reduction as one graph, because packing op by op would be slow."""
    specs = [tf.TensorSpec([], tf.float32)] if weighted else []
    for slot, kind in zip(reduction.slots, kinds, strict=True):
        if kind == "d":
            specs.append(tf.TensorSpec(slot.shape, slot.dtype))
        elif kind == "s":
            specs += [
                tf.TensorSpec((None, *slot.shape[1:]), slot.dtype),
                tf.TensorSpec([None], tf.int64),
            ]

    def reduce(*flat: tf.Tensor) -> list[Gradient]:
        take = iter(flat).__next__
        weight = take() if weighted else None
        gradients = [
            take() if kind == "d" else tf.IndexedSlices(take(), take()) if kind == "s" else None
            for kind in kinds
        ]
        return reduction.emit(gradients, weight)

    return tf.function(reduce, autograph=False).get_concrete_function(*specs)
