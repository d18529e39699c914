"""Keras's `.weights.h5` in two steps: a copy in host memory now, and the file in any thread."""

import contextlib
import functools
from collections.abc import Sequence
from typing import IO

import h5py
import keras
import numpy as np

from hvdtape._base import compat, fork
from hvdtape._base.types import Nest, Variable
from hvdtape._base.variables import identity, is_variable, local_copies
from hvdtape._training.sharded.stock_view import Spilled, ViewVariable


class WeightsFile:
    """Holds what `model.save_weights` would write."""

    def __init__(
        self,
        model: keras.Model,
        optimizers: Sequence[keras.Optimizer],
        written: "WeightsFile | None" = None,
    ) -> None:
        """It takes over the memory of one that is `written`. New pages cost more than the copy."""
        self._spare: dict[int, np.ndarray] = written.copies if written else {}
        self.copies: dict[int, np.ndarray] = {}
        """Of the variables that it holds, by their identity."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(compat.reading_local_copies())
            for optimizer in filter(_is_saved_as_in_keras, optimizers):
                save = functools.partial(_hand_over_variables, optimizer)
                stack.enter_context(
                    compat.replacing(optimizer, "Optimizer.save_own_variables", save)
                )
            self._groups = compat.record_saved_values(model, self._copy)
        for owner in (*compat.layers_of(model), *optimizers):
            for variable in () if _is_saved_as_in_keras(owner) else owner.variables:
                self.copies.pop(identity(variable), None)

    def holds(self, variable: Variable) -> bool:
        """Whether loading the file gives it its value back. Keras merges LoRA's matrices."""
        return identity(variable) in self.copies

    def write(self, file: IO[bytes]) -> None:
        with contextlib.ExitStack() as stack:
            with fork.holding_off():
                store = h5py.File(file, "w")
            stack.callback(_close, store)
            for path, values in self._groups.items():
                with fork.holding_off():
                    group = store.create_group(f"{path}/vars")
                for name, value in values.items():
                    with fork.holding_off():
                        array = value.read() if isinstance(value, Spilled) else value
                        dataset = group.create_dataset(name, data=array)
                        if value.dtype.name == "bfloat16":
                            dataset.attrs["dtype"] = "bfloat16"

    def _copy(self, value: Nest) -> np.ndarray | Spilled:
        if isinstance(value, ViewVariable) and value.spilled:
            return value.spilled
        if not is_variable(value):
            return np.array(keras.ops.convert_to_numpy(value))
        if identity(value) not in self.copies:
            view = np.asarray(local_copies(value)[0].read_value())
            copy = self._spare.pop(identity(value), None)
            if copy is None or (copy.shape, copy.dtype) != (view.shape, view.dtype):
                copy = np.empty_like(view)
            np.copyto(copy, view)
            self.copies[identity(value)] = copy
        return self.copies[identity(value)]


def _close(store: h5py.File) -> None:
    with fork.holding_off():
        store.close()


def _is_saved_as_in_keras(owner: keras.Layer | keras.Optimizer) -> bool:
    methods = (owner.save_own_variables, owner.load_own_variables)
    return all(getattr(method, "__module__", "").startswith("keras.") for method in methods)


def _hand_over_variables(optimizer: keras.Optimizer, store: dict[str, Variable]) -> None:
    """Keras hands over copies, which do not show whose they are."""
    for place, variable in enumerate(optimizer.variables):
        store[str(place)] = variable
