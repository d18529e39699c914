"""The variables that stock Keras would have, as a view that holds none of their values."""

import contextlib
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Keyword, Variable
from hvdtape._training.sharded.whole_state import Whole


class ViewVariable(keras_compat.keras_variable_class()):  # type: ignore[misc]
    """A placeholder for one of stock Keras's variables. It reads as zero, and ignores assignments,
    until it is connected to this rank's state."""

    kept: Variable | None = None
    """This rank's real variable, if the state is not sharded."""
    hvdtape_whole: Whole | None = None
    """What it stands for, if the state is sharded."""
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
        if self.hvdtape_whole:
            return self.hvdtape_whole.require_gathered().read()
        return np.zeros(self.shape, tf.as_dtype(self.dtype).as_numpy_dtype)

    def assign(self, value: Keyword) -> None:
        if self.kept is not None:
            self.kept.assign(value)
        elif self.hvdtape_whole:
            array = np.asarray(value, tf.as_dtype(self.dtype).as_numpy_dtype)
            if array.shape != tuple(self.shape):
                raise ValueError(f"{self.path} has the shape {self.shape}, and got {array.shape}.")
            self.hvdtape_whole.assign(array)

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
