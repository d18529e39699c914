"""A step of the user's own gives one process's result, or stops before a weight has changed."""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import Scalar, assert_close, compiled, regression
from tests.support.one_weight import (
    QUIET,
    OwnStep,
    column,
    mean_error,
    prepared,
    rows,
    silence,
    summed_error,
)
from tests.support.world import RANK, mismatch, slow, two_ranks

pytestmark = two_ranks
layers = keras.layers


@contextlib.contextmanager
def stop(model, pattern):
    with pytest.raises(RuntimeError, match=f"{pattern}.*verify=False"):
        yield
    assert int(model.optimizer.iterations) == 0


def with_summary(error, y, prediction):
    tf.summary.scalar("error", value := error(y, prediction), step=0)
    return value


HABITS = {
    "plain": lambda error, y, prediction: error(y, prediction),
    "summary": with_summary,
    "batch size": lambda error, y, prediction: error(tf.reshape(y, [1, 1]), prediction),
    "noise": lambda error, y, p: error(y, p * (1 + tf.random.normal(tf.shape(p)))),
    "python": lambda error, y, p: error(tf.numpy_function(np.abs, [y], tf.float32), p),
}


@pytest.mark.parametrize("habit", [*HABITS, "eager", "train_on_batch"])
@pytest.mark.parametrize("error", [summed_error, mean_error])
def test_a_step_that_sums_its_loss_stops_and_one_that_averages_runs(habit, error, tmp_path):
    own = functools.partial(HABITS.get(habit, HABITS["plain"]), error)
    model = prepared(OwnStep(own), run_eagerly=habit == "eager")
    train = (
        model.train_on_batch if habit == "train_on_batch" else functools.partial(model.fit, **QUIET)
    )
    expectation = stop(model, "is a sum over samples") if error is summed_error else silence()
    with expectation, tf.summary.create_file_writer(str(tmp_path)).as_default():
        train(*rows([1], [3]))
    if habit != "noise":
        assert_close(model.w.numpy(), float(error is mean_error))
    events = [e for path in tmp_path.iterdir() for e in tf.data.TFRecordDataset(str(path))]
    assert len(events) == 1 + (habit == "summary" and error is mean_error)


@pytest.mark.parametrize(("options", "expected"), [({"op": hvd.Sum}, 2), ({"verify": False}, 1)])
def test_the_remedies_for_a_sum(options, expected):
    model = compiled(OwnStep(summed_error), keras.optimizers.SGD(0.25))
    hvd.distribute(model, **options).fit(*rows([1], [3]), **QUIET)
    assert_close(model.w.numpy(), expected)


def test_an_explicit_average_is_taken_at_its_word():
    model = compiled(OwnStep(lambda y, p: summed_error(y, p) / 2), keras.optimizers.SGD(0.25))
    hvd.distribute(model, op=hvd.Average).fit(*rows([1, 2], [3, 2]), **QUIET)
    assert_close(model.w.numpy(), 1)


CLIPS = {
    "global norm": lambda limit, gradients: tf.clip_by_global_norm(gradients, limit)[0],
    "norm": lambda limit, gradients: [tf.clip_by_norm(g, limit) for g in gradients],
    "value": lambda limit, gradients: [tf.clip_by_value(g, -limit, limit) for g in gradients],
}


@pytest.mark.parametrize(("clip", "limit"), [("global norm", 1.0), *((c, 1e6) for c in CLIPS)])
def test_a_clip_before_the_reduction_stops_even_if_nothing_reaches_it(clip, limit):
    model = prepared(OwnStep(change=functools.partial(CLIPS[clip], limit)), run_eagerly=True)
    with stop(model, "global_clipnorm"):
        model.fit(*rows([5], [-1]), **QUIET)


def test_a_clip_after_the_reduction_and_a_log_of_the_ranks_own_norm_run():
    def change(gradients):
        own_norms.append(tf.linalg.global_norm(gradients))
        return CLIPS["global norm"](1.0, hvd.grouped_allreduce(gradients))

    own_norms = []
    model = prepared(OwnStep(change=change, logs=lambda _: {"norm": own_norms[-1]}))
    with silence():
        history = model.fit(*rows([5], [-1]), **QUIET).history
    assert_close([model.w.numpy(), history["norm"][0]], [0.25, 6])


def test_the_check_leaves_an_eager_steps_counters_and_random_state():
    class Counting(OwnStep):
        def train_step(self, data):
            self.calls += 1
            self.draws.append(np.random.rand())
            counter.assign_add(1)
            return super().train_step(data)

    model, counter = Counting(), tf.Variable(0)
    model.calls, model.draws = 0, []
    np.random.seed(0)
    prepared(model, run_eagerly=True).fit(*rows([1], [3]), **QUIET)
    assert (model.calls, int(counter)) == (1, 1)
    assert list(model.draws) == [np.random.RandomState(0).rand()]


