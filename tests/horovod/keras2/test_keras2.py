"""Horovod's scripts on `tf_keras`, against one process of it. Every rank runs this file."""

import copy
import shutil
import tempfile
from pathlib import Path

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

import hvdtape
import hvdtape.keras as standalone
import hvdtape.tensorflow as horovod
import hvdtape.tensorflow.keras as hvd
from tests.support.models import assert_close, regression

RANK, SIZE = hvd.rank(), hvd.size()
OWN, MEAN, LAST = 2.0 * RANK + 1, float(SIZE), RANK == SIZE - 1
LossScale = keras.mixed_precision.LossScaleOptimizer
either_kind = pytest.mark.parametrize(
    "kind", [keras.optimizers, keras.optimizers.legacy], ids=["new", "legacy"]
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


legacy_when_slow = pytest.mark.parametrize(
    "kind", [keras.optimizers, slow(keras.optimizers.legacy)], ids=["new", "legacy"]
)


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    return tf.function if request.param == "graph" else lambda function: function


@pytest.fixture
def folder():
    path = Path(horovod.broadcast_object(tempfile.mkdtemp() if RANK == 0 else None))
    yield path
    hvdtape.barrier()
    if RANK == 0:
        shutil.rmtree(path)


def mlp(optimizer, seed=0, middle=(), has_input=True, **options):
    def dense(units, offset):
        start = keras.initializers.GlorotUniform(10 * seed + offset)
        return keras.layers.Dense(units, "tanh", kernel_initializer=start)

    model = keras.Sequential([*[keras.Input((4,))] * has_input, dense(3, 1), *middle, dense(1, 2)])
    model.compile(optimizer, "mse", experimental_run_tf_function=False, **options)
    return model


def fit(model, data, batch, callbacks=(), epochs=2):
    """`batch` is that of all ranks together."""
    own = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    return model.fit(*hvdtape.shard(data), batch // SIZE, epochs, 0, own, shuffle=False).history


def fit_alone(model, data, batch, epochs=2):
    return model.fit(*data, batch, epochs, 0, shuffle=False).history


class Climb(keras.optimizers.legacy.Optimizer):
    def _resource_apply_dense(self, grad, var, apply_state=None):
        return var.assign_add(0.01 * grad)

    def get_config(self):
        return super().get_config()


class Sign(keras.optimizers.SGD):
    def update_step(self, gradient, variable):
        super().update_step(tf.sign(gradient), variable)


OPTIMIZERS = {
    "SGD": lambda: keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.2),
    "AdamW": lambda: keras.optimizers.AdamW(0.01, clipvalue=0.1, use_ema=True),
    "legacy SGD": lambda: keras.optimizers.legacy.SGD(0.1, 0.9, clipnorm=0.1),
    "legacy Adam": lambda: keras.optimizers.legacy.Adam(0.01),
    "a subclass": lambda: Sign(0.01),
    "a legacy subclass": lambda: Climb("climb"),
}


@pytest.mark.parametrize(
    "name", [n if "Adam" not in n and n != "a subclass" else slow(n) for n in OPTIMIZERS]
)
def test_fit_equals_one_process(name):
    data, reference = regression(8 * SIZE), mlp(OPTIMIZERS[name]())
    model = mlp(hvd.DistributedOptimizer(OPTIMIZERS[name]()), RANK, steps_per_execution=2)
    history = fit(model, data, 2 * SIZE, [hvd.callbacks.MetricAverageCallback()])
    assert_close(history["loss"], fit_alone(reference, data, 2 * SIZE)["loss"], 1e-5)
    assert_close(model.get_weights(), reference.get_weights(), 1e-5)


@either_kind
@pytest.mark.parametrize("scaling", [slow("none"), slow("inside"), "outside"])
def test_a_window_is_one_reduction_and_one_update(kind, scaling):
    data, reference = regression(8 * SIZE), mlp(kind.SGD(0.1, 0.9))
    optimizer = LossScale(kind.SGD(0.1, 0.9)) if scaling == "inside" else kind.SGD(0.1, 0.9)
    hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, average_aggregated_gradients=1)
    model = mlp(LossScale(optimizer) if scaling == "outside" else optimizer, RANK)
    before = hvdtape.stats().reductions
    fit(model, data, 2 * SIZE)
    assert hvdtape.stats().reductions - before == 4
    assert int(optimizer.iterations) == 8  # As in Horovod, it counts batches.
    fit_alone(reference, data, 4 * SIZE)
    assert_close(model.get_weights(), reference.get_weights(), 1e-5)


