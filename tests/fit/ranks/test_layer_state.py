"""State that is not a trainable weight."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import (
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    dense,
    mlp,
    regression,
)
from tests.support.world import RANK, SIZE, several_ranks, slow

QUIET = {"verbose": 0, "shuffle": False}
layers = keras.layers


def normalizing(adapt_to=None, **options):
    norm = layers.Normalization()
    if adapt_to is not None:
        norm.adapt(adapt_to)
    return compiled(keras.Sequential([keras.Input((4,)), norm, dense(1, 0)]), **options)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["broadcast_variables", "frozen heap", "fit"])
def test_a_normalization_that_rank_0_alone_loaded(way, tmp_path):
    x, y = regression(4 * SIZE)
    reference, model = normalizing(3 * x + 1, run_eagerly=True), normalizing()
    reference.save_weights(tmp_path / "saved.weights.h5")
    if RANK == 0:
        model.load_weights(tmp_path / "saved.weights.h5")
    if way == "fit":
        model.predict(x, verbose=0)
        hvd.distribute(model).fit(*hvd.shard((x, y)), **QUIET)
        reference.fit(x, y, **QUIET)
    else:
        if way == "frozen heap":
            gc.freeze()
        hvd.broadcast_variables(model.variables)
    assert_close(model.predict(x, verbose=0), reference(x), 1e-5)


@several_ranks
def test_a_broadcast_in_a_graph_cannot_change_a_normalization():
    model = normalizing(regression(4, RANK)[0])
    broadcast = tf.function(lambda: hvd.broadcast_variables(model.variables))
    if RANK == 0:
        broadcast()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="before the first step"):
            broadcast()


@several_ranks
@pytest.mark.parametrize("kind", ["Discretization", "IntegerLookup", slow("TextVectorization")])
def test_other_layers_that_each_rank_adapted_are_refused(kind):
    def fit(seed):
        numbers = np.random.default_rng(seed).permutation(50)[:8, None]
        x = tf.strings.as_string(numbers) if kind == "TextVectorization" else numbers
        options = {"num_bins": 3} if kind == "Discretization" else {}
        layer = getattr(layers, kind)(name="adapted", **options)
        layer.adapt(x)
        model = keras.Sequential([layer, layers.Embedding(12, 1), layers.Flatten()])
        model(x)
        hvd.distribute(compiled(model, run_eagerly=True)).fit(x, np.full((8, 1), RANK), **QUIET)

    fit(0)
    with pytest.raises(ValueError, match="preprocessing layers differ between ranks: 'adapted'"):
        fit(RANK)


class Counting(layers.Layer):
    """Its output depends on what it has seen, so its state must be right after every step."""

    def build(self, _):
        def state(aggregation, dtype):
            return self.add_weight((), "zeros", dtype, trainable=False, aggregation=aggregation)

        self.rows, self.level = state("sum", "int64"), state("mean", "float32")
        self.steps = state("only_first_replica", "float32")

    def call(self, x):
        result = x - self.level + 0.01 * (tf.cast(self.rows, tf.float32) + self.steps)
        self.rows.assign_add(tf.shape(x, tf.int64)[0])
        self.level.assign(0.5 * self.level + 0.5 * tf.reduce_mean(x))
        self.steps.assign_add(1.0)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_a_variables_aggregation_is_honoured(options):
    model = hvd.distribute(compiled(mlp(RANK, middle=Counting()), **options))
    reference, data = compiled(mlp(middle=Counting())), regression(4 * SIZE + 1)
    for trained, dataset in (
        (model, batches(*hvd.shard(data), size=2)),
        (reference, batches(*data, size=2 * SIZE)),
    ):
        trained.fit(dataset, validation_data=dataset, **QUIET)
    assert_close(model.get_weights(), reference.get_weights(), 1e-5)
    assert_same_weights(model, reference)
