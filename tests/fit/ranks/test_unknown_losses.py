"""What no list of known losses covers still gives one stock process's result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._fit.losses.pooled import form_of
from hvdtape._fit.losses.row_mixing import Form
from tests.fit.ranks.test_losses import assert_like_one_process, both_ways, sgd
from tests.support.models import (
    Scalar,
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    mlp,
    regression,
)
from tests.support.world import RANK, SIZE, several_ranks, slow, two_ranks

QUIET = {"verbose": 0, "shuffle": False}
do_not_convert = tf.autograph.experimental.do_not_convert


def masked_mean(y, prediction):
    mask = tf.cast(y != 0, tf.float32)
    return tf.reduce_sum((y - prediction) ** 2 * mask) / tf.reduce_sum(mask)


def contrastive(y, prediction):
    return tf.reduce_logsumexp(tf.matmul(y, prediction, transpose_b=True), axis=1)


@two_ranks
def test_a_function_that_divides_by_its_own_mask():
    model = hvd.distribute(compiled(Scalar(), keras.optimizers.SGD(0.5), loss=masked_mean))
    model.fit(np.ones((1, 3)), np.array([[[5, 0, 0]], [[1, 1, 1]]][RANK]), **QUIET)
    assert_close(model.w.numpy(), 2)


@pytest.mark.parametrize(
    ("loss", "weighted", "options"),
    [
        slow(keras.losses.Dice(), False, {}),
        slow(keras.losses.Dice(), False, {"jit_compile": True}),
        (contrastive, True, {"run_eagerly": True}),
        (lambda y, p: tf.reduce_sum((y - p) ** 2), False, {"run_eagerly": True}),
        (lambda y, p: tf.reduce_mean((y - p) ** 2), True, {"run_eagerly": True}),
        slow(lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2)), False, {}),
    ],
    ids=["dice", "dice in xla", "contrastive", "sum", "weighted mean", "root"],
)
def test_a_loss_that_reduces_the_batch_by_itself(loss, weighted, options):
    def make(seed, **options):
        return compiled(mlp(seed), sgd(), loss=loss, **options)

    x, y = regression(4 * SIZE + 1)
    data = (x, y, np.linspace(0.5, 2, len(x), dtype="float32"))[: 2 + weighted]
    assert_like_one_process(make, *both_ways(data), rtol=1e-4, **options)


FORMS = {
    Form.EACH_ROW: [
        lambda y, p: keras.losses.categorical_crossentropy(y, p),
        lambda y, p: keras.losses.sparse_categorical_crossentropy(y[:, 0], p, from_logits=True),
        lambda y, p: tf.reduce_sum(y * p, -1) / tf.reduce_sum(y, -1),
    ],
    Form.MEAN: [
        lambda y, p: 0.5 * keras.ops.mean(keras.losses.huber(y, p)),
        lambda y, p: tf.reduce_sum(y * p) / tf.cast(tf.shape(y)[0], tf.float32),
    ],
    Form.MEAN_OF_TOKENS: [
        lambda y, p: tf.reduce_sum(y * p) / tf.cast(tf.size(y), tf.float32),
        lambda y, p: tf.reduce_mean(tf.reduce_mean(y * p, axis=0)),
    ],
    Form.SUM: [lambda y, p: -tf.reduce_sum(y * p) / 32],
    Form.POOLED: [
        masked_mean,
        lambda y, p: tf.reduce_mean(p * y / tf.reduce_mean(y)),
        lambda y, p: tf.reduce_mean(tf.boolean_mask(p, y > 0)),
        lambda y, p: tf.reduce_mean(y) + tf.reduce_sum(p),
        lambda y, p: tf.reduce_max(p),
    ],
    Form.ALL_ROWS: [contrastive, lambda y, p: p - tf.reduce_mean(p, axis=0)],
    None: [lambda y, p: p.numpy(), *[lambda y, p: contrastive(y, hvd.allgather(p))] * (SIZE > 1)],
}


@pytest.mark.parametrize("form", FORMS)
def test_only_a_loss_that_needs_it_is_gathered(form):
    class Wrapped(keras.Loss):
        def call(self, y, prediction):
            return self.function(y, prediction)

    def found(function):
        (loss := Wrapped()).function = function
        return form_of(loss, tf.ones([2, 3]), tf.ones([2, 3]))

    assert list(map(found, FORMS[form])) == [form] * len(FORMS[form])


class Watching(keras.Model):
    """Notes what its last step's collectives gave, and keeps the largest input that it has seen."""

    def __init__(self):
        super().__init__()
        self.seen, self.largest, self.steps = (
            self.add_weight(shape, "zeros", trainable=False) for shape in ((4,), (), ())
        )
        self.amax, self.w = self.add_weight((), "zeros"), self.add_weight((), "zeros")
        self.amax.overwrite_with_gradient = True
        self.built = True

    def train_step(self, x):
        ops = ("max", "min", "product")
        seen = [tf.reduce_sum(hvd.allgather(x)), *(hvd.allreduce(x[0], op=op) for op in ops)]
        self.seen.assign(seen)
        self.largest.assign(self.largest + x[0])
        self.steps.assign_add(1)
        self.optimizer.apply([x[0], x[0]], [self.amax, self.w])
        return {}


