"""Runs the ops that `src/ops.cc` lists. Their headers say what each takes and gives."""

import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtape._compat.ops import Max, Min, Product, ReduceOp, Sum
from hvdtape._compat.placement import HOST
from hvdtape._native.library import load

BLOCK = 256
"""The number of values that share one scale."""
SLOTS = 4096
"""A slot pairs the op that starts a wave with the one that waits for it. Far fewer waves than this
are ever under way together."""
Encoding = Literal["exact", "fp16", "bf16", "int8"]
FORMATS = ("float32", "float64", "int32", "int64", "fp16", "bf16", "int8")
OPERATIONS = (Sum, Min, Max, Product)
TOKEN, TICKET = tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.int64)


class NativeOp(NamedTuple):
    """An op that can be added to a graph, or to an XLA program."""

    name: str
    settings: Sequence[int]
    inputs: Sequence[tf.Tensor] = ()
    results: Sequence[tf.TensorSpec] = ()
    in_place: Mapping[int, int] = types.MappingProxyType({})
    """The results that may overwrite an input, each with that input's index."""

    def run(self, token: tf.Tensor | int) -> list[tf.Tensor]:
        return run(self.name, token, self.settings, self.inputs, self.results)

    @classmethod
    def overwriting(
        cls, name: str, settings: Sequence[int], *first: tf.Tensor, tensors: Sequence[tf.Tensor]
    ) -> "NativeOp":
        """An op that takes `first` and then `tensors`, and returns new values of the latter."""
        results = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        in_place = {place: len(first) + place for place in range(len(tensors))}
        return cls(name, settings, [*first, *tensors], results, in_place)


def run(
    op: str,
    token: tf.Tensor | int,
    settings: Sequence[int],
    inputs: Sequence[tf.Tensor] = (),
    results: Sequence[tf.TensorSpec] = (),
) -> list[tf.Tensor]:
    """Returns a token, and then the results."""
    arguments = [tf.convert_to_tensor(token), tf.constant(np.asarray(settings, np.int64)), *inputs]
    specs = [TOKEN, *results]
    add_op = getattr(load().ops, f"hvdtape_{op.lower()}")
    return _shaped(add_op(arguments, [spec.dtype for spec in specs]), specs)


def run_on_device(
    op: str,
    token: tf.Tensor | int,
    settings: Sequence[int | tf.Tensor],
    inputs: Sequence[tf.Tensor] = (),
    results: Sequence[tf.TensorSpec] = (),
) -> list[tf.Tensor]:
    """As `run`, for an op of `src/nccl_ops.h`. Settings may also be int64 vectors on the host."""
    # Made with no control dependencies, since waiting for a GPU op would wait for its whole stream.
    with tf.control_dependencies(None), tf.device(HOST):
        token = tf.convert_to_tensor(token)
        parts = [
            part
            for varies, run in itertools.groupby(settings, tf.is_tensor)
            for part in (run if varies else [tf.constant(np.array([*run], np.int64))])
        ]
        words = tf.concat(parts, 0) if len(parts) > 1 else parts[0]
    add_op = getattr(load().ops, f"hvdtape_{op.lower()}")
    token, found = add_op(token, words, inputs, [spec.dtype for spec in results])
    return _shaped([token, *found], [TOKEN, *results])


def _shaped(tensors: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        for tensor, spec in zip(tensors, specs, strict=True):
            tensor.set_shape(spec.shape)
    return list(tensors)


class KernelOptions(NamedTuple):
    """The arithmetic of a reduction, whichever group of ranks runs it."""

    encoding: Encoding
    dtype: tf.DType
    op: ReduceOp = Sum
    divisor: int = 1
    salt: int = 0
    """Gives each rank, and each message of a call, its own rounding noise."""

    @property
    def format(self) -> int:
        return FORMATS.index(self.dtype.name if self.encoding == "exact" else self.encoding)

    def encoded_bytes(self, values: int | tf.Tensor) -> int | tf.Tensor:
        each, of_scale = divmod(int(load().functions.hvdtape_row_bytes(self.format)), BLOCK)
        return values * each + (values + BLOCK - 1) // BLOCK * of_scale

    def shard_bytes(self, sizes: Sequence[int], ranks: int) -> list[int]:
        """Returns the length of each rank's shard of tensors with so many values."""
        given, found = np.array(sizes, np.uint64), np.empty(ranks, np.uint64)
        measure = load().functions.hvdtape_shard_bytes
        measure(self.format, given.ctypes.data, len(given), found.ctypes.data, ranks)
        return list(map(int, found))

    def settings(self, ledger: int, group: int, slot: int = 0) -> list[int]:
        operation = OPERATIONS.index(self.op)
        return [ledger, group, self.format, operation, self.divisor, self.salt, slot]


def as_words(text: str) -> list[int]:
    """Packs text into int64 words, padded with spaces."""
    data = text.encode()
    return list(np.frombuffer(data + b" " * (-len(data) % 8), np.int64))
