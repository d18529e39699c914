"""The variables that stock Keras would have, as a view that holds none of their values."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.temporary import writing_temporary_file
from hvdtape._compat.types import Keyword, Variable

ONLY_A_PART = (
    "This rank holds only a part of the optimizer's state, because of shard_optimizer_state=True. "
    "To read or save it, have all ranks enter `with hvd.gathered_state(optimizer):`. To reset a "
    "variable, assign it keras.ops.zeros(variable.shape) on every rank."
)


class Spill:
    """Arrays in a temporary file, so that they take no memory."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, array: np.ndarray) -> "Spilled":
        offset = self.file.seek(0, os.SEEK_END)
        left = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        with writing_temporary_file():
            while left:
                left = left[self.file.write(left) :]
        return Spilled(self, offset, array.shape, array.dtype)


class Spilled(NamedTuple):
    spill: Spill
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        count = int(np.prod(self.shape)) * self.dtype.itemsize
        if not count:
            return np.zeros(self.shape, self.dtype)
        mapped = np.memmap(self.spill.file, np.uint8, "r", self.offset, (count,))
        return np.asarray(mapped).view(self.dtype).reshape(self.shape)


class ViewVariable(keras_compat.keras_variable_class()):  # type: ignore[misc]
    """A placeholder for one of stock Keras's variables. It reads as zero, and ignores assignments,
    until it is connected to this rank's state."""

    kept: Variable | None = None
    """This rank's real variable, if the state is not sharded."""
    take: Callable[[np.ndarray], None] | None = None
    """If it is sharded, the function that assigns this rank's part from the whole value."""
    spilled: Spilled | None = None
    whole_shape: tf.TensorShape
    stock_path: str

    @classmethod
    def make_of(cls, variable: Variable, shape: Sequence[int], path: str) -> None:
        """Turns a variable into a view in place, because the optimizer holds it in lists of its
        own."""
        private.replace(variable, "Variable._value", None)
        variable.__class__ = cls
        variable.whole_shape, variable.stock_path = tf.TensorShape(shape), path

    @property
    def path(self) -> str:
        return self.stock_path if self.kept is None else str(self.kept.path)

    @property
    def shape(self) -> tf.TensorShape:
        return self.whole_shape

    @property
    def value(self) -> tf.Variable:
        if self.kept is not None:
            return self.kept.value
        return tf_compat.plain_variable(self.numpy(), HOST)

    def numpy(self) -> np.ndarray:
        if self.kept is not None:
            return np.asarray(self.kept.numpy())
        if self.spilled:
            return self.spilled.read()
        if self.take:
            raise RuntimeError(ONLY_A_PART)
        return np.zeros(self.shape, tf.as_dtype(self.dtype).as_numpy_dtype)

    def assign(self, value: Keyword) -> None:
        if self.kept is not None:
            self.kept.assign(value)
        elif self.take:
            array = np.asarray(value, tf.as_dtype(self.dtype).as_numpy_dtype)
            if array.shape != tuple(self.shape):
                raise ValueError(f"{self.path} has the shape {self.shape}, and got {array.shape}.")
            self.take(array)

    def _serialize_to_tensors(self) -> dict[str, object]:
        """Returns a lazy entry, because a restore calls this too, when there is no value to
        read."""
        return keras_compat.checkpoint_entry(lambda: self.value.read_value(), self.dtype)

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        self.assign(*tensors.values())


def stock_view(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> keras.Optimizer:
    """Returns a copy of the optimizer that is built for the whole variables, but allocates
    nothing."""
    view = keras_compat.unbuilt_copy(optimizer)

    def add_variable(
        shape: Sequence[int],
        initializer: object = None,
        dtype: str | None = None,
        name: str | None = None,
        **_: object,
    ) -> Variable:
        variable = type(view).add_variable(view, (), dtype=dtype, name=name)
        with keras.name_scope(optimizer.name, caller=optimizer):
            path = keras.Variable(0, name=variable.name).path
        ViewVariable.make_of(variable, shape, path)
        return variable

    with contextlib.ExitStack() as stack:
        stack.enter_context(private.replacing(view, "Optimizer.add_variable", add_variable))
        stack.enter_context(private.replacing(view, "Optimizer.assign", lambda *_: None))
        view.build(list(variables))
    view.built = True
    for variable in view.variables:
        ViewVariable.make_of(variable, variable.shape, variable.path)
    return view
