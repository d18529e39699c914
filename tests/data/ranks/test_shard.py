"""Dividing the data, and putting the results together again."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import Rows, assert_close, assert_same_weights, compiled, mlp, regression
from tests.support.world import RANK, SIZE, several_ranks, slow

OWN_ROWS = slice(RANK, None, SIZE)


def test_shard_divides_the_rows_of_whatever_fit_takes():
    import pandas as pd

    a, b, y = np.arange(14).reshape(7, 2), np.arange(7.0), np.arange(7) + 100
    x, targets, weights = hvd.shard(([a, tf.constant(b)], {"y": [y]}, None))
    assert_close([x, targets], [[a[OWN_ROWS], b[OWN_ROWS]], {"y": [y[OWN_ROWS]]}])
    assert weights is None
    pair = collections.namedtuple("Pair", "x y")(pd.DataFrame(a, index=b / 2), pd.Series(y, b / 2))
    assert_close(hvd.shard(pair).x, a[OWN_ROWS])
    assert_close(hvd.shard(pair).y, y[OWN_ROWS])
    sparse, ragged = hvd.shard((tf.sparse.from_dense(a), tf.RaggedTensor.from_tensor(a)))
    assert_close([tf.sparse.to_dense(sparse), ragged.to_tensor()], [a[OWN_ROWS]] * 2)
    assert list(hvd.shard(row for row in range(7))) == list(range(7))[OWN_ROWS]


def test_a_list_of_samples_is_divided_like_an_array():
    samples, labels = list(np.arange(15).reshape(5, 3)), np.arange(5)
    assert_close(hvd.shard(samples), samples[OWN_ROWS])
    assert_close(hvd.shard((samples, labels)), (samples[OWN_ROWS], labels[OWN_ROWS]))
    assert hvd.shard((list("abcde"), list(range(5)))) == (
        list("abcde")[OWN_ROWS],
        list(range(5))[OWN_ROWS],
    )


def test_a_py_dataset_is_divided_by_batches():
    data = regression(4 * SIZE + 1)
    model, reference = (compiled(mlp(seed), run_eagerly=True) for seed in (RANK, 0))
    whole = Rows(*data, size=2)
    hvd.distribute(model).fit(hvd.shard(whole), shuffle=False, verbose=0)
    reference.fit(*data, batch_size=2 * SIZE, shuffle=False, verbose=0)
    assert_same_weights(model, reference)
    assert whole.ended_epochs > 0


@pytest.mark.parametrize("rows", [1, 3 * SIZE + 1])
def test_unshard_restores_the_order(mode, rows):
    whole = {"x": np.arange(2.0 * rows).reshape(rows, 2), "y": np.arange(rows)}
    assert_close(mode(hvd.unshard)(hvd.shard(whole)), whole, 0)


SOURCES = {
    "array": hvd.shard,
    "rows of a dataset": lambda x: hvd.shard(tf.data.Dataset.from_tensor_slices(x)).batch(2),
    "batches of a dataset": lambda x: hvd.shard(tf.data.Dataset.from_tensor_slices(x).batch(2)),
    "PyDataset": lambda x: hvd.shard(Rows(x, size=2)),
    "generator": lambda x: hvd.shard((x[i : i + 2],) for i in range(0, len(x), 2)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rows", [slow(1), 4 * SIZE + 1])
def test_predict_gives_all_rows_in_order(source, rows):
    inputs, x = keras.Input((4,)), regression(rows)[0]
    model = keras.Model(inputs, {"twice": 2 * inputs, "first": inputs[:, 0]})
    model.compile(run_eagerly=True, steps_per_execution=1)
    found = hvd.predict(model, SOURCES[source](x), verbose=0)
    assert_close(found, {"twice": 2 * x, "first": x[:, 0]})


def test_predict_with_an_empty_part_and_several_steps_at_once():
    model, x = compiled(mlp(), steps_per_execution=2), regression(6 * SIZE + 1)[0]
    assert_close(hvd.predict(model, hvd.shard(x[:1]), verbose=0), model(x[:1]))
    assert_close(hvd.predict(model, hvd.shard(Rows(x, size=2)), verbose=0), model(x))


class Custom(keras.Metric):
    """Joins each batch's errors to its state by `join`."""

    def __init__(self, join, start=0.0):
        super().__init__(name="custom")
        self.join, self.start = join, start
        self.state = self.add_variable((), keras.initializers.Constant(start))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.state.assign(self.join(self.state, tf.abs(tf.cast(y_true, tf.float32) - y_pred)))

    def reset_state(self):
        self.state.assign(self.start)

    def result(self):
        return self.state * 1


METRICS = {
    "auc": lambda: keras.metrics.AUC(name="auc"),
    "sum": lambda: Custom(lambda state, errors: state + tf.reduce_sum(errors)),
    "max": lambda: Custom(lambda state, errors: tf.maximum(state, tf.reduce_max(errors))),
    "min": lambda: Custom(lambda state, errors: tf.minimum(state, tf.reduce_min(errors)), np.inf),
}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_over_all_ranks(name):
    scores = np.random.default_rng(0).uniform(size=(4 * SIZE + 1, 1)).astype("float32")
    labels = (np.arange(len(scores)) % 3 == 0).astype("float32")[:, None]
    metric, reference = METRICS[name](), METRICS[name]()
    own = metric(*hvd.shard((labels, scores)))
    assert_close(hvd.metric_result(metric), reference(labels, scores))
    assert_close(metric.result(), own, 0)
    metric.reset_state()
    model = compiled(
        keras.Sequential([keras.layers.Identity()]), metrics=[metric], run_eagerly=True
    )
    found = hvd.distribute(model).evaluate(*hvd.shard((scores, labels)), batch_size=2, verbose=0)
    assert_close(found[1], reference.result())


@several_ranks
@pytest.mark.parametrize(
    ("join", "doubt"),
    [
        (lambda state, errors: 0.5 * state + tf.reduce_mean(errors), "is no"),
        (
            lambda s, errors: s + tf.reduce_sum(tf.ensure_shape(errors, [7, 1])),
            "could not be shown to be a",
        ),
    ],
)
def test_a_metric_whose_state_cannot_be_combined_is_refused(join, doubt):
    class Tracking(keras.Model):
        def test_step(self, data):
            self.metric.update_state(data[1], self(data[0]))
            return {"custom": self.metric.result()}

    model = compiled(mlp(kind=Tracking), run_eagerly=True)
    model.metric = Custom(join)
    with pytest.raises(ValueError, match=f"'custom' {doubt} sum, maximum or minimum"):
        hvd.distribute(model).evaluate(*regression(7, RANK), verbose=0)
    with pytest.raises(ValueError, match=f"'custom' {doubt} sum, maximum or minimum"):
        hvd.metric_result(model.metric)
