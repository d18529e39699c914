"""PowerSGD, held against the paper's algorithm in NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._ops.codecs.state import named_parts
from tests.support.models import (
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    dense,
    regression,
)
from tests.support.world import LAST, MEAN, OWN, RANK, SIZE, several_ranks, sgd, slow, weight

pytestmark = several_ranks
SHAPE = (12, 10)


def drawn(step, shape=SHAPE):
    """Every rank's gradient."""
    return np.random.default_rng(step).normal(size=(SIZE, *shape)).astype("float32")


def paper(steps, rank):
    """Algorithms 1 and 2, without momentum. Each step holds every rank's gradient."""
    q = np.random.default_rng(0).standard_normal((rank, steps[0].shape[2]), np.float32).T
    errors = np.zeros(steps[0].shape)
    for gradients in steps:
        deltas = gradients + errors
        p = np.linalg.qr((deltas @ q).mean(axis=0))[0]
        own = deltas.transpose(0, 2, 1) @ p
        errors, q = deltas - p @ own.transpose(0, 2, 1), own.mean(axis=0)
        yield p @ q.T


def reducer(variables, codec, wrap=lambda function: function, **options):
    def reduce(gradients, samples=None):
        with hvd.DistributedGradientTape(compression=codec, **options) as tape:
            outputs = [tf.convert_to_tensor(variable) for variable in variables]
        return tape.gradient(outputs, variables, list(gradients), weight=samples)

    return wrap(reduce)


def residual(variable):
    return named_parts([variable])["codec.0.residual"].numpy()


def assert_same_bits(value):
    assert len(set(hvd.allgather_object(np.asarray(value).tobytes()))) == 1


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.parametrize("any_mode", ["eager", "graph", "xla"], indirect=True)
def test_it_is_the_papers_algorithm_after_its_exact_steps(any_mode):
    shapes = [SHAPE, (2, 6, 10), (7,), (2, 3)]
    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]
    reduce = reducer(variables, hvd.Compression.powersgd(2, start_step=1), any_mode)
    steps = [[drawn(10 * step + i, shape) for i, shape in enumerate(shapes)] for step in range(4)]
    papers = [paper([step[i].reshape(SIZE, *SHAPE) for step in steps[1:]], 2) for i in (0, 1)]
    for number, step in enumerate(steps):
        expected, before = [everyone.mean(axis=0) for everyone in step], hvd.stats().bytes_sent
        found = reduce([tf.constant(everyone[RANK]) for everyone in step])
        if number:
            expected[:2] = next(papers[0]), next(papers[1]).reshape(shapes[1])
            values = 2 * 2 * sum(SHAPE) + 7 + 6 + 2
            sent = hvd.stats().bytes_sent - before
            assert sent == pytest.approx(4 * values * 2 * (SIZE - 1) / SIZE, abs=1)
        assert_close(found, expected, 1e-4)
        assert_same_bits(found[0])


@pytest.mark.slow
def test_a_gradient_of_low_rank_comes_back_exactly_at_any_size():
    w = tf.Variable(tf.zeros(SHAPE))
    left, rights = drawn(0, (12, 2))[0], drawn(1, (2, 10))
    for rank, size, op in [(2, 1e-30, hvd.Average), (3, 1e30, hvd.Sum)]:
        reduce = reducer([w], hvd.Compression.powersgd(rank, start_step=0), op=op)
        everyone = (left @ rights * size).astype("float32")
        expected = everyone.sum(axis=0) if op == hvd.Sum else everyone.mean(axis=0)
        assert not reduce([tf.zeros(SHAPE)])[0].numpy().any()
        for _ in range(2):
            assert_close(reduce([tf.constant(everyone[RANK])])[0], expected, 1e-5)


