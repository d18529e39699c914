"""Takes a few rows of the ranks' data, without moving its place."""

import itertools
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._compat.types import Nest
from hvdtape._data.batches import has_rows, sample_count
from hvdtape._data.parts import rows_of
from hvdtape._ops.collectives.nests import gather_nests

ROWS = (2, 3)
"""The rows for the first two ranks or replicas. The others take part as if their data had ended."""
_SHUFFLES = ("ShuffleDatasetV3", "RandomDatasetV2")


class SplitBatch(NamedTuple):
    first: Nest
    second: Nest

    @property
    def counts(self) -> list[int]:
        return list(map(sample_count, self))

    @property
    def whole(self) -> Nest:
        counts = self.counts

        def join(first: Nest, second: Nest) -> Nest:
            if not (has_rows(first, counts[0]) and has_rows(second, counts[1])):
                return first
            if isinstance(first, tf.SparseTensor):
                return tf.sparse.concat(0, [first, second])
            return tf.concat([first, second], 0)

        return tf.nest.map_structure(join, self.first, self.second)

    @property
    def backwards(self) -> Nest:
        return take(self.whole, range(sum(self.counts))[::-1])

    def evenly(self) -> "SplitBatch":
        return SplitBatch(self.first, take(self.second, range(self.counts[0])))

    def regrouped(self) -> "SplitBatch":
        """Returns parts of the same sizes, in which every other row comes from the other part."""
        order = [*range(0, sum(self.counts), 2), *range(1, sum(self.counts), 2)]
        return SplitBatch(
            take(self.whole, order[: self.counts[0]]), take(self.whole, order[self.counts[0] :])
        )


def take(batch: Nest, rows: Sequence[int]) -> Nest:
    """Takes rows, and wraps around if the batch is too short. An input with no batch axis stays
    whole."""
    places = np.mod(rows, count := sample_count(batch))

    def gather(part: Nest) -> Nest:
        if isinstance(part, tf.SparseTensor):
            return tf.sparse.concat(0, [rows_of(part, slice(p, p + 1)) for p in places.tolist()])
        return tf.gather(part, places)

    return tf.nest.map_structure(lambda t: gather(t) if has_rows(t, count) else t, batch)


def agree_on_parts(
    workers: Communicator, batches: Sequence[Nest], rows: Sequence[int] | None = ROWS
) -> SplitBatch | None:
    """Gives all ranks the same two parts, taken from their `batches`, or None if none has a row.

    With `rows=None`, the parts are whole batches.
    """
    own = [batch for batch in batches if batch is not None and sample_count(batch)][: len(ROWS)]
    counts = workers.exchange_json("verify", list(map(sample_count, own)))
    givers = [rank for rank, found in enumerate(counts) if found][: len(ROWS)]
    if not givers:
        return None
    first, second = rows or [counts[givers[0]][0]] * 2
    offer = [take(batch, range(first + second)) for batch in own if workers.rank in givers]
    offers = list(itertools.chain(*gather_nests(workers, "verify", offer)))[: len(ROWS)]
    shapes = [[getattr(part, "shape", None) for part in tf.nest.flatten(found)] for found in offers]
    other = offers[-1] if shapes[0] == shapes[-1] else offers[0]  # Ranks may pad differently.
    return SplitBatch(take(offers[0], range(first)), take(other, range(first, first + second)))


def first_batch(
    x: Nest, y: Nest, sample_weight: Nest, class_weight: Mapping[int, float] | None
) -> Nest:
    """Returns the first batch as `fit` would hand it to a step, or None if there is none."""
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
    """Copies a dataset, since reading the original would advance its shuffles by an epoch."""
    variant = tf.data.experimental.to_variant(dataset)
    serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    seeds = {node.input[-1] for node in graph.node if node.op in _SHUFFLES}
    for node in (node for node in graph.node if node.name in seeds):
        node.op = "DummySeedGenerator"
        node.ClearField("attr")
    copy = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(copy, dataset.element_spec)