@two_ranks
@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, slow({"jit_compile": True})], ids=str
)
@pytest.mark.parametrize("idle", [0, slow(1)])
def test_nothing_of_a_filler_batch_is_used(options, idle):
    def note(*_, **__):
        found.append([float(v.numpy()) for v in (model.largest, model.steps)])

    model, found = hvd.distribute(compiled(Watching(), **options), verify=False), []
    rows = np.array([1000] if idle == RANK else [1, 100], "float32")
    model.fit(
        rows, batch_size=1, callbacks=keras.callbacks.LambdaCallback(on_epoch_end=note), **QUIET
    )
    assert_close([model.seen.numpy(), model.amax.numpy()], [[100] * 4, 100])
    if model.largest.aggregation == "none":  # Keras 3.5 knows only "mean" and the like.
        assert found == [[rows.sum(), 2]]


@two_ranks
def test_the_gradient_of_a_gradient(mode):
    @mode
    def second(x, w):
        with hvd.DistributedGradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = w * (x + hvd.allreduce(x) ** 2 / 2)
            slope = inner.gradient(score, x)
        return outer.gradient(slope, w)

    assert_close(second(tf.constant(1.0 + 2 * RANK), tf.Variable(1.0)), 3)


def on_every_rank(value):
    return tf.stack([value] * SIZE)