@pytest.mark.slow
def test_what_was_applied_adds_up_to_the_true_gradients_with_uneven_weights():
    w = tf.Variable(tf.zeros(SHAPE))
    reduce = reducer([w], hvd.Compression.powersgd(2, start_step=0), tf.function)
    applied, true = np.zeros(SHAPE), np.zeros(SHAPE)
    for step in range(200):
        samples = np.random.default_rng(step).integers(0, 50, SIZE) * (step % 7 > 0)
        everyone = drawn(0) + drawn(step) / 4
        own = everyone[RANK] if samples[RANK] else np.full(SHAPE, np.nan, "float32")
        applied += reduce([tf.constant(own)], tf.constant(samples[RANK]))[0]
        true += np.average(everyone, axis=0, weights=samples) if samples.any() else 0
    assert_close(applied + hvd.allreduce(residual(w)), true, 1e-4)
    assert_close(applied, true, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("through", ["hook", "tape"])
def test_the_residual_follows_the_loss_scale_and_ignores_an_overflow(through):
    w, bias, table = weight(np.zeros(SHAPE, "float32")), weight([0.0]), weight([[0.0]] * 4)
    codec = hvd.Compression.powersgd(2, start_step=0)
    scaling = keras.optimizers.LossScaleOptimizer(sgd(), 1024.0, dynamic_growth_steps=2)
    optimizer = hvd.DistributedOptimizer(scaling, compression=codec)
    optimizer.build([w, bias, table])

    @tf.function
    def step(own, factors):
        tape = (
            tf.GradientTape()
            if through == "hook"
            else hvd.DistributedGradientTape(compression=codec)
        )
        with tape:
            terms = [w * own, bias, tf.gather(table, [1])]
            loss = optimizer.scale_loss(tf.tensordot(list(map(tf.reduce_sum, terms)), factors, 1))
        optimizer.apply(tape.gradient(loss, [w, bias, table]))

    overflows = {1: 0, 4: 1, 5: 2}
    for number in range(9):
        factors = [np.inf if LAST and overflows.get(number) == place else 1.0 for place in range(3)]
        step(drawn(number)[RANK], tf.constant(factors))
    good = [drawn(number) for number in range(9) if number not in overflows]
    assert float(scaling.dynamic_scale) != 1024
    assert_close(w, -sum(paper(good, 2)), 1e-4)


@pytest.mark.slow
def test_a_window_is_compressed_once_and_the_name_keeps_its_state():
    w = weight(np.zeros(SHAPE, "float32"))
    codec = hvd.Compression.powersgd(2, start_step=0)
    optimizer = hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2), compression=codec)
    for number in range(4):
        optimizer.apply([tf.constant(drawn(number)[RANK])], [w])
    assert_close(w, -sum(paper([(drawn(n) + drawn(n + 1)) / 2 for n in (0, 2)], 2)), 1e-4)
    v = tf.Variable(tf.zeros([40, 40]))
    for _ in range(2):
        assert_close(reducer([v], "powersgd")([tf.fill(v.shape, OWN)])[0], tf.fill(v.shape, MEAN))
    assert int(named_parts([v])["codec.0.steps"]) == 2


@pytest.mark.parametrize(
    "options", [{"jit_compile": False}, slow({"jit_compile": True}), slow({"run_eagerly": True})]
)
@pytest.mark.slow
def test_a_resumed_fit_with_an_idle_rank_equals_an_unbroken_one(shared_folder, options):
    data = batches(*regression(6 - 2 * LAST, RANK), size=2)

    def train(*callbacks):
        model = keras.Sequential([keras.Input((4,)), dense(9, 0, activation="tanh"), dense(1, 1)])
        codec = hvd.Compression.powersgd(1, start_step=2)
        hvd.distribute(compiled(model, **options), compression=codec)
        model.fit(data, epochs=3, verbose=0, shuffle=False, callbacks=list(callbacks))
        return model

    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    backup = keras.callbacks.BackupAndRestore(str(shared_folder / "backup"))
    with pytest.raises(KeyboardInterrupt):
        train(backup, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    unbroken = train()
    assert np.abs(residual(unbroken.weights[0])).max() > 1e-2
    assert_same_weights(train(backup), unbroken, 1e-5)


def test_a_state_holds_the_codecs():
    w = tf.Variable(tf.zeros(SHAPE))
    reduce = reducer([w], hvd.Compression.powersgd(1, start_step=0))
    reduce([tf.constant(drawn(0)[RANK])])
    state = hvd.elastic.TensorFlowState([w])
    first = reduce([tf.constant(drawn(1)[RANK])])
    state.restore()
    assert_close(reduce([tf.constant(drawn(1)[RANK])]), first)


def test_what_has_no_variable_is_refused():
    with pytest.raises(ValueError, match="keeps state for each variable"):
        hvd.allreduce(tf.ones(SHAPE), compression="powersgd")
    with pytest.raises(ValueError, match="keeps state for each variable"):
        reducer([weight(1.0)], "powersgd", op=hvd.Adasum)([tf.constant(1.0)])
    with pytest.raises(ValueError, match=r"rank=0 cannot be used.*1 or more"):
        hvd.Compression.powersgd(0)
