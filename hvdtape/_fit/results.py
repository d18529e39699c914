"""Predictions and metrics over the data of all ranks."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.consensus import run_on_all
from hvdtape._comm.job import current
from hvdtape._comm.notes import of_arrays
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._compat import keras2, private
from hvdtape._compat.types import Keyword, Nest
from hvdtape._data import lineage
from hvdtape._data.batches import sample_count
from hvdtape._data.check import check_pipelines
from hvdtape._data.parts import is_grain, is_part_of_batches, is_sharded_by_batch
from hvdtape._data.records import Records
from hvdtape._data.strided import is_strided
from hvdtape._fit.metrics.states import describe, own_state, replicas_of, total_states
from hvdtape._fit.predicting import predicting_together
from hvdtape._fit.trainer import process_set_of
from hvdtape._ops.arguments import Among
from hvdtape._ops.collectives.nests import gather_nests


def predict(
    model: keras.Model, data: Nest, *, process_set: Among = None, **options: Keyword
) -> Nest:
    """Returns all ranks' predictions on every rank, in the order from before `shard`.

    Args:
        model: A Keras model. It need not be compiled or distributed.
        data: This rank's part, from `shard` or `shard_files`. It may be empty. It must
            keep its order, so a later shuffle, say, is refused.
        process_set: As for `shard`. It defaults to the one that trains the model.
        **options: Those of `model.predict`. Only rank 0 shows progress.

    Returns:
        What `model.predict` would return for the whole data.

    Examples:
        >>> doubler = keras.Sequential([keras.layers.Rescaling(2)])
        >>> print(hvd.predict(doubler, hvd.shard(np.arange(3.0)), verbose=0))
        [0. 2. 4.]
    """
    keras2.refuse(model, "hvd.predict")
    if not isinstance(model, keras.Model):
        raise TypeError(f"model={model!r} is no Keras model. Pass the model, and then the data.")
    process_set = process_set or process_set_of(model)
    processes = current.processes(model.distribute_strategy, process_set)
    if processes.is_alone:
        with predicting_together(model, processes):  # Its step checks a table's ids under XLA too.
            return model.predict(data, **options)
    assert isinstance(processes, ProcessCommunicator)
    check = functools.partial(_require_known_order, data)
    run_on_all(processes.exchange_json, "predict", check, ValueError)
    check_pipelines(processes, None, data)
    by_batch, outputs = is_sharded_by_batch(data), None
    by_rank = isinstance(data, Records)
    naming = data.files.naming_damage() if by_rank else contextlib.nullcontext()
    with naming, predicting_together(model, processes), _batch_sizes(model) as batch_sizes:
        rows, is_empty = _peek(data.one_pass(0) if by_rank else data)
        if not is_empty:
            outputs = model.predict(rows, **options | ({"verbose": 0} if processes.rank else {}))
    processes.shard_log.compare()
    sizes = np.array(batch_sizes, np.int64) if by_batch else np.ones(sum(batch_sizes), np.int8)
    ranks = gather_nests(processes, "predict", (outputs, sizes))
    if not (by_rank or is_strided(lengths := [len(n) for _, n in ranks])):
        raise ValueError(
            f"The ranks' parts have {lengths} items, so they are not as hvd.shard made them. Pass "
            "its result, with nothing left out. Or use model.predict and hvd.allgather."
        )
    parts = [found for found, _ in ranks if found is not None]
    if not parts:
        raise ValueError("No rank has any data to predict on.")
    # Rank r's k-th row or batch was number k * size + r. Of files, each rank has one stretch.
    places = [
        np.repeat(np.arange(len(n)) * len(ranks) + r, n) for r, (_, n) in enumerate(ranks) if len(n)
    ]
    order = np.argsort(np.concatenate(places) * (not by_rank), kind="stable")

    def join(*pieces: tf.Tensor | tf.RaggedTensor) -> np.ndarray | tf.RaggedTensor:
        is_dense = all(isinstance(piece, tf.Tensor) for piece in pieces)
        if is_dense and len({tuple(piece.shape[1:]) for piece in pieces}) == 1:
            return np.concatenate(pieces)[order]
        # The result is ragged, as Keras's is for batches of different widths.
        shapes = zip(*(piece.shape[1:] for piece in pieces), strict=True)
        depth = max(
            axis
            for axis, sizes in enumerate(shapes, 1)
            if len({*sizes, *[1] * (None in sizes)}) > 1
        )
        ragged = (_as_ragged(piece, depth) for piece in pieces)
        return tf.gather(tf.concat(list(ragged), 0), order)

    return tf.nest.map_structure(join, *parts)


def metric_result(metric: keras.Metric, *, process_set: Among = None) -> Nest:
    """Computes a metric over all ranks' updates, and leaves the metric as it is.

    Every rank calls it, outside any `tf.function`.

    Args:
        metric: A Keras metric whose state is a sum, a maximum or a minimum over batches.
        process_set: The ranks that take part, if not all do.

    Returns:
        What `metric.result()` would return in one process.

    Examples:
        >>> mean = keras.metrics.Mean()
        >>> mean.update_state(hvd.shard([1.0, 2.0, 6.0]))
        >>> float(hvd.metric_result(mean))
        3.0
    """
    keras2.refuse(metric, "hvd.metric_result")
    if not isinstance(metric, keras.Metric):
        raise TypeError(f"metric={metric!r} is no Keras metric. For a tensor, use hvd.allreduce.")
    if tf.inside_function():
        raise RuntimeError("hvd.metric_result reads the metric. Call it outside the tf.function.")
    held = (getattr(variable.value, "distribute_strategy", None) for variable in metric.variables)
    workers = current.workers(next(filter(None, held), None), process_set)
    own = of_arrays(own_state(metric, workers.rank == 0))
    notes = workers.exchange(Call("metric_result", (("metric", describe([metric])),)), own)
    stacks = notes.stacks()
    lengths = {len(stack.arrays) for stack in stacks}
    if lengths == {0} and len(notes) > 1:
        raise ValueError(
            f"The metric {metric.name!r} has no Keras variables to combine. Keep its state in "
            "variables from add_variable, and update it before you ask for its result."
        )
    if len(lengths) > 1:
        raise ValueError(
            f"Some rank has never updated {metric.name!r}, which makes its variables in its first "
            "update. Give every rank a batch, if need be with sample_weight=0."
        )
    copies = {id(v): replicas_of(stacks, place) for place, v in enumerate(metric.variables)}
    return metric.stateless_result(list(total_states([metric], copies).values()))


def _require_known_order(data: Nest) -> None:
    if obstacle := _obstacle(data):
        raise ValueError(f"hvd.predict cannot tell the order of the rows, because {obstacle}.")


def _obstacle(data: Nest) -> str | None:
    stage: str | None = None
    if isinstance(data, Records):
        stage = next((s.kind for s in data.stages if s.kind in ("shuffle", "repeat")), None)
    elif isinstance(data, tf.data.Dataset):
        stage = (
            "shard_files inside another dataset"
            if lineage.nodes(data, "Records")
            else lineage.stage_that_reorders(data)
        )
    elif is_grain(data):
        from hvdtape._data import grain_source

        stage = grain_source.stage_that_reorders(data)
    elif not is_part_of_batches(data):
        parts = (part for part in tf.nest.flatten(data) if part is not None)
        if odd := [p for p in parts if not (hasattr(p, "shape") or np.isscalar(p))]:
            return (
                f"this {type(odd[0]).__name__} is not from hvd.shard. Pass what that returns for "
                "arrays, a dataset of tf.data or Grain, a PyDataset or a generator"
            )
    return stage and f"the data has a stage ({stage}) that may change it. Leave that one out"


def _as_ragged(rows: tf.Tensor | tf.RaggedTensor, depth: int) -> tf.RaggedTensor:
    return (
        rows
        if isinstance(rows, tf.RaggedTensor)
        else tf.RaggedTensor.from_tensor(rows, ragged_rank=depth)
    )


def _peek(data: Nest) -> tuple[Nest, bool]:
    """Returns the data, and whether it is empty, which Keras would refuse."""
    if isinstance(data, types.GeneratorType):
        first = list(itertools.islice(data, 1))
        return (batch for batch in itertools.chain(first, data)), not first
    if isinstance(data, tf.data.Dataset):
        known = int(data.cardinality())
        return data, not list(data.take(1)) if known == tf.data.UNKNOWN_CARDINALITY else not known
    if is_grain(data):
        return data, not list(itertools.islice(data, 1))
    if isinstance(data, keras.utils.PyDataset):
        return data, data.num_batches == 0
    return data, not np.shape(tf.nest.flatten(data)[0])[0]


@contextlib.contextmanager
def _batch_sizes(model: keras.Model) -> Iterator[list[int]]:
    """Collects the number of rows of each batch that `predict` takes."""
    model.make_predict_function()
    stock, local = model.predict_function, model.distribute_strategy.experimental_local_results
    sizes: list[int] = []

    def count(batches: list[Nest]) -> Nest:
        sizes.extend(sum(map(sample_count, local(batch))) for batch in batches)
        return stock(batches)

    with private.replacing(model, "Model.predict_function", count):
        yield sizes
