"""Batch norm and random draws are those of one process, in `fit` and in a loop."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import KERAS, Scalar, assert_close, compiled
from tests.support.one_weight import (
    QUIET,
    column,
    mean_error,
    prepared,
    rows,
    silence,
    summed_error,
)
from tests.support.profiles import programs_of
from tests.support.world import RANK, as_one_program, sgd, slow, two_ranks

pytestmark = two_ranks
layers = keras.layers
X, Y = column([[0, 2], [1, 9]][RANK % 2]), column([[0, 0], [1, 4]][RANK % 2])
EXACT, EACH_RANKS_OWN = 1.278, 0.875


def normalizing(**options):
    norm = layers.BatchNormalization(center=False, scale=False, **options)
    head = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((1,)), norm, head])


def weight_of(model):
    return model.layers[-1].kernel.numpy().item()


def loop(model, wrap=lambda step: step):
    optimizer = keras.optimizers.SGD(0.25)

    @wrap
    def step(x, y):
        with hvd.DistributedGradientTape() as tape:
            loss = mean_error(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step(X, Y)
    return step


@pytest.mark.parametrize(("sync", "expected"), [(True, EXACT), (False, EACH_RANKS_OWN)])
def test_plain_batch_norm_in_fit(sync, expected):
    model = compiled(normalizing(), keras.optimizers.SGD(0.25), run_eagerly=True)
    hvd.distribute(model, sync_batch_norm=sync).fit(X, Y, **QUIET)
    assert_close(weight_of(model), expected, 1e-3)
    assert not model.layers[0].get_config().get("synchronized")
    hvd.assert_in_sync(model.weights)


def around_batch_norm():
    """Gradients reach the first layer through the other rank's loss too."""
    keras.utils.set_random_seed(0)
    found = [layers.Dense(2), layers.BatchNormalization(), layers.Dense(1, "tanh")]
    return keras.Sequential([keras.Input((2,)), *found])


ALL_X = np.random.default_rng(0).normal(size=(5, 2)).astype("float32")
ALL_Y, OWN_ROWS = ALL_X[:, :1] ** 2, [slice(3), slice(3, 5)][RANK % 2]


def one_process_gradients(row_weights):
    model = around_batch_norm()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(column(row_weights) * (ALL_Y - model(ALL_X, training=True)) ** 2)
    return np.concatenate([np.ravel(g) for g in tape.gradient(loss, model.trainable_weights)])


@pytest.mark.slow
@pytest.mark.parametrize("traces", ["step", "model"])
def test_a_given_weight_counts_through_batch_norm(xla_when_slow, traces):
    model = hvd.distribute(around_batch_norm())
    forward = tf.function(model) if traces == "model" else model

    @xla_when_slow
    def gradients(tokens):
        with hvd.DistributedGradientTape() as tape:
            loss = mean_error(ALL_Y[OWN_ROWS], forward(ALL_X[OWN_ROWS], training=True))
        found = tape.gradient(loss, model.trainable_weights, weight=tokens)
        return tf.concat([tf.reshape(g, [-1]) for g in found], 0)

    expected = one_process_gradients([0.1 / 3] * 3 + [0.9 / 2] * 2)
    assert_close(gradients(tf.constant([1.0, 9.0][RANK])), expected, 1e-4)


def test_uneven_rows_count_through_batch_norm_in_a_traced_model():
    model = hvd.distribute(around_batch_norm())
    optimizer, variables = hvd.DistributedOptimizer(sgd()), model.trainable_weights
    for x, y in hvd.lockstep([(ALL_X[OWN_ROWS], ALL_Y[OWN_ROWS])]):
        with tf.GradientTape() as tape:
            loss = mean_error(y, tf.function(model)(x, training=True))
        pairs = zip(tape.gradient(loss, variables), variables, strict=True)
        found = [np.ravel(gradient) for gradient, _ in optimizer.aggregate_gradients(pairs)]
    assert_close(np.concatenate(found), one_process_gradients([0.2] * 5), 1e-4)


