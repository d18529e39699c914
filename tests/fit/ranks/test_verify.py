"""`hvd.verify` passes right steps, catches wrong ones, and changes nothing."""

import contextlib

import keras
import pytest
import tensorflow as tf
from hypothesis import given, seed
from hypothesis import strategies as st

import hvdtape as hvd
from tests.fit.ranks.test_losses import drawn
from tests.support.models import assert_close, compiled, mlp, regression
from tests.support.world import RANK, SIZE, logged, many_draws, several_ranks, slow

pytestmark = several_ranks
QUIET = {"verbose": 0, "shuffle": False}
layers, MSE = keras.layers, keras.losses.MeanSquaredError


def mean_error(y, prediction):
    return tf.reduce_mean((y - prediction) ** 2)


def clipped(gradients):
    return tf.clip_by_global_norm(gradients, 1e-2)[0]


def stepping(loss=None, tape=tf.GradientTape, change=list, logs=dict, **switch):
    class Custom(keras.Model):
        def train_step(self, data):
            x, y = data
            with tape() as recording:
                prediction = self(x, training=True)
                value = loss(y, prediction) if loss else self.compute_loss(x, y, prediction)
                scaled = self.optimizer.scale_loss(value)
            gradients = change(recording.gradient(scaled, self.trainable_variables))
            self.optimizer.apply(gradients, self.trainable_variables, **switch)
            return logs({"loss": value})

    return Custom


SKIP = {"skip_gradients_aggregation": True}
RIGHT = {
    "stock": keras.Model,
    "compiled loss": stepping(),
    "own mean": stepping(mean_error),
    "clip after": stepping(mean_error, hvd.DistributedGradientTape, clipped, **SKIP),
    "by hand": stepping(mean_error, change=hvd.grouped_allreduce, **SKIP),
    "gathered": stepping(lambda y, p: tf.sqrt(mean_error(hvd.allgather(y), hvd.allgather(p)))),
}
WRONG = {
    "sum": (stepping(MSE(reduction="sum")), "is a sum over samples.*1/N"),
    "clip before": (stepping(mean_error, change=clipped), "does not split by samples"),
    "root": (stepping(lambda y, p: tf.sqrt(mean_error(y, p))), "does not split by samples"),
    "divided": (stepping(lambda y, p: mean_error(y, p) / hvd.size()), f"{1 / SIZE:.3g} times"),
    "unreduced": (stepping(mean_error, **SKIP), "is not reduced"),
    "added": (stepping(mean_error, lambda: hvd.DistributedGradientTape(op="sum")), "N times"),
    "log": (stepping(logs=lambda logs: {"root": tf.sqrt(logs["loss"])}), "the log 'root'.*A log"),
}
MIDDLES = {
    "plain": lambda: None,
    "dropout": lambda: layers.Dropout(0.5),
    "batch norm": layers.BatchNormalization,
    "synchronized": hvd.SyncBatchNormalization,
}
JOINING = ("batch norm", "synchronized")
SETTINGS = st.fixed_dictionaries(
    {
        "middle": st.sampled_from(list(MIDDLES)),
        "compression": st.sampled_from(["none", "int8", "powersgd"]),
        "accumulation": st.sampled_from([None, 2]),
        "policy": st.sampled_from(["float32", "float32", "mixed_float16"]),
        "eager": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


def state_of(model):
    groups = (model.variables, model.optimizer.variables, model.metrics_variables)
    return {id(v): v.numpy().tobytes() for group in groups for v in group}


@pytest.mark.parametrize("examples", [slow(1), many_draws(3)])
@pytest.mark.parametrize("name", [*RIGHT, *WRONG])
def test_every_right_step_passes_and_every_wrong_one_is_caught(name, examples):
    kind, cause = WRONG.get(name, (RIGHT.get(name), None))

    @seed(name)
    @drawn(examples + 1)
    @given(SETTINGS)
    def check(settings):
        if not settings["seed"]:  # The first example is always the plainest.
            return
        is_half = settings["policy"] != "float32" and not cause
        keras.mixed_precision.set_global_policy("mixed_float16" if is_half else "float32")
        try:
            model = mlp(settings["seed"] + RANK, kind, MIDDLES[settings["middle"]]())
            if is_half:
                model = kind(model.input, layers.Identity(dtype="float32")(model.output))
            optimizer = keras.optimizers.Adam(gradient_accumulation_steps=settings["accumulation"])
            compiled(model, optimizer, metrics=["mae"], run_eagerly=settings["eager"])
        finally:
            keras.mixed_precision.set_global_policy("float32")
        before = state_of(hvd.distribute(model, compression=settings["compression"]))
        x, y = regression(5, settings["seed"] + RANK)
        # Where the forward pass joins the ranks, their parts alone show no cause.
        pattern = "differs from one process's" if settings["middle"] in JOINING else cause
        with pytest.raises(RuntimeError, match=pattern) if cause else contextlib.nullcontext():
            unchecked = hvd.verify(model, x, y * (1 + 4 * RANK), batch_size=2, epochs=3)
            assert len(unchecked) == (settings["middle"] == "dropout"), unchecked
        assert before.items() <= state_of(model).items()

    check()


class Counting(layers.Layer):
    def build(self, shape):
        self.total = self.add_weight((), "zeros", trainable=False, name="total")

    def call(self, x):
        self.total.assign_add(tf.reduce_sum(tf.abs(x)))
        return x


def test_a_layers_state_is_compared():
    model = hvd.distribute(compiled(mlp(middle=Counting()), run_eagerly=True))
    with pytest.raises(RuntimeError, match=r"the change of '.*total' by \d+.*aggregation='sum'"):
        hvd.verify(model, *regression(4, RANK))


@pytest.mark.slow
def test_training_goes_on_as_if_nothing_had_been_checked():
    calls = tf.Variable(0)

    @tf.function
    def noisy_error(y, prediction):
        calls.assign_add(1)
        return hvd.allreduce(mean_error(y, prediction))

    def train(verify):
        calls.assign(0)
        model = mlp(kind=stepping(noisy_error), middle=layers.Dropout(0.3, seed=RANK))
        hvd.distribute(compiled(model, keras.optimizers.SGD(0.1, 0.9)), verify=verify)
        data = tf.data.Dataset.from_tensor_slices(regression(6, RANK)).shuffle(6, seed=1).batch(2)
        if verify:
            assert len(hvd.verify(model, data)) == 1
        history = model.fit(data, epochs=2, **QUIET).history
        return history, model.get_weights(), int(calls)

    assert_close(train(verify=True), train(verify=False))


def noise(y, prediction):
    return mean_error(y, prediction + tf.random.normal(tf.shape(prediction)))


def fixed_size(y, prediction):
    return mean_error(tf.reshape(y, [2, 1]), prediction)


def writing(y, prediction):
    tf.io.write_file("/nowhere/at/all", "")
    return mean_error(y, prediction)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [(noise, "which are random"), (fixed_size, "does not run eagerly"), (writing, "WriteFile op")],
)
def test_it_says_what_it_could_not_check(loss, reason):
    model = hvd.distribute(compiled(mlp(kind=stepping(loss))))
    with logged() as messages:
        unchecked = hvd.verify(model, *regression(4, RANK))
    assert reason in unchecked[0]
    assert [reason in message for message in messages] == [True] * (RANK == 0)


class HoldsASum(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.criterion(y, y_pred)


@pytest.mark.slow
def test_fit_stops_as_often_as_it_is_called():
    model = compiled(mlp(kind=HoldsASum), run_eagerly=True)
    model.criterion = MSE(reduction="sum")
    hvd.distribute(model)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="is a sum over samples"):
            model.fit(*regression(4, RANK), **QUIET)
    assert int(model.optimizer.iterations) == 0


def test_all_ranks_stop_if_the_trial_fails_on_one():
    def fails_in_the_trial(y, prediction):
        assert not (tf.executing_eagerly() and RANK == 1)
        return mean_error(y, prediction)

    model = hvd.distribute(compiled(mlp(kind=stepping(fails_in_the_trial))))
    with pytest.raises(RuntimeError, match="cannot compare this step"):
        model.fit(*regression(2, RANK), **QUIET)
    assert hvd.allreduce(1, hvd.Sum) == SIZE


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"metrics": ["mae", keras.metrics.RootMeanSquaredError()]}, False),
        ({"metrics": [mean_error]}, False),
        ({"loss": mean_error}, True),
    ],
)
def test_a_stock_model_pays_nothing(options, runs):
    model, before = hvd.distribute(compiled(mlp(), run_eagerly=True, **options)), hvd.stats()
    model.fit(*regression(4, RANK), **QUIET)
    assert hvd.stats().reductions - before.reductions == 1 + runs


