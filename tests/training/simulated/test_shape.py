"""The shape of a step on a GPU, beside stock Keras's: programs, waits, copies and memory."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current
from tests.training.simulated.steps import Recorder

WIDTH, LAYERS, ROWS = 1024, 4, 2048
WEIGHT_BYTES = 4 * LAYERS * (WIDTH + 1) * WIDTH
UINT8, FLOAT16, FLOAT32, FLOAT64 = 1, 6, 7, 8
WARM_UP = STEPS = 2
"""A whole window each, where gradients are accumulated."""
slow = pytest.mark.slow


def network(policy="float32", norm=None, depth=LAYERS):
    layers = [keras.Input((WIDTH,))]
    for _ in range(depth):
        layers.append(keras.layers.Dense(WIDTH, activation="tanh", dtype=policy))
        layers += [norm(dtype=policy)] if norm else []
    return keras.Sequential(layers)


def optimizer(policy="float32", accumulation=None):
    inner = keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=accumulation)
    return keras.optimizers.LossScaleOptimizer(inner) if policy == "mixed_float16" else inner


class Recorded(Exception):
    """It ends `fit` before that compares the ranks' weights, which are garbage here."""


def fit(prepare, policy="float32", accumulation=None, norm=None, depth=LAYERS, batch=ROWS):
    recorder, model = Recorder(), network(policy, norm, depth)

    def recording(stock, numbers):
        def step(iterator):
            if (number := next(numbers)) == WARM_UP:
                recorder.start()
            if number == WARM_UP + STEPS:
                raise Recorded(recorder.stop())
            return stock(iterator)

        return step

    def begin(epoch, logs):
        model.train_function = recording(model.train_function, itertools.count())

    model.compile(optimizer(policy, accumulation), "mse")
    rows = np.full((batch, WIDTH), hvd.rank(), "float32")
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=begin)
    data = tf.data.Dataset.from_tensors((rows, rows)).repeat(WARM_UP + STEPS + 2)
    with pytest.raises(Recorded) as ended:
        prepare(model).fit(data, callbacks=[callback], verbose=0, shuffle=False)
    return ended.value.args[0]


def loop(make_step, wrap):
    recorder, model, update = Recorder(), network(), optimizer()
    update.build(model.trainable_variables)
    step, x = wrap(make_step(model, update)), tf.zeros([ROWS, WIDTH])
    for number in range(WARM_UP + STEPS):
        if number == WARM_UP:
            recorder.start()
        step(x)
    return recorder.stop()


def with_tape(make_tape, weighted=False):
    def make_step(model, update):
        def step(x):
            with make_tape() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            weight = {"weight": tf.reduce_sum(tf.abs(x[:, 0]))} if weighted else {}
            variables = model.trainable_variables
            update.apply(tape.gradient(loss, variables, **weight), variables)
            return loss

        return step

    return make_step


_stock = {}


def stock_fit(**options):
    key = tuple(sorted(options.items()))
    return _stock.get(key) or _stock.setdefault(key, fit(lambda model: model, **options))


def assert_as_stock(ours, stock, more_bytes=0):
    print(f"\nours: {ours}\nstock: {stock}")
    assert ours.programs == stock.programs == STEPS
    assert ours.waits <= stock.waits
    assert ours.bytes_to_host <= stock.bytes_to_host + more_bytes
    assert ours.peak_bytes <= 1.1 * stock.peak_bytes
    assert ours.compute_stream not in {stream for stream, _, _ in ours.of("nccl")}


def assert_leaves_during_the_backward_pass(shape, steps=STEPS):
    """Each layer's matmuls separate two waves."""
    assert len(set(shape.matmuls_after_each_start)) >= steps * (LAYERS - 1)


def test_nccl_is_the_default():
    hvd.barrier()
    assert "hvdtape's own NCCL" in current.job().communicator.backend.description