@pytest.mark.parametrize(
    ("way", "count", "message"), [("tape", 0, "cannot be 0"), ("hook", 2, "comes too late")]
)
def test_a_weight_that_cannot_count_through_batch_norm_is_refused(way, count, message):
    model, optimizer = hvd.distribute(around_batch_norm()), hvd.DistributedOptimizer(sgd())
    variables, count = model.trainable_weights, count if RANK else 1
    with hvd.DistributedGradientTape() if way == "tape" else tf.GradientTape() as tape:
        loss = mean_error(ALL_Y[OWN_ROWS], model(ALL_X[OWN_ROWS], training=True))

    def finish():
        if way == "tape":
            tape.gradient(loss, variables, weight=count)
        else:
            optimizer.apply(tape.gradient(loss, variables), variables, weight=count)

    with pytest.raises(ValueError, match=message):
        finish()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tape", "hook", "fit"])
def test_a_sum_over_uneven_rows_counts_through_batch_norm(way):
    model, summing = around_batch_norm(), hvd.DistributedOptimizer(sgd(), op=hvd.Sum)
    variables = model.trainable_weights
    before = np.concatenate([np.ravel(v) for v in variables])

    @tf.function
    def step(x, y):
        with hvd.DistributedGradientTape(op=hvd.Sum) if way == "tape" else tf.GradientTape() as t:
            loss = summed_error(y, model(x, training=True))
        summing.apply(t.gradient(loss, variables), variables)

    if way == "fit":
        model.compile(summing, keras.losses.MeanSquaredError(reduction="sum"))
        hvd.distribute(model).fit(ALL_X[OWN_ROWS], ALL_Y[OWN_ROWS], **QUIET)
    else:
        hvd.distribute(model)
        for x, y in hvd.lockstep([(ALL_X[OWN_ROWS], ALL_Y[OWN_ROWS])]):
            step(x, y)
    moved = before - np.concatenate([np.ravel(v) for v in variables])
    assert_close(moved, one_process_gradients([1] * 5), 1e-4)


def test_batch_norm_that_the_first_step_makes():
    class Late(keras.Model):
        def build(self, _):
            self.inner = normalizing()

        def call(self, x, training=False):
            return self.inner(x, training=training)

    model = prepared(Late())
    model.fit(X, Y, **QUIET)
    assert_close(weight_of(model.inner), EXACT, 1e-3)


@pytest.mark.parametrize("origin", ["plain", "synchronized", "clone", "load", "frozen heap"])
def test_batch_norm_in_a_loop(origin, tmp_path):
    model = normalizing(synchronized=origin != "plain")
    if origin == "clone":
        model = keras.models.clone_model(hvd.distribute(model))
    elif origin == "load":
        hvd.distribute(model).save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    elif origin == "frozen heap":
        gc.freeze()
    if origin == "plain":
        model.layers[-1].kernel.assign([[1.0 + RANK]])
        hvd.distribute(model)
    else:
        with pytest.raises(ValueError, match=r"synchronized=True.*Call hvd\.distribute"):
            loop(model)
        assert weight_of(model) == 1
        hvd.broadcast_variables(model.variables)
    loop(model)
    assert_close(weight_of(model), EXACT, 1e-3)


@as_one_program
def test_a_layer_takes_a_message_each_way_inside_the_one_program():
    before = hvd.stats().reductions
    model = hvd.distribute(keras.Sequential([keras.Input((1,)), layers.Dense(1), normalizing()]))
    step = loop(model, hvd.function(jit_compile=True))
    assert hvd.stats().reductions - before == 3
    assert programs_of(lambda: step(X, Y)) == 1


def test_horovods_callbacks_leave_plain_batch_norm_alone():
    import hvdtape.tensorflow.keras as horovod

    optimizer = horovod.DistributedOptimizer(keras.optimizers.SGD(0.25))
    model = compiled(normalizing(), optimizer, run_eagerly=True)
    model.fit(X, Y, callbacks=[horovod.callbacks.BroadcastGlobalVariablesCallback(0)], **QUIET)
    assert_close(weight_of(model), EACH_RANKS_OWN, 1e-3)