def loop_step(model, loss=mean_error, weighted=True, **options):
    @tf.function
    def gradients(x, y):
        with hvd.DistributedGradientTape(compression="int8", **options) as tape:
            value = loss(y, model(x, training=True))
        weight = tf.shape(x)[0] if weighted else None
        return tape.gradient(value, model.trainable_variables, weight=weight)

    return gradients


@pytest.mark.contract
@pytest.mark.slow
def test_a_custom_loop():
    model, even, uneven = mlp(), regression(4, RANK), regression(2 + (RANK == 0), RANK)
    assert hvd.verify(step := loop_step(model), *uneven) == []
    assert len(set(hvd.allgather_object(step(*even)[0].numpy().tobytes()))) == 1
    assert hvd.verify(loop_step(model, weighted=False), *uneven) == []
    with pytest.raises(RuntimeError, match=r"gradient number 0 by .* N times too much"):
        hvd.verify(loop_step(model, weighted=False, op="sum"), *even)
    with pytest.raises(RuntimeError, match=r"Call hvd\.broadcast_variables"):
        hvd.verify(loop_step(mlp(RANK)), *even)
    normalizing = mlp(middle=layers.BatchNormalization())
    assert "call hvd.distribute" in hvd.verify(loop_step(normalizing), *even)[0]
    assert hvd.verify(loop_step(hvd.distribute(normalizing)), *even) == []
    assert not normalizing.non_trainable_weights[0].numpy().any()


def test_bad_input():
    model, data = compiled(mlp()), regression(4)
    with pytest.raises(ValueError, match=r"call hvd\.distribute"):
        hvd.verify(model, *data)
    with pytest.raises(TypeError, match="no option 'epoch'"):
        hvd.verify(hvd.distribute(model), *data, epoch=1)
    with pytest.raises(TypeError, match="use up a batch"):
        hvd.verify(model, (batch for batch in [data]))