def test_a_step_that_cannot_be_checked_stops():
    def needs_a_graph(y, prediction):
        assert tf.inside_function()
        return mean_error(y, prediction)

    model = prepared(OwnStep(needs_a_graph))
    with stop(model, "cannot compare this step with one process's"):
        model.fit(*rows([1], [3]), **QUIET)


class Centering(layers.Layer):
    def call(self, x):
        return x - tf.reduce_mean(x, 0)


MIXERS = {
    "layer": Centering,
    "lambda": lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)),
    "op": lambda: lambda x: x - keras.ops.mean(x, 0, keepdims=True),
    "axis": lambda: layers.Softmax(axis=0),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_layer_that_mixes_rows_stops(mixer):
    inputs = keras.Input((4,))
    model = prepared(
        keras.Model(inputs, layers.Dense(1)(MIXERS[mixer]()(inputs))), run_eagerly=True
    )
    with stop(model, "does not split by samples"):
        model.fit(*regression(4, RANK), **QUIET)


@pytest.mark.parametrize("middle", [Centering, slow(lambda: layers.Lambda(tf.tanh))])
def test_a_model_that_takes_one_batch_size_is_checked_too(middle):
    recurrent = layers.SimpleRNN(1, stateful=True)
    parts = [keras.Input((4, 1), batch_size=2), middle(), recurrent]
    model, (x, y) = prepared(keras.Sequential(parts), run_eagerly=True), regression(2, RANK)
    with stop(model, "differs from one process's") if middle is Centering else silence():
        model.fit(x[..., None], y, **QUIET)


def root_of_mean(y, prediction):
    return tf.sqrt(mean_error(y, prediction))


class MeanOfRoots(keras.metrics.Mean):
    def update_state(self, y, prediction, sample_weight=None):
        super().update_state(root_of_mean(y, prediction))