@pytest.mark.parametrize(
    ("compression", "number", "size"),
    [
        pytest.param("none", FLOAT32, 4, marks=slow),
        ("fp16", FLOAT16, 2),
        pytest.param("bf16", FLOAT16, 2, marks=slow),
    ],
)
def test_a_step_of_fit(compression, number, size):
    ours = fit(lambda model: hvd.distribute(model, compression=compression))
    assert_as_stock(ours, stock_fit())
    assert_leaves_during_the_backward_pass(ours)
    assert ours.collectives["allreduce", number] == STEPS * WEIGHT_BYTES * size // 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"policy": "mixed_float16"},
        pytest.param({"accumulation": STEPS}, marks=slow),
        pytest.param({"policy": "mixed_bfloat16"}, marks=slow),
        pytest.param({"policy": "mixed_float16", "accumulation": STEPS}, marks=slow),
    ],
    ids=str,
)
def test_loss_scaling_and_accumulation(options):
    ours = fit(lambda model: hvd.distribute(model, compression="fp16"), **options)
    reductions = STEPS // options.get("accumulation", 1)
    assert_as_stock(ours, stock_fit(**options))
    assert_leaves_during_the_backward_pass(ours, reductions)
    assert ours.collectives["allreduce", FLOAT16] == reductions * WEIGHT_BYTES // 2


@slow
def test_a_model_whose_weights_outweigh_its_activations_holds_few_gradients():
    options = {"depth": 96, "batch": 8}
    assert_as_stock(fit(hvd.distribute, **options), stock_fit(**options))


@pytest.mark.slow
def test_synchronised_batch_norm_takes_a_message_each_way_and_no_cut():
    ours = fit(hvd.distribute, norm=hvd.SyncBatchNormalization)
    assert_as_stock(ours, stock_fit(norm=keras.layers.BatchNormalization))
    assert ours.collectives["allreduce", FLOAT64] == STEPS * LAYERS * 2 * (3 * WIDTH * 8)
    assert_leaves_during_the_backward_pass(ours)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [pytest.param("none", marks=slow), "fp16"])
def test_sharded_optimizer_state(compression):
    ours = fit(lambda m: hvd.distribute(m, compression=compression, shard_optimizer_state=True))
    assert_as_stock(ours, stock_fit())
    assert {kind for kind, number in ours.collectives if number != UINT8} == {"reducescatter"}
    assert ours.collectives["allgather", UINT8] >= STEPS * WEIGHT_BYTES // hvd.size()


def test_a_custom_loop_with_a_given_weight_never_makes_the_host_wait():
    stock = loop(with_tape(tf.GradientTape), tf.function(jit_compile=True))
    ours = loop(with_tape(hvd.DistributedGradientTape, True), hvd.function(jit_compile=True))
    assert_as_stock(ours, stock, more_bytes=4 * STEPS)  # Whether a weight was refused.
    assert ours.waits == 0
    assert_leaves_during_the_backward_pass(ours)


@pytest.mark.parametrize(
    "wrap", [pytest.param(tf.function, marks=slow), lambda step: step], ids=["graph", "eager"]
)
def test_without_xla_no_gradient_passes_through_the_host(wrap):
    stock = loop(with_tape(tf.GradientTape), wrap)
    ours = loop(with_tape(hvd.DistributedGradientTape), wrap)
    print(f"\nours: {ours}\nstock: {stock}")
    assert ours.collectives == {("allreduce", FLOAT32): STEPS * WEIGHT_BYTES}
    assert ours.bytes_to_host <= stock.bytes_to_host
    assert ours.waits <= stock.waits
    # The plain ops have learnt from XLA on which stream TensorFlow computes.
    (side,) = {stream for stream, _, _ in ours.of("nccl")}
    awaited = {int(other) for stream, _, (other,) in ours.of("awaits") if stream == side}
    assert awaited == {ours.compute_stream}


@pytest.mark.parametrize(
    "wrap",
    [hvd.function(jit_compile=True), pytest.param(tf.function, marks=slow)],
    ids=["xla", "graph"],
)
def test_no_row_of_a_sharded_table_passes_through_the_host(wrap):
    recorder, table = Recorder(), hvd.ShardedEmbedding(4000, WIDTH)
    head, update = network(depth=1), hvd.DistributedOptimizer(keras.optimizers.Adagrad())
    update.build(variables := [*table.weights, *head.weights])

    @wrap
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(head(table(ids)) ** 2)
        update.apply(tape.gradient(loss, variables), variables)

    ids = tf.constant(np.arange(ROWS) // 2 + hvd.rank())
    for number in range(WARM_UP + STEPS):
        if number == WARM_UP:
            recorder.start()
        step(ids)
    shape = recorder.stop()
    print(f"\n{shape}, {shape.collectives}")
    assert shape.bytes_to_host <= STEPS * ROWS * 8
    sent = sum(size for (kind, _), size in shape.collectives.items() if kind != "allreduce")
    assert sent >= STEPS * ROWS // 2 * WIDTH * 4
