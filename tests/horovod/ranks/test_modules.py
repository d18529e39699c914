"""Horovod's conventions. Where Horovod itself still works, it is the reference."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
import hvdtape.keras as standalone
import hvdtape.tensorflow as horovod
import hvdtape.tensorflow.keras as for_keras
from tests.support.models import (
    Scalar,
    assert_close,
    assert_same_weights,
    compiled,
    dense,
    mlp,
    regression,
)
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    on_horovod,
    several_ranks,
    sgd,
    slow,
    weight,
)


def results_and_gradients(module, x):
    calls = [
        lambda: module.allreduce(x, None, "", "", module.Compression.fp16, module.Sum, 0.5, 4.0),
        lambda: module.allgather(x[: RANK + 1]),
        lambda: module.broadcast(x, SIZE - 1),
        lambda: module.alltoall(x[:SIZE]),
        lambda: module.reducescatter(x),
        lambda: module.reducescatter(x, op=module.Sum),
    ]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        results = [call() for call in calls]
        losses = [result * OWN for result in results]
    whole = tf.cast(x, tf.int32) * tf.cast((-1) ** np.arange(SIZE + 1), tf.int32) + RANK % 2
    results += [
        module.allreduce(whole),
        module.allreduce(whole, op=module.Sum, prescale_factor=0.5),
    ]
    return [results, [tape.gradient(loss, x) for loss in losses]]


@on_horovod
def test_results_and_gradients_are_those_of_horovod(mode):
    import horovod.tensorflow as installed

    x = tf.range(1.0, SIZE + 2) * OWN
    found = mode(lambda x: results_and_gradients(horovod, x))(x)
    assert_close(found, results_and_gradients(installed, x))


@on_horovod
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_scaled_sums_have_horovods_bits(dtype):
    import horovod.tensorflow as installed

    values = np.random.default_rng(0).uniform(-100, 100, (2 * SIZE, 40))
    x = tf.constant(values * (1e6 if "int" in dtype else 1) * (RANK < 2), dtype=tf.float64)
    x = tf.cast(x * OWN, dtype)
    for factor in ({"prescale_factor": np.pi / 10}, {"postscale_factor": np.pi / 10}):
        theirs = installed.allreduce(x, op=installed.Sum, **factor).numpy()
        whole = horovod.allreduce(x, op=horovod.Sum, **factor)
        part = horovod.reducescatter(x, op=horovod.Sum, **factor)
        assert whole.numpy().tobytes() == theirs.tobytes()
        assert part.numpy().tobytes() == theirs[2 * RANK : 2 * RANK + 2].tobytes()


@pytest.mark.contract
@pytest.mark.parametrize("dtype", [tf.int8, tf.int32, tf.int64])
def test_an_average_of_integers_does_not_overflow(mode, dtype):
    own = tf.constant([[dtype.max, dtype.min, -LAST]] * SIZE, dtype)
    for average in mode(lambda x: [hvd.allreduce(x), hvd.reducescatter(x)])(own):
        assert (average.dtype, average[0].numpy().tolist()) == (dtype, [dtype.max, dtype.min, -1])


def test_integers_keep_their_type_unless_they_are_a_sparse_average():
    slices = tf.IndexedSlices(tf.constant([-3 * SIZE * (RANK == 0) - LAST]), tf.constant([1]))
    narrow, sparse = horovod.grouped_allreduce([tf.constant(100, tf.int8), slices])
    assert (narrow.dtype, sparse.dtype) == (tf.int8, tf.float64)
    assert_close([narrow, sparse.values], [100, [-3 - 1 / SIZE]])
    assert horovod.allreduce(slices, op=horovod.Sum).dtype == tf.int32


@several_ranks
@pytest.mark.contract
@pytest.mark.parametrize("shape", [None, slow([None])], ids=str)
def test_a_mismatch_is_a_failed_precondition(any_mode, shape):
    def reduce(x):
        return horovod.allreduce(x[: tf.size(tf.where(x > 0))] if shape else x)

    with pytest.raises(tf.errors.FailedPreconditionError, match="Ranks disagree on tensor 0"):
        any_mode(reduce)(tf.ones([1 + LAST]))
    assert_close(any_mode(reduce)(tf.constant([OWN])), [MEAN])


@several_ranks
def test_so_is_one_in_the_optimizer():
    w, optimizer = weight([0.0] * (1 + LAST)), horovod.DistributedOptimizer(sgd())
    with pytest.raises(tf.errors.FailedPreconditionError, match="Ranks disagree"):
        tf.function(lambda: optimizer.apply([w + 1], [w]))()
    assert not w.numpy().any()


def test_the_tape_scales_local_gradients_and_reduces_those_of_tensors(mode):
    layer, w = dense(1, 0, use_bias=False), weight()
    layer.build((1, 1))

    @mode
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = OWN * (layer.kernel + w + x)
        tape = horovod.PartialDistributedGradientTape(tape, local_layers=layer)
        local, shared = tape.get_local_and_global_gradients(loss, [w, layer.kernel, x], None, True)
        assert local[0][0] is layer.kernel
        return [[gradient for _, gradient in pairs] for pairs in (local, shared)]

    assert_close(step(tf.constant(0.0)), [[[[OWN / SIZE]]], [MEAN, MEAN]])


@pytest.mark.parametrize("module", [hvd, standalone], ids=lambda module: module.__name__)
def test_a_partial_optimizer_scales_once(module):
    local, w = Scalar(), weight()
    optimizer = module.PartialDistributedOptimizer(sgd(), local_layers=[local])
    for tape in (tf.GradientTape(), hvd.PartialDistributedGradientTape(local_layers=local)):
        with tape:
            loss = local.w * OWN + w * OWN
        optimizer.apply(tape.gradient(loss, [local.w, w]), [local.w, w])
    assert_close([local.w.numpy(), w.numpy()], [-2 * OWN / SIZE, -2 * MEAN])


class Sharded(keras.layers.Layer):
    """Multiplies each sample by the sum of one number from each rank."""

    def __init__(self):
        super().__init__()
        self.part = self.add_weight((), "ones")

    def call(self, x):
        return x * tf.reduce_sum(hvd.alltoall(tf.fill([SIZE], self.part)))


def test_in_fit_a_sharded_variable_is_trained_by_every_ranks_samples():
    layer = Sharded()
    model = keras.Sequential([layer])
    optimizer = hvd.PartialDistributedOptimizer(sgd(), local_layers=layer)
    hvd.distribute(compiled(model, optimizer, loss=lambda _, found: found, run_eagerly=True))
    x = np.arange(SIZE + 1, dtype="float32")[:, None]
    model.train_on_batch(*hvd.shard((x, x)))
    assert_close(layer.part.numpy(), 1 - x.mean())


@pytest.mark.parametrize("module", [for_keras, standalone], ids=lambda module: module.__name__)
def test_the_keras_modules_return_arrays(module):
    found = [
        module.allreduce(value=OWN, op=module.Sum),
        module.allgather([OWN]),
        module.broadcast(np.array([OWN]), 0),
        module.reducescatter([OWN] * SIZE),
    ]
    assert all(isinstance(value, np.ndarray) for value in found)
    assert_close([value.numpy() for value in found], [TOTAL, 2 * np.arange(SIZE) + 1, [1], [MEAN]])
    assert_close(tf.function(module.allreduce)(OWN), MEAN)


@pytest.mark.slow
def test_a_keras_script_with_only_its_imports_changed(tmp_path):
    class Subclass(horovod.SyncBatchNormalization):
        pass

    data, options = regression(2 * SIZE), {"epochs": 2, "verbose": 0}
    optimizer = for_keras.DistributedOptimizer(
        keras.optimizers.SGD(0.1, 0.9), None, "", "", for_keras.Compression.none
    )
    model = compiled(mlp(RANK, middle=Subclass(fused=False)), optimizer, run_eagerly=True)
    state = for_keras.elastic.KerasState(model, batch=0, epoch=RANK)
    callbacks = [
        for_keras.elastic.UpdateEpochStateCallback(state),
        for_keras.elastic.UpdateBatchStateCallback(state),
        for_keras.elastic.CommitStateCallback(state),
    ]

    @for_keras.elastic.run
    def train(state):
        model.fit(*hvd.shard(data), callbacks=callbacks, **options)

    train(state)
    state.epoch = 7
    model.set_weights([np.zeros_like(value) for value in model.get_weights()])
    state.restore()
    reference = mlp(middle=keras.layers.BatchNormalization())
    compiled(reference, keras.optimizers.SGD(0.1, 0.9), run_eagerly=True).fit(*data, **options)
    assert_same_weights(model, reference, 1e-5)
    assert (state.epoch, state.batch) == (2, 0)
