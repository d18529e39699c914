"""What a user has done to a dataset of `shard_files`, in a form that can be done again.

A pass is a function of its number and the rank, shuffles included. So the stages can also run on
the records' numbers, which shows which records another rank has trained on.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from hvdtape._compat import private
from hvdtape._compat.types import Json
from hvdtape._data.deal import END

Dataset: TypeAlias = tf.data.Dataset
Reading = Callable[[tf.Tensor, bool], Dataset]
"""Returns a pass's records by its number or, if the flag is set, the rest of an interrupted
pass."""


class Stage(NamedTuple):
    kind: Literal["map", "batch", "shuffle", "repeat", "cache", "other"]
    """"map" stands for any stage that keeps the elements and their order."""
    values: Sequence[Json] = ()
    apply: Callable[[Dataset], Dataset] | None = None
    """The function that applies the stage. It is None if `kind` and `values` describe it fully."""


def compose(
    read: Reading, stages: Sequence[Stage], rank: int, number: int | tf.Tensor, is_rest: bool
) -> Dataset:
    number = tf.cast(number, tf.int64)
    if not stages:
        return read(number, is_rest)
    *earlier, last = stages
    if last.kind == "repeat":
        (count,) = last.values
        if is_rest:
            later = compose(read, stages, rank, number + 1, False)
            return compose(read, earlier, rank, number, True).concatenate(later)

        @tf.autograph.experimental.do_not_convert
        def one_pass(number: tf.Tensor) -> Dataset:
            return compose(read, earlier, rank, number, False)

        numbers = (number, END) if count is None else (number * count, (number + 1) * count)
        return Dataset.range(*numbers).flat_map(one_pass)
    # A cache holds the first pass, and must never be filled from a partial one.
    if last.kind == "cache":
        if last.apply and not is_rest:
            return last.apply(None)
        return compose(read, earlier, rank, number if is_rest else 0, is_rest)
    dataset = compose(read, earlier, rank, number, is_rest)
    if last.kind == "shuffle":
        buffer_size, seed, reshuffles = last.values
        result = _shuffle(dataset, buffer_size, seed, number * int(reshuffles) * 2**20 + rank + 1)
    else:
        result = last.apply(dataset) if last.apply else dataset.batch(*last.values)
    result.hvdtape_made_from = (dataset, last)  # This keeps their Python callbacks alive.
    return result


def outline(stages: Sequence[Stage]) -> list[Json] | None:
    """Returns the stages that move records, or None if others affect which batch a record is in."""
    kinds = [stage.kind for stage in stages]
    counts = [stage.values[0] for stage in stages if stage.kind == "repeat"]
    if "other" in kinds or kinds.count("batch") != 1 or counts not in ([], [None]):
        return None
    if counts and "cache" in kinds[kinds.index("repeat") :]:
        return None
    return [[stage.kind, list(stage.values)] for stage in stages if stage.kind != "map"]


def _shuffle(dataset: Dataset, buffer_size: int, seed: int, second_seed: tf.Tensor) -> Dataset:
    """Shuffles by these seeds alone. `Dataset.shuffle` adds the global seed, which others cannot
    know."""
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=second_seed,
        reshuffle_each_iteration=False,
        **private.get(dataset, "Dataset._flat_structure"),
    )
    return tf.data.experimental.from_variant(shuffled, dataset.element_spec)
