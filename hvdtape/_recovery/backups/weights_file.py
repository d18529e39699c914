"""Keras's `.weights.h5` in two steps: a copy in host memory now, and the file in any thread."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import keras
import numpy as np

from hvdtape._compat import fork, keras_compat, private, tf_compat
from hvdtape._compat.temporary import writing_temporary_file
from hvdtape._compat.types import Nest, Variable
from hvdtape._compat.variables import identity, is_variable, local_copies
from hvdtape._training.optimizers import own_variables
from hvdtape._training.sharded.spill import Spilled, as_bytes
from hvdtape._training.sharded.whole_state import whole_of

_SMALL_BYTES = 1 << 12


class Saved(NamedTuple):
    """What the weights file holds: `model`, and the `others` in a group that stock Keras
    ignores."""

    model: keras.Model
    others: Sequence[keras.Layer | keras.Optimizer] = ()

    @contextlib.contextmanager
    def joined(self) -> Iterator[keras.Model]:
        """Attaches the others to the model, since Keras saves whatever it finds in its
        attributes."""
        if self.others:
            vars(self.model)["hvdtape_others"] = list(self.others)
        try:
            yield self.model
        finally:
            vars(self.model).pop("hvdtape_others", None)

    def load(self, path: Path) -> None:
        with self.joined() as model:
            model.load_weights(path)


class WeightsFile:
    """Holds what `model.save_weights` would write, until it is written."""

    def __init__(
        self,
        saved: Saved,
        optimizers: Sequence[keras.Optimizer],
        written: "WeightsFile | None" = None,
    ) -> None:
        """It reuses the buffers of an earlier file that is `written`, as new pages cost more than a
        copy."""
        self._spare: dict[int, np.ndarray] = written.copies if written else {}
        self.copies: dict[int, np.ndarray] = {}
        """A copy of each variable that the file holds, by its identity."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(tf_compat.reading_local_copies())
            for optimizer in filter(keras_compat.is_saved_as_in_keras, optimizers):
                save = functools.partial(_hand_over_variables, optimizer)
                stack.enter_context(
                    private.replacing(optimizer, "Optimizer.save_own_variables", save)
                )
            self._groups = keras_compat.record_saved_values(
                stack.enter_context(saved.joined()), self._copy
            )
        holders = (m for m in (saved.model, *saved.others) if isinstance(m, keras.Layer))
        for owner in (
            *(layer for m in holders for layer in keras_compat.layers_of(m)),
            *optimizers,
        ):
            for variable in (
                () if keras_compat.is_saved_as_in_keras(owner) else own_variables(owner)
            ):
                self.copies.pop(identity(variable), None)

    def holds(self, variable: Variable) -> bool:
        """Whether loading the file restores this variable. It does not for LoRA's, which Keras
        merges."""
        return identity(variable) in self.copies

    def write(self, stream: IO[bytes]) -> None:
        """Writes the file from start to end. HDF5 must seek, which a bucket cannot. So HDF5 only
        lays out a temporary file, with holes for the large arrays, and those are filled while it is
        copied."""
        try:
            with tempfile.TemporaryFile() as layout:
                with writing_temporary_file():
                    holes = self._lay_out(layout)
                layout.seek(0)
                for offset, value in sorted(holes.items()):
                    stream.write(layout.read(offset - layout.tell()))
                    for block in (
                        value.blocks() if isinstance(value, Spilled) else [as_bytes(value)]
                    ):
                        stream.write(block)
                    layout.seek(offset + value.nbytes)
                stream.write(layout.read())
        finally:
            self._groups.clear()  # That closes the temporary file of a sharded state.

    def _lay_out(self, file: IO[bytes]) -> dict[int, np.ndarray | Spilled]:
        holes, unfilled = {}, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        unfilled.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        unfilled.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        with fork.holding_off(), h5py.File(file, "w") as store:
            for path, values in self._groups.items():
                group = store.create_group(f"{path}/vars")
                for name, value in values.items():
                    if value.nbytes > _SMALL_BYTES and value.dtype.kind in "fiuV":
                        dataset = group.create_dataset(
                            name, value.shape, value.dtype, dcpl=unfilled.copy()
                        )
                        holes[dataset.id.get_offset()] = value
                    else:
                        array = value.read() if isinstance(value, Spilled) else value
                        dataset = group.create_dataset(name, data=array)
                    if value.dtype.name == "bfloat16":
                        dataset.attrs["dtype"] = "bfloat16"
        file.flush()
        return holes

    def _copy(self, value: Nest) -> np.ndarray | Spilled:
        if whole := whole_of(value):
            return whole.require_gathered()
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


def _hand_over_variables(optimizer: keras.Optimizer, store: dict[str, Variable]) -> None:
    """Stores the variables themselves. Keras stores copies, which do not show where they are
    from."""
    for place, variable in enumerate(optimizer.variables):
        store[str(place)] = variable