COLLECTIVES = {  # Each with what it does to the matrices of all ranks, stacked.
    "sum": (lambda x: hvd.allreduce(x, op="sum"), lambda x: on_every_rank(tf.reduce_sum(x, 0))),
    "product": (
        lambda x: hvd.allreduce(x, op="product"),
        lambda x: on_every_rank(tf.reduce_prod(x, 0)),
    ),
    "allgather": (hvd.allgather, lambda x: on_every_rank(tf.reshape(x, [-1, 2]))),
    "broadcast": (hvd.broadcast, lambda x: on_every_rank(x[0])),
    "alltoall": (hvd.alltoall, lambda x: tf.transpose(x, [1, 0, 2])),
    "reducescatter": (hvd.reducescatter, lambda x: tf.reduce_mean(x, 0)[:, None]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_is_right_to_second_order(name, xla_when_slow):
    def penalty_gradient(collective, x, scale):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.reduce_sum(scale * tf.sin(collective(x**2)))
            penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
        return outer.gradient(penalty, x)

    x = tf.constant(np.random.default_rng(0).uniform(0.5, 1.2, (SIZE, SIZE, 2)), tf.float32)
    (ours, stacked), scales = COLLECTIVES[name], tf.range(1.0, SIZE + 1)[:, None, None]
    step = do_not_convert(lambda own: penalty_gradient(ours, own, RANK + 1.0))
    found = xla_when_slow(step)(x[RANK])
    assert_close(found, penalty_gradient(stacked, x, scales)[RANK], 1e-4)


class PlainMoments(keras.layers.BatchNormalization):
    """Older releases of Keras stop the gradient at the mean, which is right only to first order."""

    def _moments(self, inputs, mask):
        return tf.reduce_mean(inputs, 0), tf.math.reduce_variance(inputs, 0)


class Penalized(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = tf.tanh(self(x, training=True))
        return tf.reduce_mean(tf.reduce_sum(tape.gradient(score, x) ** 2, axis=1))


@pytest.mark.parametrize("options", [{"run_eagerly": True}, slow({})], ids=str)
def test_a_gradient_penalty_through_batch_norm_on_uneven_batches(options):
    def make(seed, run_eagerly=False):
        norm = hvd.SyncBatchNormalization() if made else PlainMoments()
        made.append(compiled(mlp(seed, Penalized, norm), sgd(), run_eagerly=run_eagerly))
        return made[-1]

    made, (x, y) = [], regression(3 * SIZE + 3)
    reference, model = make(0, run_eagerly=True), hvd.distribute(make(RANK, **options))
    first = slice(3 * RANK + (RANK > 0), 3 * RANK + 4)
    own = [(x[first], y[first]), *[(x[-2:], y[-2:])] * (RANK == 0)]
    model.fit((batch for batch in own), **QUIET)
    reference.fit((batch for batch in [(x[:-2], y[:-2]), (x[-2:], y[-2:])]), **QUIET)
    assert_same_weights(model, reference, 1e-4)


class Tracking(Scalar):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean("tracked")

    def train_step(self, x):
        self.tracker.update_state(tf.reduce_mean(x))
        return {"tracked": self.tracker.result()}

    test_step = train_step


def test_a_tracker_counts_each_combined_batch_once():
    errors = np.array([0] * SIZE + [6], "float32")
    model, own = hvd.distribute(compiled(Tracking())), batches(hvd.shard(errors), size=1)
    own = own.map(lambda x: x)
    assert_close(model.fit(own, **QUIET).history["tracked"], [3])
    assert_close(model.evaluate(own, verbose=0, return_dict=True)["tracked"], 3)


@pytest.mark.parametrize("reduce", [tf.reduce_sum, slow(tf.reduce_mean)])
def test_an_added_loss_that_is_zero_on_the_first_rows(reduce):
    class Bounded(Scalar):
        def call(self, x):
            self.add_loss(reduce(tf.nn.relu(tf.abs(self.w * x) - 3)))
            return self.w * x

    def make(seed, **options):
        return compiled(Bounded(1.0), sgd(), **options)

    x = np.array([1] * 2 * SIZE + [5, 7] * SIZE, "float32")[:, None]
    assert_like_one_process(make, *both_ways((x, x)))


@several_ranks
@pytest.mark.parametrize("decay", [0.9, 0.9999, 0.999999])
def test_a_moving_average_is_refused_however_slow(decay):
    class Moving(keras.Metric):
        def __init__(self):
            super().__init__()
            self.value = self.add_variable((), "zeros")

        def update_state(self, values):
            self.value.assign(decay * self.value + (1 - decay) * tf.reduce_mean(values))

        def result(self):
            return self.value

    (metric := Moving()).update_state([1.0 + RANK])
    with pytest.raises(ValueError, match="is no sum, maximum or minimum"):
        hvd.metric_result(metric)


@several_ranks
def test_a_repeated_embedding_id_gives_the_dense_result():
    def step(optimizer, as_given):
        table = keras.Variable(np.ones((2, 1), "float32"))
        rows = tf.IndexedSlices(
            tf.constant([[1.0], [2.0]]), tf.constant([0, 0]), tf.constant([2, 1])
        )
        optimizer.apply([as_given(rows)], [table])
        return table.numpy()

    ours = step(hvd.DistributedOptimizer(keras.optimizers.Adagrad(0.5)), lambda rows: rows)
    assert_close(ours, step(keras.optimizers.Adagrad(0.5), tf.convert_to_tensor))