@either_kind
def test_gradients_are_reduced_once_unless_that_is_skipped(kind, mode):
    def after(step):
        w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(kind.SGD(1.0), op=hvd.Sum)
        mode(lambda: step(optimizer, w) and None)()
        return -w.numpy()

    def computed(optimizer, w):
        compute = getattr(optimizer, "compute_gradients", None) or optimizer._compute_gradients
        return compute(lambda: w * OWN, [w])

    def taped(w):
        with tf.GradientTape() as tape:
            loss = w * OWN
        return [(horovod.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, w), w)]

    def apply(pairs, **switch):
        return lambda o, w: [o.apply_gradients(pairs(o, w), **switch)]

    def own(optimizer, w):
        return [(tf.constant(OWN), w)]

    older, newer = {"experimental_aggregate_gradients": False}, {"skip_gradients_aggregation": True}
    summed = [
        lambda o, w: [o.minimize(lambda: w * OWN, [w])],
        apply(own),
        apply(computed),
        apply(computed, **older),
        apply(lambda o, w: taped(w)),
    ]
    assert [after(step) for step in summed] == [SIZE**2] * len(summed)
    assert [after(apply(own, **switch)) for switch in (older, newer)] == [OWN, OWN]


@either_kind
@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.parametrize("overflows", ["shared", "local"])
def test_an_overflow_on_one_rank_is_skipped_by_all(kind, mode, is_outside, overflows):
    shared, local, inner = tf.Variable(0.0), tf.Variable(0.0), kind.SGD(1.0)
    hooked = hvd.DistributedOptimizer(inner if is_outside else LossScale(inner), op=hvd.Sum)
    hooked.register_local_var(local)
    optimizer = LossScale(hooked) if is_outside else hooked
    step = mode(
        lambda a, b: [optimizer.minimize(lambda: shared * a + local * b, [shared, local]), a][1]
    )
    slopes = {"shared": OWN, "local": OWN, overflows: np.inf if LAST else OWN}
    step(*map(tf.constant, slopes.values()))
    assert (shared.numpy(), local.numpy(), optimizer.loss_scale.numpy()) == (0, 0, 2**14)
    step(tf.constant(OWN), tf.constant(OWN))
    assert_close([shared.numpy(), local.numpy()], [-(SIZE**2), -OWN / SIZE])


@legacy_when_slow
@pytest.mark.parametrize("passes", [1, 2])
def test_sparse_gradients_with_compression(kind, mode, passes):
    table = tf.Variable(tf.zeros([SIZE + 1, 1]))
    optimizer = hvd.DistributedOptimizer(
        kind.SGD(1.0), compression=hvd.Compression.fp16, backward_passes_per_step=passes
    )

    @mode
    def step():
        optimizer.minimize(lambda: 1e5 * tf.gather(table, [RANK, SIZE]), [table])

    for _ in range(passes):
        step()
    assert_close(table.numpy()[:, 0] / passes, [-1e5 / SIZE] * SIZE + [-1e5], 1e-3)


@pytest.mark.slow
def test_mixed_precision_as_compile_sets_it_up():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = mlp(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), RANK)
        reference, data = mlp(keras.optimizers.SGD(0.1)), regression(8 * SIZE)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    for each in (model, reference):
        each.optimizer._loss_scale.current_loss_scale.assign(8)
    fit(model, data, 4 * SIZE)
    fit_alone(reference, data, 4 * SIZE)
    assert_close(model.get_weights(), reference.get_weights(), 2e-2)
    hvdtape.assert_in_sync(model.weights)


