"""Has `validation_split` hold out the rows that it would in one process."""

import math

import keras

from hvdtape._compat.types import Keyword, Nest
from hvdtape._data.parts import row_count, rows_of
from hvdtape._data.strided import is_strided
from hvdtape._fit.state import ModelState

_ARRAYS = ("x", "y", "sample_weight")


def split_for_validation(arguments: dict[str, Keyword], state: ModelState) -> dict[str, Keyword]:
    """Splits the whole data once, since Keras would round on each rank. All ranks call this
    together, and get the arguments of `fit` that change."""
    fraction = arguments.get("validation_split")
    if not fraction or arguments.get("validation_data") is not None:
        return {}
    arrays = tuple(arguments.get(name) for name in _ARRAYS)
    own = {row_count(array) for array in keras.tree.flatten(arrays) if array is not None}
    rows = state.exchange("validation_split", own.pop() if len(own) == 1 else None)
    # Either Keras will refuse it, or the data is not from `shard`.
    if None in rows or not is_strided(rows):
        return {}
    first = math.floor(sum(rows) * (1.0 - fraction))
    if not 0 < first < sum(rows):
        raise ValueError(
            f"validation_split={fraction} leaves none of the {sum(rows)} samples for training, or "
            "none for validation. Pass more data, or another fraction."
        )
    own_first = len(range(state.rank, first, len(rows)))

    def take(chosen: slice) -> Nest:
        return keras.tree.map_structure(lambda a: a if a is None else rows_of(a, chosen), arrays)

    return dict(
        zip(_ARRAYS, take(slice(own_first)), strict=True),
        validation_data=take(slice(own_first, None)),
        validation_split=0.0,
    )
