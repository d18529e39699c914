"""The Keras variable that holds a rank's rows, of a table or of an optimizer's state for it."""

import inspect
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from hvdtape._compat import keras_compat, private
from hvdtape._compat.types import Keyword, Variable
from hvdtape._ops.reduction import trial
from hvdtape._training.embedding.table import Table, WholeRows


class ShardShape(tf.TensorShape):
    """An optimizer makes its state from a variable's shape, which so has to name the table."""

    table: Table


class RowsVariable(keras_compat.keras_variable_class()):  # type: ignore[misc]
    """It shows this rank's rows, or the whole table while that is gathered. It takes either."""

    hvdtape_shard: tf.Variable
    hvdtape_whole: WholeRows
    table: Table

    @classmethod
    def make_of(cls, variable: Variable, table: Table) -> Variable:
        """Converts a variable in place, because its owner holds it in lists of its own."""
        shard = variable.value
        variable.__class__, shard.hvdtape_rows = cls, variable
        vars(variable).update(table=table, hvdtape_shard=shard)
        vars(variable).update(hvdtape_whole=WholeRows(table, shard))
        return variable

    @property
    def shape(self) -> tf.TensorShape:
        if self.hvdtape_whole.spilled:
            return tf.TensorShape(self.hvdtape_whole.shape)
        shape = ShardShape(self.table.shard_shape)
        shape.table = self.table
        return shape

    @property
    def value(self) -> tf.Variable:
        return self.hvdtape_whole.as_variable() if self.hvdtape_whole.spilled else super().value

    def numpy(self) -> np.ndarray:
        spilled = self.hvdtape_whole.spilled
        return spilled.read() if spilled else super().numpy()

    def assign(self, value: Keyword) -> None:
        whole = self.hvdtape_whole
        if trial.current:  # It could not be undone without a copy.
            return
        if not tf.executing_eagerly():
            super().assign(value)
        elif (shape := tuple(np.shape(value))) == whole.shape:
            whole.assign(value if hasattr(value, "shape") else np.asarray(value))
        elif shape == self.table.shard_shape:
            super().assign(value)
            whole.assigned = -1
        else:
            raise ValueError(
                f"The table of {self.table.name!r} has the shape {whole.shape}, and got {shape}."
            )

    def _serialize_to_tensors(self) -> dict[str, object]:
        """Outside `gathered_state` the entry is lazy, because a restore calls this too."""
        whole = self.hvdtape_whole
        if whole.spilled:
            return private.get(super(), "Variable._serialize_to_tensors")()
        return keras_compat.checkpoint_entry(lambda: whole.as_variable().read_value(), self.dtype)

    def _restore_from_tensors(self, tensors: dict[str, tf.Tensor]) -> None:
        self.assign(*tensors.values())


class TableVariable(RowsVariable):
    """The table's own rows. It reports each optimizer that is built for it.

    An optimizer needs no hook to train a table, and nothing links a variable to its optimizers. But
    each reads `value` as it is built, so they can be found among the callers.
    """

    on_optimizer: Callable[[keras.Optimizer], None]

    @property
    def value(self) -> tf.Variable:
        frame = inspect.currentframe()
        frame = frame and frame.f_back
        if frame and _is_new_optimizer(frame.f_locals.get("self")):
            while frame:
                if _is_new_optimizer(caller := frame.f_locals.get("self")):
                    vars(caller)[keras_compat.KNOWS_TABLES] = True
                    self.on_optimizer(caller)
                frame = frame.f_back
        return super().value


def _is_new_optimizer(caller: object) -> bool:
    return isinstance(caller, keras.Optimizer) and keras_compat.KNOWS_TABLES not in vars(caller)
