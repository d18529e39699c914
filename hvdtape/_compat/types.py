"""Names for the kinds of value that pass between the layers."""

from typing import Any, Protocol, TypeAlias

import keras
import tensorflow as tf

Variable: TypeAlias = keras.Variable | tf.Variable
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
Nest: TypeAlias = Any
"""A user's own structure of lists, tuples and dicts, as `tf.nest` walks it."""
Json: TypeAlias = Any
"""What `json.loads` returns."""
Keyword: TypeAlias = Any
"""An argument that is passed on, to a function that has its type and checks it."""


class RankSet(Protocol):
    """The part of a `ProcessSet` that the lower folders use."""

    process_set_id: int | None
    ranks: list[int] | None
