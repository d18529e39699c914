"""Has Keras's files hold whole tables, which are written and read a span at a time."""

import functools
import tempfile
import zipfile
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path

import keras
import numpy as np

from hvdtape._compat import heap, keras_compat, private
from hvdtape._compat.types import Keyword, Variable
from hvdtape._compat.variables import VariableSet
from hvdtape._training import saving
from hvdtape._training.embedding.table import WholeRows
from hvdtape._training.sharded.whole_state import require_gathered, whole_of, wholes_of

Store = MutableMapping[str, Keyword]
_PREPARED = "hvdtape_saves_tables"


def stream_variables(owner: keras.Layer | keras.Optimizer) -> None:
    """Replaces the methods by which Keras saves and loads the owner's variables, since those hold
    each one whole in memory."""
    if not keras_compat.is_saved_as_in_keras(owner):
        return

    @functools.wraps(owner.save_own_variables)
    def save(store: Store) -> None:
        for place, variable in enumerate(owner.variables):
            _write(store, str(place), variable)

    @functools.wraps(stock_load := owner.load_own_variables)
    def load(store: Store) -> None:
        if len(store.keys()) != len(owner.variables):
            stock_load(store)  # It warns or raises.
            return
        for place, variable in enumerate(owner.variables):
            is_table = isinstance(whole_of(variable), WholeRows)
            variable.assign(_dataset(store, str(place)) if is_table else store[str(place)])

    private.replace(owner, "Layer.save_own_variables", save)
    private.replace(owner, "Layer.load_own_variables", load)


def models_with(variables: Sequence[Variable]) -> list[keras.Model]:
    wanted, models = VariableSet(variables), heap.instances_of(keras.Model)
    whole = filter(keras_compat.is_constructed, models)
    return [model for model in whole if any(weight in wanted for weight in model.weights)]


def prepare_saves(model: keras.Model) -> None:
    if _PREPARED not in vars(model):
        vars(model)[_PREPARED] = True
        stock = private.get(model, "Model.save")
        private.replace(model, "Model.save", functools.partial(_save_by_folder, stock))
        saving.guard(model, lambda: require_gathered(wholes_of(model.weights)), "Model.export")


def _write(store: Store, name: str, variable: Variable) -> None:
    whole = whole_of(variable)
    spilled = whole and whole.require_gathered()
    if not (whole and spilled) or (group := keras_compat.hdf5_group(store)) is None:
        store[name] = variable
        return
    dataset = group.create_dataset(name, whole.shape, whole.dtype)
    if whole.dtype.name == "bfloat16":
        dataset.attrs["dtype"] = "bfloat16"
    for span in whole.spans:
        dataset[span] = spilled.read()[span]


def _dataset(store: Store, name: str) -> np.ndarray:
    """Returns a dataset that is not yet read. One that is not plain is left to Keras, which refuses
    links to other files."""
    group = keras_compat.hdf5_group(store)
    if group is None or type(group.get(name, getlink=True)).__name__ != "HardLink":
        return store[name]
    dataset = group[name]
    is_plain = not (dataset.external or dataset.is_virtual or "dtype" in dataset.attrs)
    return dataset if is_plain else store[name]


def _save_by_folder(
    stock: Callable[..., None], filepath: str | Path, overwrite: bool = True, **options: Keyword
) -> None:
    """Keras would make the archive's weights file in memory. Its folder has the same files."""
    path = Path(filepath)
    if path.suffix != ".keras" or options or not (overwrite and path.parent.is_dir()):
        stock(filepath, overwrite, **options)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        stock(folder := Path(scratch, "model"), zipped=False)
        with zipfile.ZipFile(path, "w") as archive:
            for member in sorted(folder.rglob("*")):
                if member.is_file():
                    archive.write(member, member.relative_to(folder))
