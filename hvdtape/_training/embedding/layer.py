"""The public layer. It is a stock `Embedding`, with a few methods set on the instance."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.job import current
from hvdtape._compat import keras_compat, private, tf_compat
from hvdtape._compat.placement import HOST, outside_xla_if_split, will_be_split
from hvdtape._compat.types import Keyword, Nest, Variable
from hvdtape._compat.variables import as_rows
from hvdtape._ops.arguments import Among
from hvdtape._ops.codecs import Compression, CompressionLike, parse_compression
from hvdtape._training.embedding import files, lookup
from hvdtape._training.embedding.initial import InitialRows
from hvdtape._training.embedding.table import Table
from hvdtape._training.embedding.updates import adopt
from hvdtape._training.embedding.variable import TableVariable
from hvdtape._training.sharded.whole_state import Sliceable, whole_of


def table_of(layer: object) -> Table | None:
    return getattr(layer, "hvdtape_table", None)


def has_tables(model: keras.Layer) -> bool:
    return any(map(table_of, keras_compat.layers_of(model)))


class _StandsForEmbedding(type):
    def __instancecheck__(cls, value: object) -> bool:
        return table_of(value) is not None


class ShardedEmbedding(metaclass=_StandsForEmbedding):
    """An `Embedding` whose rows, and their optimizer state, are divided between the ranks.

    All ranks make it, and call it, together. What you get is a `keras.layers.Embedding` that is
    built already, so a saved model opens without hvdtape. Its `embeddings` are this rank's rows,
    except inside `gathered_state`. You may assign the whole table to them, on every rank.

    Args:
        *args: Those of `keras.layers.Embedding`.
        compression: The wire format of the rows and of their gradients.
        process_set: The ranks that share the table and train it, if not all do.
        **kwargs: Those of `keras.layers.Embedding`, except for LoRA's and quantization's.

    Examples:
        >>> table = hvd.ShardedEmbedding(4, 1, weights=[np.arange(4.0)[:, None]])
        >>> tuple(table.embeddings.shape)
        (2, 1)
        >>> table(tf.constant([3, 0, 3])).numpy().ravel().tolist()
        [3.0, 0.0, 3.0]
    """

    def __new__(
        cls,
        *args: Keyword,
        compression: CompressionLike = Compression.none,
        process_set: Among = None,
        **kwargs: Keyword,
    ) -> keras.layers.Embedding:
        if cls is not ShardedEmbedding:
            raise TypeError(
                "ShardedEmbedding is saved as a stock layer, and so has no subclasses. Hold one in "
                "a layer of your own."
            )
        weights = args[6] if args[6:] else kwargs.pop("weights", None)
        layer = keras.layers.Embedding(*args[:6], *[None] * bool(args[6:]), *args[7:], **kwargs)
        if layer.lora_rank or getattr(layer, "quantization_config", None):
            _refuse_change()
        with tf.init_scope():
            _build(layer, _new_table(layer, compression, process_set), weights)
        return layer

    @staticmethod
    @tf.autograph.experimental.do_not_convert
    def call_together(layers: Sequence[keras.Layer], ids: Sequence[Nest]) -> list[tf.Tensor]:
        """Calls each layer on its ids, with one set of messages for all tables of the same width.

        `distribute` does this by itself for a functional model.

        Args:
            layers: Each a `ShardedEmbedding`. One may occur several times.
            ids: The input of each.

        Returns:
            The output of each.
        """
        if len(layers) != len(ids) or not all(map(table_of, layers)):
            raise ValueError("call_together takes ShardedEmbedding layers, and ids for each one.")
        calls = [functools.partial(layer, own) for layer, own in zip(layers, ids, strict=True)]
        return run_together(layers, ids, calls)


def run_together(
    layers: Sequence[keras.Layer], ids: Sequence[Nest], calls: Sequence[Callable[[], Nest]]
) -> list[Nest]:
    """Fetches all rows first. Each of `calls` then calls its layer, which adds masks and losses."""
    shared = [
        place
        for place, layer in enumerate(layers)
        if _is_remote(layer) and not keras.backend.is_keras_tensor(ids[place])
    ]
    vectors = [_as_vector(ids[place]) for place in shared]
    found = lookup.look_up([layers[place].embeddings for place in shared], vectors)
    fetched, outputs = dict(zip(shared, found, strict=True)), []
    for place, (layer, call) in enumerate(zip(layers, calls, strict=True)):
        with contextlib.ExitStack() as stack:
            if place in fetched:
                ready = functools.partial(_shaped, layer, fetched[place])
                stack.enter_context(private.replacing(layer, "Layer.call", ready))
            outputs.append(call())
    return outputs


def _new_table(layer: keras.Layer, compression: CompressionLike, process_set: Among) -> Table:
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            "ShardedEmbedding cannot work under a tf.distribute strategy, whose replicas all hold "
            "the same variables. Start one process per device with horovodrun."
        )
    if current.in_elastic_job():
        raise ValueError(
            "ShardedEmbedding cannot work in an elastic job, because a lost worker's rows would be "
            "lost with it. Restart from a backup, which fits any number of ranks."
        )
    if (codec := parse_compression(compression)).keeps_state:
        raise ValueError(f"{codec!r} cannot compress a table's rows. Use 'fp16', 'bf16' or 'int8'.")
    processes = current.processes(None, process_set)
    return Table(layer.name, layer.input_dim, layer.output_dim, processes, process_set, codec)


def _build(layer: keras.Layer, table: Table, weights: Nest) -> None:
    def add_shard(**options: Keyword) -> Variable:
        options |= {"shape": table.shard_shape, "initializer": "zeros"}
        if (regularizer := options.get("regularizer")) and not table.processes.is_alone:
            options["regularizer"] = _OverShards(table, regularizer)
        return type(layer).add_weight(layer, **options)

    if not table.processes.is_alone:
        _require_by_rows(layer)
    start: Sliceable
    if weights is None:
        start = InitialRows(table, layer.embeddings_initializer, layer.variable_dtype)
    else:
        start = _only_table(table, weights)
    with private.replacing(layer, "Layer.add_weight", add_shard):
        layer.build(None)
    vars(layer)["hvdtape_table"] = table
    private.replace(layer, "Layer.call", functools.partial(_call, layer))
    if table.processes.is_alone:
        for span in table.spans:
            layer.embeddings.value[span].assign(np.asarray(start[span], layer.variable_dtype))
        return
    rows = TableVariable.make_of(layer.embeddings, table)
    rows.on_optimizer = functools.partial(adopt, rows)
    rows.assign(start)
    if weights is None:  # The ranks need not have drawn alike.
        rows.hvdtape_whole.assigned = 0
    files.stream_variables(layer)
    private.replace(layer, "Layer.set_weights", lambda given: rows.assign(*given))
    for entry in ("Embedding.enable_lora", "Embedding.quantize"):
        private.replace(layer, entry, _refuse_change)


def _only_table(table: Table, weights: Nest) -> np.ndarray:
    rows = weights[0] if isinstance(weights, list) and len(weights) == 1 else weights
    if tuple(np.shape(rows)) != (table.rows, table.width):
        raise ValueError(
            f"`weights` has the shape {np.shape(rows)}. Pass the whole table on every rank, with "
            f"the shape {(table.rows, table.width)}. It may be a np.memmap."
        )
    return rows


def _refuse_change(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        "ShardedEmbedding has no LoRA and no quantization. Save the model, and apply those to the "
        "stock layer that it is loaded with."
    )


def _require_by_rows(layer: keras.Layer) -> None:
    """Tries the regularizer and the constraint on a few rows, whole and in two parts."""
    with tf.device(HOST), keras_compat.keeping_global_seeds():
        rows = 10 * tf.random.stateless_normal([5, layer.output_dim], [0, 0])
        rows = tf.cast(rows, layer.variable_dtype)
        for name, join in (("regularizer", sum), ("constraint", np.concatenate)):
            if (function := getattr(layer, f"embeddings_{name}")) is None:
                continue
            whole, *parts = (np.float64(function(part)) for part in (rows, rows[:2], rows[2:]))
            if not np.allclose(whole, join(parts), 1e-2):
                raise ValueError(
                    f"The embeddings_{name} of {layer.name!r} mixes rows, which no rank has all "
                    "of. Use one that goes row by row, such as L2, or MaxNorm with axis=1."
                )


class _OverShards(keras.Regularizer):
    def __init__(self, table: Table, stock: Callable[[Variable], tf.Tensor]) -> None:
        self._table, self._stock = table, stock

    def __call__(self, rows: Variable) -> tf.Tensor:
        if (whole := whole_of(rows)) and whole.spilled:
            return self._stock(rows)
        return lookup.sum_over_shards(self._table, functools.partial(self._stock, rows))


def _is_remote(layer: keras.Layer) -> bool:
    rows = as_rows(layer.embeddings)
    return rows is not None and not rows.hvdtape_whole.spilled


@tf.autograph.experimental.do_not_convert
def _call(layer: keras.Layer, inputs: Nest) -> Nest:
    if _is_remote(layer):
        return _shaped(layer, *lookup.look_up([layer.embeddings], [_as_vector(inputs)]), inputs)
    checks = []
    # Plain XLA has no ops for the message, and an exported model should be a stock one.
    can_check = will_be_split() or not tf_compat.tracing_for_xla()
    if can_check and as_rows(layer.embeddings) is None and not tf_compat.is_saving():
        ids, tables = _as_vector(inputs), [vars(layer)["hvdtape_table"]]
        with outside_xla_if_split(), tf.device(HOST):
            bad = lookup.first_bad_id(tables, tf.zeros_like(ids), ids)
            checks = lookup.require_good_ids(tables, bad)
    with tf.control_dependencies(checks):
        return type(layer).call(layer, inputs)


def _as_vector(ids: Nest) -> tf.Tensor:
    with outside_xla_if_split(), tf.device(HOST):
        ids = ids.flat_values if isinstance(ids, tf.RaggedTensor) else _dense(ids)
        return tf.cast(tf.reshape(ids, [-1]), tf.int64)


def _dense(ids: Nest) -> tf.Tensor:
    is_sparse = isinstance(ids, tf.SparseTensor)
    return tf.sparse.to_dense(tf.sparse.reorder(ids)) if is_sparse else tf.convert_to_tensor(ids)


@tf.autograph.experimental.do_not_convert
def _shaped(layer: keras.Layer, rows: tf.Tensor, inputs: Nest) -> Nest:
    """Arranges the rows of `_as_vector(inputs)` as the layer's output."""
    if isinstance(inputs, tf.RaggedTensor):
        return inputs.with_flat_values(_shaped(layer, rows, inputs.flat_values))
    shaped = tf.reshape(rows, tf.concat([tf.shape(inputs), [layer.output_dim]], 0))
    shaped.set_shape(inputs.shape.concatenate([layer.output_dim]))
    return tf.cast(shaped, layer.compute_dtype)