class Decaying(keras.Metric):
    def __init__(self):
        super().__init__(name="decaying")
        self.level = self.add_variable((), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.level.assign(0.5 * self.level + mean_error(y, prediction))

    def result(self):
        return self.level * 1


def test_a_metric_function_that_is_the_root_of_a_mean():
    model = prepared(metrics=[root_of_mean])
    assert_close(model.fit(*rows([0], [6]), **QUIET).history["root_of_mean"], [18**0.5])


@pytest.mark.parametrize("options", [{"run_eagerly": True}, slow({}), slow({"jit_compile": True})])
def test_metrics_of_the_users_on_uneven_batches(options):
    def logs(data, size, wrap):
        metrics = [root_of_mean, mean_error, summed_error, MeanOfRoots(name="roots"), Decaying()]
        model = wrap(compiled(Scalar(), metrics=metrics, **options))
        return model.fit(*data, size, validation_data=data, **QUIET).history

    data = (np.ones((5, 1), "float32"), column([0, 6, 1, 2, 7]))
    assert_close(logs(hvd.shard(data), 2, hvd.distribute), logs(data, 4, lambda m: m), 1e-5)


def over_real_tokens(y, prediction):
    is_real = tf.cast(y != -1, tf.float32)
    return tf.reduce_sum(is_real * (y - prediction) ** 2) / tf.reduce_sum(is_real)


@pytest.mark.parametrize("loss", [over_real_tokens, mean_error, "mse"])
@pytest.mark.parametrize("options", [{"run_eagerly": True}, slow({}), slow({"jit_compile": True})])
def test_a_loss_over_tokens_when_each_rank_pads_to_its_own_length(loss, options):
    y = np.array([[[5]], [[1, 1, 1]]][RANK], "float32")
    y = y[..., None] if loss == "mse" else y
    model = prepared(rate=0.5, loss=loss, metrics=[over_real_tokens, mean_error], **options)
    history = model.fit(np.ones_like(y), y, **QUIET).history
    assert_close([model.w.numpy(), *history.values()], [2, [7], [7], [7]], 1e-5)


def test_a_pooled_loss_that_depends_on_the_rows_of_different_lengths_stops():
    def worst_row(y, prediction):
        return tf.reduce_max(tf.reduce_sum((y - prediction) ** 2, axis=1))

    y, model = np.array([[[5]], [[1, 1, 1]]][RANK], "float32"), prepared(loss=worst_row)
    with mismatch("padded their rows to different lengths"):
        model.fit(np.ones_like(y), y, **QUIET)
    assert model.w.numpy() == 0


class OnAGrid(Scalar):
    def call(self, inputs):
        return self.w * inputs[1] * tf.reduce_mean(inputs[0])


class WithNoLabels(OnAGrid):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return mean_error(x[2], y_pred)


@pytest.mark.parametrize("kind", [OnAGrid, WithNoLabels])
def test_the_first_input_is_no_batch(kind):
    (x, y), grid = rows([0, 1, 2], [5]), np.ones(50, "float32")
    batch = ((grid, x), y) if kind is OnAGrid else ((grid, x, y),)
    model = prepared(kind(), run_eagerly=True)
    model.fit(tf.data.Dataset.from_tensors(batch), **QUIET)
    assert_close(model.w.numpy(), 1)
    if kind is OnAGrid:
        assert_close(model.history.history["loss"], [7.5])


class Clipping(keras.optimizers.SGD):
    def apply_gradients(self, grads_and_vars, limit=1.0):
        return super().apply_gradients((tf.clip_by_norm(g, limit), v) for g, v in grads_and_vars)


def with_replaced_method(name, **options):
    optimizer = keras.optimizers.SGD(0.25, **options)
    stock = getattr(optimizer, name)
    replacements = {
        "apply": lambda grads, variables: stock(CLIPS["norm"](1.0, grads), variables),
        "apply_gradients": lambda pairs: stock([(tf.clip_by_norm(g, 1.0), v) for g, v in pairs]),
    }
    setattr(optimizer, name, replacements[name])
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("way", ["subclass", "apply_gradients", "apply"])
def test_an_optimizers_own_method_gets_each_batchs_reduced_gradients(way, steps):
    def train(data, size, wrap):
        make = (
            functools.partial(Clipping, 0.25)
            if way == "subclass"
            else functools.partial(with_replaced_method, way)
        )
        model = wrap(compiled(Scalar(), make(gradient_accumulation_steps=steps), run_eagerly=True))
        model.fit(*data, size, **QUIET)
        return model.w.numpy()

    data = np.ones((4, 1)), column([5, -1, 0.2, 0.1])
    assert_close(train(hvd.shard(data), 1, hvd.distribute), train(data, 2, lambda model: model))


def test_a_method_that_is_replaced_after_the_hook_is_checked():
    model = prepared(keras.Sequential([keras.Input((1,)), layers.Dense(1)]), run_eagerly=True)
    hooked = model.optimizer.apply_gradients
    model.optimizer.apply_gradients = lambda pairs: hooked((tf.sign(g), v) for g, v in pairs)
    with stop(model, "does not split by samples"):
        model.fit(*rows([5], [-1]), **QUIET)


def test_an_optimizer_that_a_layer_holds_is_hooked():
    class Outer(keras.Model):
        def train_step(self, data):
            return self.part.train_step(data)

    model = Outer()
    model.part, model.built = OwnStep(), True
    model.part.optimizer = keras.optimizers.SGD(0.25)
    prepared(model).fit(*rows([1], [3]), **QUIET)
    assert_close(model.part.w.numpy(), 1)


class Penalizing(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def call(self, x):
        self.add_loss(self.penalty(x))
        return x


@pytest.mark.parametrize(
    ("penalty", "error", "pattern"),
    [
        (lambda x: tf.nn.relu(tf.reduce_mean(x) - 99), ValueError, "no mean and no sum"),
        (lambda x: tf.reduce_sum(tf.reshape(x, [1, 1]) ** 2), RuntimeError, "is a sum over"),
        (lambda x: tf.reduce_mean(tf.reshape(x, [1, 1]) ** 2), None, None),
    ],
)
def test_an_added_loss_that_a_trial_cannot_show(penalty, error, pattern):
    parts = [keras.Input((1,)), layers.Dense(1), Penalizing(penalty)]
    with pytest.raises(error, match=pattern) if error else silence():
        prepared(keras.Sequential(parts), run_eagerly=True).fit(*rows([1], [3]), **QUIET)


def test_a_subclass_has_a_fit_of_its_own():
    class Simple(Scalar):
        def fit(self, data):
            return super().fit(*data, callbacks=[keras.callbacks.CSVLogger("/dev/null")], **QUIET)

    class Direct(Scalar):
        def fit(self, data):
            return keras.Model.fit(self, *data, **QUIET)

    model = prepared(Simple(start=RANK), run_eagerly=True)
    assert model.fit(rows([1], [3])).history["loss"] == [5]
    assert (model.w.numpy(), type(model)) == (1, Simple)
    with pytest.raises(ValueError, match=r"Call super\(\)\.fit"):
        prepared(Direct()).fit(rows([1], [3]))


def test_a_wrapper_for_scikit_learn_does_not_train_a_clone_alone():
    def make(**_):
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return prepared(keras.Sequential([keras.Input((1,)), dense]), run_eagerly=True)

    regressor = getattr(getattr(keras, "wrappers", None), "SKLearnRegressor", None)
    if regressor is None:
        pytest.skip("needs Keras 3.8")
    x, y = rows([1], [3])
    with pytest.raises(ValueError, match="would train a clone"):
        regressor(make()).fit(x, y, verbose=0)
    assert_close(regressor(make).fit(x, y, verbose=0).model_.get_weights(), [[[1]]])


@pytest.mark.slow
def test_fit_and_predict_unpickle_nothing(monkeypatch):
    monkeypatch.setattr("pickle.loads", None)
    model = prepared(OwnStep(), run_eagerly=True)
    model.fit(*rows([1], [3]), **QUIET)
    assert_close(hvd.predict(model, hvd.shard(column([1, 2, 3])), verbose=0), column([1, 2, 3]))
