"""`weight=` in a custom loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close
from tests.support.world import LAST, RANK, SIZE, mismatch, several_ranks, sgd, slow, weight

# Two ranks have gradients of 1 | 5 and weights of 3 | 1.
GRADIENTS, WEIGHTS = 4.0 * np.arange(SIZE) + 1, np.array([3, *[1] * (SIZE - 1)])
EXPECTED = np.average(GRADIENTS, weights=WEIGHTS)


def through(way, w, **options):
    """A step that takes a gradient and its weight."""
    optimizer = sgd() if way == "tape" else hvd.DistributedOptimizer(sgd(), **options)

    def step(local, count):
        with hvd.DistributedGradientTape(**options) if way == "tape" else tf.GradientTape() as tape:
            loss = w * local
        if way == "tape":
            optimizer.apply([tape.gradient(loss, w, weight=count)], [w])
        elif way == "apply":
            optimizer.apply([tape.gradient(loss, w)], [w], weight=count)
        else:
            optimizer.apply_gradients([(tape.gradient(loss, w), w)], weight=count)

    return step


@pytest.mark.parametrize(
    "way", [pytest.param("tape", marks=pytest.mark.contract), "apply", slow("apply_gradients")]
)
def test_the_average_is_weighted_in_one_round(any_mode, way):
    through(way, weight())(1.0, 1)  # A first step may also compare the data of earlier tests.
    w = weight()
    step, before = any_mode(through(way, w)), hvd.stats().collectives
    step(tf.constant(GRADIENTS[RANK], tf.float32), tf.constant(WEIGHTS[RANK]))
    assert_close(w.numpy(), -EXPECTED)
    assert hvd.stats().collectives - before == (SIZE > 1)


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_sparse_gradients_and_weights_that_16_bits_cannot_hold(compression):
    table = tf.Variable(tf.zeros([SIZE, 1]))
    with hvd.DistributedGradientTape(compression=compression) as tape:
        loss = tf.gather(table, [RANK])
    found = tape.gradient(loss, table, weight=WEIGHTS[RANK] * 1_000_001)
    assert isinstance(found, tf.IndexedSlices)
    assert_close(tf.convert_to_tensor(found)[:, 0], WEIGHTS / WEIGHTS.sum(), 1e-3)


@pytest.mark.parametrize("way", ["tape", "apply"])
def test_zero_is_allowed_and_a_bad_weight_raises_on_every_rank(mode, way):
    w = weight()
    step = mode(through(way, w))
    step(tf.constant(np.nan if RANK else 2.0), tf.constant(0.0 if RANK else 7.0))
    step(tf.constant(np.nan), tf.constant(0.0))
    for bad in (-1.0, np.nan):
        with pytest.raises((ValueError, tf.errors.OpError), match="negative or not finite"):
            step(tf.constant(1.0), tf.constant(bad if LAST else 1.0))
    assert_close(w.numpy(), -2)


@pytest.mark.parametrize("sums", [False, True])
def test_a_window_is_weighted_as_one_batch(mode, sums):
    w, inner = weight(), sgd(gradient_accumulation_steps=None if sums else 2)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, 8.0)
    optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=1 + sums)
    step = mode(lambda local, count: optimizer.apply([8 * local], [w], weight=count))
    for _ in range(2):
        step(tf.constant(GRADIENTS[RANK], tf.float32), tf.constant(WEIGHTS[RANK], tf.int32))
        step(tf.constant(10.0), tf.constant(2))
    mean = (GRADIENTS @ WEIGHTS + 20 * SIZE) / (WEIGHTS.sum() + 2 * SIZE)
    assert_close(w.numpy(), -2 * mean * (1 + sums))


@pytest.mark.parametrize("way", ["tape", "hook"])
def test_a_local_variable_counts_by_its_ranks_weight(way):
    shared, own = weight(), weight()
    optimizer = hvd.DistributedOptimizer(sgd(), scale_local_gradients=True)
    with tf.GradientTape() as tape:
        loss = shared + own
    if way == "tape":
        tape = hvd.DistributedGradientTape(tape, scale_local_gradients=True)
        tape.register_local_source(own)
        optimizer.apply(tape.gradient(loss, [shared, own], weight=WEIGHTS[RANK]), [shared, own])
    else:
        optimizer.register_local_var(own)
        optimizer.apply(tape.gradient(loss, [shared, own]), [shared, own], weight=WEIGHTS[RANK])
    assert_close([shared.numpy(), own.numpy()], [-1, -WEIGHTS[RANK] / WEIGHTS.sum()])


@several_ranks
def test_a_weight_on_one_rank_alone_is_a_mismatch():
    with mismatch("weight=given"):
        through("tape", weight())(1.0, 1 if LAST else None)


@pytest.mark.parametrize(
    ("options", "count", "message"),
    [
        ({"op": "sum"}, 1, "takes none"),
        ({}, [1, 2], "Pass one number"),
        ({"skip_gradients_aggregation": True}, 1, "comes too late"),
    ],
)
def test_a_weight_that_cannot_count_is_refused(options, count, message):
    w = weight()
    with pytest.raises(ValueError, match=message):
        through("apply", w, **options)(1.0, count)
    assert w.numpy() == 0
