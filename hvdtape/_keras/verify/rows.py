"""Takes a few rows of the ranks' data, without moving its place."""

import types
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtape._base.types import Nest
from hvdtape._communicator.processes import ProcessCommunicator
from hvdtape._keras.fit.batches import sample_count
from hvdtape._public.arguments import Among
from hvdtape._public.objects import allgather_object

ROWS = (2, 3)
"""For the first two ranks. The others take part as ranks whose data has ended."""
_SHUFFLES = ("ShuffleDatasetV3", "RandomDatasetV2")


class Parts(NamedTuple):
    first: Nest
    second: Nest

    @property
    def counts(self) -> list[int]:
        return list(map(sample_count, self))

    @property
    def whole(self) -> Nest:
        return tf.nest.map_structure(_joined, self.first, self.second)

    def evenly(self) -> "Parts":
        return Parts(self.first, take(self.second, list(range(self.counts[0]))))


def take(batch: Nest, rows: list[int]) -> Nest:
    """Goes round, if the batch is too short."""
    places = np.mod(rows, sample_count(batch))
    return tf.nest.map_structure(lambda t: tf.gather(t, places) if _has_rows(t) else t, batch)


def agree_on_parts(processes: ProcessCommunicator, process_set: Among, own: Nest) -> Parts | None:
    """Collective. `own` is a batch, or None. The result is None if no rank has a row."""
    counts = processes.exchange_json("verify", 0 if own is None else sample_count(own))
    givers = [rank for rank, count in enumerate(counts) if count][: len(ROWS)]
    offer = take(own, list(range(sum(ROWS)))) if processes.rank in givers else None
    offers = [
        found for found in allgather_object(offer, process_set=process_set) if found is not None
    ]
    if not offers:
        return None
    shapes = [[getattr(part, "shape", None) for part in tf.nest.flatten(found)] for found in offers]
    second = offers[-1] if shapes[0] == shapes[-1] else offers[0]  # Ranks may pad differently.
    return Parts(
        take(offers[0], list(range(ROWS[0]))), take(second, list(range(ROWS[0], sum(ROWS))))
    )


def first_batch(
    x: Nest, y: Nest, sample_weight: Nest, class_weight: Mapping[int, float] | None
) -> Nest:
    """As `fit` would hand it to a step, or None if there is none."""
    if isinstance(x, types.GeneratorType):
        raise TypeError(
            "hvd.verify would use up a batch of this generator. Pass one batch's arrays."
        )
    if isinstance(x, tf.data.Dataset):
        batch = next(iter(_with_own_seeds(x)), None)
    elif isinstance(x, keras.utils.PyDataset):
        batch = None if x.num_batches == 0 else tf.nest.map_structure(_as_tensor, x[0])
    else:
        arrays = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        batch = tf.nest.map_structure(_as_tensor, arrays)
    if batch is None or not class_weight:
        return batch
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    labels = np.argmax(y, -1) if len(y.shape) > 1 and y.shape[-1] > 1 else np.ravel(y).round()
    return x, y, tf.constant([class_weight.get(int(label), 1.0) for label in labels], tf.float32)


def _as_tensor(array: Nest) -> Nest:
    if array is None:
        return None
    rows = array[: sum(ROWS)]
    rows = rows if tf.is_tensor(rows) else tf.convert_to_tensor(np.asarray(rows))
    return tf.cast(rows, keras.config.floatx()) if rows.dtype.is_floating else rows


def _with_own_seeds(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A copy. Each pass over the dataset itself would move its shuffles on by an epoch."""
    variant = tf.data.experimental.to_variant(dataset)
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    seeds = {node.input[-1] for node in graph.node if node.op in _SHUFFLES}
    for node in (node for node in graph.node if node.name in seeds):
        node.op = "DummySeedGenerator"
        node.ClearField("attr")
    copy = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(copy, dataset.element_spec)


def _has_rows(part: Nest) -> bool:
    return len(getattr(part, "shape", ())) > 0


def _joined(first: Nest, second: Nest) -> Nest:
    return tf.concat([first, second], 0) if _has_rows(first) else first