def test_local_layers_and_their_slots_stay_apart():
    model = mlp("sgd", RANK)
    optimizer = standalone.PartialDistributedOptimizer(
        keras.optimizers.Adam(), local_layers=model.layers[0]
    )
    model.compile(optimizer, "mse")
    for _ in range(2):
        fit(model, regression(4 * SIZE), 2 * SIZE, epochs=1)
    hvd.elastic.KerasState(model).sync()
    kinds = [len(set(horovod.allgather_object(v.numpy().tobytes()))) for v in optimizer.variables]
    assert kinds == [1, *[SIZE] * 4, *[1] * 4]
    hvdtape.assert_in_sync(model.layers[1].weights)


def test_the_broadcast_takes_any_root_and_leaves_local_variables():
    model = mlp("rmsprop", RANK)
    model.trainable = False
    model.compile("rmsprop", "mse")
    local = model.layers[0].weights
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(SIZE - 1, local_variables=local)
    model.fit(*regression(2), callbacks=[callback], verbose=0)
    own, last = (mlp("sgd", rank).get_weights() for rank in (RANK, SIZE - 1))
    assert_close(model.get_weights(), own[:2] + last[2:], 0)


def test_a_model_that_its_first_step_builds_is_broadcast_after_it():
    model = mlp(hvd.DistributedOptimizer(keras.optimizers.Adam()), RANK, has_input=False)
    fit(model, regression(4 * SIZE), 2 * SIZE)
    hvdtape.assert_in_sync([*model.weights, *model.optimizer.variables])


@legacy_when_slow
def test_the_warm_up_corrects_the_momentum_as_horovod_does(kind):
    data, model = regression(4 * SIZE), mlp(hvd.DistributedOptimizer(kind.SGD(0.2, 0.9)), RANK)
    history = fit(model, data, 2 * SIZE, [hvd.callbacks.LearningRateWarmupCallback(0.2, 2)])
    reference, rate = mlp(keras.optimizers.legacy.SGD(0.2, 0.9)), 0.2
    for step in range(4):
        old, rate = rate, 0.2 * (1 + (step + 1) / 4 * (SIZE - 1)) / SIZE
        reference.optimizer.learning_rate, reference.optimizer.momentum = rate, 0.9 * rate / old
        reference.train_on_batch(*(part.reshape(2, 2 * SIZE, -1)[step % 2] for part in data))
    assert_close(history["lr"][-1], 0.2)
    assert_close(model.get_weights(), reference.get_weights(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (keras.optimizers, "model.keras"),
        slow(keras.optimizers.legacy, "model.h5"),
        slow(keras.optimizers, "model.h5"),
        slow(keras.optimizers, "saved_model"),
        slow(keras.optimizers.legacy, "saved_model"),
    ],
)
def test_files_are_stock_and_training_goes_on_from_them(kind, name, folder):
    data, norm = regression(8 * SIZE), horovod.SyncBatchNormalization(momentum=0.5)
    model = mlp(hvd.DistributedOptimizer(kind.SGD(0.1, 0.9)), RANK, [norm])
    fit(model, data, 4 * SIZE, epochs=1)
    if RANK == 0:
        model.save(folder / name)
    hvdtape.barrier()
    assert type(keras.models.load_model(folder / name).optimizer) is kind.SGD
    loaded = hvd.load_model(folder / name, legacy_opts=kind is keras.optimizers.legacy)
    fit(loaded, data, 4 * SIZE, epochs=1)
    reference = mlp(kind.SGD(0.1, 0.9), 0, [keras.layers.BatchNormalization(momentum=0.5)])
    fit_alone(reference, data, 4 * SIZE, epochs=1)
    reference.save(path := folder / f"{RANK}{name}")  # Not every format keeps the slots.
    fit_alone(reference := keras.models.load_model(path), data, 4 * SIZE, epochs=1)
    assert_close(loaded.get_weights(), reference.get_weights(), 1e-4)