@pytest.mark.parametrize("target", ["rows", "sum"])
def test_a_log_of_input_gradients(target):
    class Saliency(keras.Model):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                cubes = self(x, training=True) ** 3
                cubes = tf.reduce_sum(cubes) if target == "sum" else cubes
            return {"slope": tf.reduce_mean(tape.gradient(cubes, x) ** 2)}

    def log(x, wrap):
        inner = normalizing()
        return wrap(compiled(Saliency(inner.inputs, inner.outputs))).fit(x, **QUIET).history

    x = column([0, 1, 5])
    assert_close(log(hvd.shard(x), hvd.distribute), log(x, lambda model: model), 1e-4)


def differ(values):
    first, second = hvd.allgather_object(np.asarray(values).tolist())
    return first != second


@pytest.mark.parametrize("way", [hvd.distribute, lambda m: hvd.broadcast_variables(m.variables)])
def test_dropout_in_a_loop(way):
    keras.utils.set_random_seed(0)
    way(model := keras.Sequential([keras.Input((64,)), layers.Dropout(0.5), layers.Dense(1)]))
    assert differ(model.layers[0](tf.ones([1, 64]), training=True))
    assert not differ(tf.random.shuffle(tf.range(64))), "The data is still shuffled alike."


DRAWS = {
    "tf": lambda model: tf.random.normal([4]),
    "an op's seed": lambda model: tf.random.normal([4], seed=1),
    "keras": lambda model: keras.random.normal([4]),
    "generator": lambda model: model.generator.normal([4]),
}


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, slow({"jit_compile": True})])
def test_draws_in_a_step_of_fit(options):
    class Drawing(Scalar):
        def train_step(self, data):
            return {name: tf.reduce_sum(draw(self))[None] for name, draw in DRAWS.items()}

    keras.utils.set_random_seed(0)
    model = compiled(Drawing(), **options)
    model.generator = tf.random.Generator.from_seed(0)
    with silence():
        hvd.distribute(model, distribute_reduction_method="concat")
        history = model.fit(*rows([1], [3]), **QUIET).history
    assert [len(set(np.ravel(found))) for found in history.values()] == [2] * len(DRAWS)


def test_draws_in_a_loop(mode):
    keras.utils.set_random_seed(0)

    @mode
    def step():
        with hvd.DistributedGradientTape():
            return tf.random.normal([4])

    assert differ(step())
    assert all(differ(mode(lambda: tf.random.normal([4]))()) for _ in hvd.lockstep(range(1)))


@pytest.mark.parametrize("adapted", ["shards", "rank 0", "in another order"])
def test_normalization(adapted):
    x, norm = column([0, 1, 2, 9]), layers.Normalization()
    if adapted != "rank 0" or RANK == 0:
        norm.adapt({"shards": hvd.shard(x)}.get(adapted, x[:: -1 if RANK else 1]))
    model = prepared(keras.Sequential([keras.Input((1,)), norm, layers.Dense(1)]), run_eagerly=True)
    if adapted == "shards":
        for _ in range(2):
            with pytest.raises(ValueError, match="adapted to other data on rank 1 than on rank 0"):
                model.fit(*hvd.shard((x, x)), **QUIET)
        return
    with silence():
        model.fit(*hvd.shard((x, x)), **QUIET)
    assert_close(norm(x), (x - x.mean()) / x.std(), 1e-5)


class Remembering(layers.Layer):
    def __init__(self, after):
        super().__init__()
        self.after = after
        self.calls, self.last = (
            self.add_weight((), "zeros", trainable=False, aggregation="none", name=name)
            for name in ("calls", "last")
        )

    def call(self, x):
        self.last.assign(tf.where(self.calls >= self.after, tf.reduce_sum(x), 0.0))
        self.calls.assign_add(1.0)
        return x


@pytest.mark.skipif(KERAS < (3, 7), reason="every variable has an aggregation")
@pytest.mark.parametrize(("after", "updates"), [(0, 0), (1, 2)])
def test_a_variable_that_each_rank_updates_in_its_own_way(after, updates):
    model = prepared(keras.Sequential([keras.Input((1,)), Remembering(after), layers.Dense(1)]))
    with pytest.raises(RuntimeError, match=r"last' by .*aggregation='sum'"):
        model.fit(X, Y, batch_size=1, epochs=2, **QUIET)
    assert int(model.optimizer.iterations) == updates