@legacy_when_slow
def test_the_broadcast_brings_what_only_rank_0_has_trained(kind):
    data, reference, model = regression(4 * SIZE), mlp(kind.Adam(0.1)), mlp(kind.Adam(0.1), RANK)
    fit_alone(reference, data, 2 * SIZE)
    if RANK == 0:
        fit_alone(model, data, 2 * SIZE, epochs=1)
    model.compile(hvd.DistributedOptimizer(model.optimizer), "mse")
    fit(model, data, 2 * SIZE, epochs=1)
    assert_close(model.get_weights(), reference.get_weights(), 1e-4)


@pytest.mark.parametrize("weights_only", [False, True])
def test_only_rank_0_writes_the_best_model(folder, weights_only):
    path = folder / f"{RANK}.h5"  # An ending that Keras 3 refuses for weights.
    best = hvd.callbacks.BestModelCheckpoint("mae", 0, weights_only, filepath=path)
    model = mlp(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), metrics=["mae"])
    history = fit(model, regression(4 * SIZE), 2 * SIZE, [best])
    hvdtape.barrier()
    assert [path.name for path in folder.iterdir()] == ["0.h5"]
    assert RANK or best.best == min(history["mae"])


@legacy_when_slow
def test_an_elastic_state_syncs_restores_and_passes_over_finished_batches(kind):
    data = regression(8 * SIZE)
    model = mlp(hvd.DistributedOptimizer(kind.SGD(0.1, 0.9)), RANK)
    state = hvd.elastic.KerasState(model, batch=3 + RANK, epoch=0)
    callbacks = [
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    options = {"callbacks": callbacks, "shuffle": False, "verbose": 0}
    hvd.elastic.run(lambda state: model.fit(*hvdtape.shard(data), 2, 2, **options))(state)
    model.train_on_batch(*data)
    state.restore()
    reference = mlp(kind.SGD(0.1, 0.9))
    reference.train_on_batch(*(part[6 * SIZE :] for part in data))
    fit_alone(reference, data, 2 * SIZE, epochs=1)
    assert (state.epoch, state.batch, int(model.optimizer.iterations)) == (2, 0, 5)
    assert_close(model.get_weights(), reference.get_weights(), 1e-5)


def test_a_step_of_the_users_own_compiles():
    w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    hvdtape.function(lambda: optimizer.minimize(lambda: w * OWN, [w]), jit_compile=True)()
    assert_close(w.numpy(), -MEAN)


@either_kind
def test_a_config_is_that_of_the_stock_optimizer(kind):
    config = copy.deepcopy(kind.Adam().get_config())
    assert hvd.DistributedOptimizer(kind.Adam()).get_config() == pytest.approx(config)


def test_what_needs_keras_3_says_so():
    model, data = (
        mlp(hvd.DistributedOptimizer(keras.optimizers.SGD()), jit_compile=True),
        regression(4),
    )
    for call in (hvdtape.verify, hvdtape.predict, lambda model, x: hvdtape.distribute(model)):
        with pytest.raises(TypeError, match=r"needs Keras 3.*import keras"):
            call(model, data[0])
    with pytest.raises(ValueError, match="need Keras 3"):
        hvdtape.DistributedOptimizer(keras.optimizers.SGD(), shard_optimizer_state=True)
    with pytest.raises(ValueError, match="already hooked"):
        hvd.DistributedOptimizer(LossScale(model.optimizer))
    with pytest.raises(RuntimeError, match="leave jit_compile out"):
        model.train_on_batch(*data)


def test_keras_3_goes_on_working_beside_it(folder):
    model = keras_3.Sequential([keras_3.Input((4,)), hvdtape.SyncBatchNormalization()])
    model.compile("sgd", "mse")
    model.save(path := folder / f"{RANK}.keras")
    assert isinstance(hvd.load_model(path), keras_3.Model)
