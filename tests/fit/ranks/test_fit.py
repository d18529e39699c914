import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._fit.step import Step
from tests.support.models import (
    Scalar,
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    dense,
    mlp,
    regression,
    with_step,
)
from tests.support.world import (
    FP16_BY_ALLTOALL,
    LAST,
    OWN,
    RANK,
    SIZE,
    mismatch,
    several_ranks,
    sgd,
    slow,
    updates_of,
)

QUIET = {"verbose": 0, "shuffle": False}


def fit_both(model, reference, data, size=4, **options):
    """Trains one on this rank's part, and the other, with plain Keras, on the combined batches."""
    history = model.fit(batches(*hvd.shard(data), size=size), **QUIET, **options).history
    return history, reference.fit(batches(*data, size=size * SIZE), **QUIET, **options).history


def by_hand(model, gradients):
    reduced = [hvd.allreduce(gradient) for gradient in gradients]
    model.optimizer.apply(reduced, model.trainable_variables, skip_gradients_aggregation=True)


@pytest.mark.parametrize(
    ("kind", "options", "extra"),
    [
        slow(keras.Model, {}, -1, id="default, short batch"),
        pytest.param(keras.Model, {}, 1, id="default, idle ranks", marks=pytest.mark.contract),
        pytest.param(keras.Model, {"steps_per_execution": 3}, 1, id="three steps"),
        slow(keras.Model, {"run_eagerly": True}, 1, id="eager"),
        slow(keras.Model, {"jit_compile": True, "steps_per_execution": 2}, 1, id="xla"),
        slow(with_step(), {}, -1, id="tape"),
        pytest.param(
            with_step(hvd.DistributedGradientTape), {"jit_compile": True}, -1, id="our tape"
        ),
        slow(with_step(apply=by_hand), {}, 1, id="by_hand"),
    ],
)
def test_uneven_data_equals_one_process(kind, options, extra):
    """The last rank's fourth batch is short, or only rank 0 has a fifth."""
    model, reference = hvd.distribute(compiled(mlp(RANK, kind), **options)), compiled(mlp())
    found, expected = fit_both(model, reference, regression(16 * SIZE + extra), epochs=2)
    assert_same_weights(model, reference)
    if kind is keras.Model:
        assert_close(found, expected)


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_a_function_traced_before_distribute_weighs_by_samples(jit_compile):
    class Outer(keras.Model):
        def train_step(self, data):
            inner(*data)
            return {}

    model, reference = compiled(mlp(RANK, Outer), jit_compile=jit_compile), compiled(mlp())
    optimizer = keras.optimizers.SGD(0.1)
    optimizer.build(model.trainable_variables)

    def step(x, y):
        with hvd.DistributedGradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    inner = tf.function(step).get_concrete_function(*map(tf.TensorSpec, ([None, 4], [None, 1])))
    fit_both(hvd.distribute(model, verify=False), reference, regression(4 * SIZE + 1))
    assert_same_weights(model, reference)
    # The last batch's weights have ended with it.
    x, y = regression(2 * SIZE, seed=1)
    inner(*map(tf.constant, hvd.shard((x, y))))
    reference.train_on_batch(x, y)
    assert_same_weights(model, reference)


@pytest.mark.slow
def test_large_gradients_are_weighed_only_in_uneven_steps():
    model, reference = (compiled(keras.Sequential([dense(20_000, seed)])) for seed in (RANK, 0))
    fit_both(hvd.distribute(model), reference, regression(4 * SIZE + 1))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("steps_per_execution", [slow(1), 2])
def test_looking_ahead_takes_no_batch_from_the_next_epoch(steps_per_execution):
    model, reference = (
        compiled(mlp(seed), steps_per_execution=steps_per_execution) for seed in (RANK, 0)
    )
    data = regression(24 * SIZE)
    found, expected = fit_both(hvd.distribute(model), reference, data, epochs=3, steps_per_epoch=2)
    assert_same_weights(model, reference)
    assert_close(found, expected)


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
def test_an_execution_is_one_call_for_as_long_as_its_batches_are_alike(jit_compile, monkeypatch):
    calls, run = [], Step.run
    monkeypatch.setattr(Step, "run", lambda *given: calls.append(len(given[1])) or run(*given))
    model = compiled(mlp(RANK), steps_per_execution=4, jit_compile=jit_compile)
    reference = compiled(mlp())
    # The last rank's seventh batch is short.
    found, expected = fit_both(hvd.distribute(model), reference, regression(28 * SIZE - 1))
    assert calls == [4, 2, 1]
    assert_same_weights(model, reference)
    assert_close(found, expected)


def test_dict_inputs_sample_weights_and_accumulation():
    def make(seed):
        inputs = {name: keras.Input((2,), name=name) for name in "ab"}
        model = keras.Model(inputs, dense(1, seed)(inputs["a"] * inputs["b"]))
        return compiled(model, keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    x, y = regression(12 * SIZE - 1)
    model, reference = hvd.distribute(make(RANK)), make(0)
    data = ({"a": x[:, :2], "b": x[:, 2:]}, y, np.abs(x[:, 0]))
    for _ in range(2):  # The second fit starts in the middle of a window.
        fit_both(model, reference, data)
    assert_same_weights(model, reference)


def compiled_by_xla(run):
    """The op types inside the functions that XLA must compile, and those outside them."""
    graph = run.get_concrete_function(*run.example).graph.as_graph_def()
    found = {True: set(), False: {node.op for node in graph.node}}
    functions = {function.signature.name: function for function in graph.library.function}

    def visit(nodes, inside):
        for node in nodes:
            found[inside].add(node.op)
            for name in {attribute.func.name for attribute in node.attr.values()} - {""}:
                must = inside or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
                visit(functions[name].node_def, must)

    visit(graph.node, False)
    return found[True], found[False]


@several_ranks
@pytest.mark.graph_ops
def test_hvd_function_compiles_all_but_the_collectives():
    model, optimizer = (
        mlp(),
        hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2), compression=FP16_BY_ALLTOALL),
    )

    @hvd.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            loss = model(x)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step.example = [tf.ones([2, 4])]
    inside, outside = compiled_by_xla(step)
    forward_backward_codec_update = {"Tanh", "TanhGrad", "RightShift", "AssignSubVariableOp"}
    assert forward_backward_codec_update <= inside
    assert not {"Tanh", "TanhGrad", "MatMul", "Abs", "AssignSubVariableOp"} & outside
    assert {"EagerPyFunc", "HorovodAlltoall", "HvdtapeAlltoall"} & outside


class SpotsXla(keras.layers.Layer):
    """XLA ignores assertions, so this passes only where it really runs, in both directions."""

    def call(self, x):
        def check(value):
            failing = tf.debugging.Assert(tf.reduce_max(tf.abs(value)) < 0, ["not compiled"])
            with tf.control_dependencies([failing]):
                return tf.identity(value)

        return tf.custom_gradient(lambda value: (check(value), check))(x)


@pytest.mark.parametrize("first", ["dense", slow("embedding"), slow("lstm")])
def test_xla_really_runs_in_fit(first):
    def make(seed, *spy, **options):
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Embedding(9, 3)] if first != "dense" else []
        layers += [keras.layers.LSTM(2)] if first == "lstm" else [keras.layers.Flatten()]
        return compiled(
            keras.Sequential([keras.Input((4,)), *layers, *spy, dense(1, 0)]), **options
        )

    x, y = regression(8 * SIZE)
    data = (np.abs(x * 2).astype("int32").astype("float32"), y)
    model, reference = make(RANK, SpotsXla(), jit_compile=True), make(0)
    hvd.distribute(model, verify=False)  # The check runs eagerly.
    fit_both(model, reference, data)
    assert_same_weights(model, reference)
    if first == "dense":
        with pytest.raises(tf.errors.InvalidArgumentError, match="not compiled"):
            make(0, SpotsXla()).fit(*data, **QUIET)


@several_ranks
def test_a_collective_inside_plain_xla_names_the_remedy():
    with pytest.raises(RuntimeError, match=r"hvd\.function"):
        tf.function(hvd.allreduce, jit_compile=True).get_concrete_function(tf.ones([1]))


@pytest.mark.parametrize("jit_compile", [slow(False), True])
def test_an_overflow_on_one_rank_under_mixed_float16(mixed_float16, jit_compile):
    model = hvd.distribute(compiled(mlp(RANK), jit_compile=jit_compile), compression="fp16")
    x, y = regression(8, RANK)
    y *= 0.01
    y[0] = 1e9 if LAST else 0
    model.fit(x * 0.01, y, batch_size=4, **QUIET)
    assert (model.optimizer.dynamic_scale.numpy(), updates_of(model.optimizer)) == (2**14, 1)
    hvd.assert_in_sync([*model.weights, *model.optimizer.variables])


@pytest.mark.slow
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_after_fit_plain_gradients_are_not_taken_for_scaled(mixed_float16, run_eagerly):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01))
    model = hvd.distribute(compiled(Scalar(), optimizer, run_eagerly=run_eagerly))
    model.fit(np.zeros((1, 1)), np.zeros((1, 1)), **QUIET)
    for calls, wrap in enumerate((lambda step: step, tf.function), 1):
        wrap(lambda: optimizer.apply([tf.constant(OWN)], [model.w]))()
        assert_close(model.w.numpy(), -0.01 * SIZE * calls)


def half_square(_, prediction):
    return prediction**2 / 2


def test_the_broadcast_comes_before_the_first_step():
    model = compiled(Scalar(2 + 8 * RANK), keras.optimizers.SGD(0.5 + RANK), loss=half_square)
    hvd.distribute(model).fit(np.ones((1, 1)), np.ones((1, 1)), **QUIET)
    assert model.w.numpy() == 1


@pytest.mark.parametrize("others", [2, 0])
@pytest.mark.parametrize("known_length", [True, slow(False)])
@pytest.mark.graph_ops
def test_a_rank_that_runs_out_keeps_taking_part(others, known_length):
    data = batches(np.ones((3, 1), "float32"), np.ones((3, 1), "float32"), size=1)
    data = data.take(others if RANK else 3)
    data = data if known_length else data.filter(lambda *_: True)
    model = hvd.distribute(compiled(Scalar(), sgd(), loss=lambda _, prediction: prediction))
    model.fit(data, epochs=2, **QUIET)
    assert_close(model.w.numpy(), -6)
    assert_close(model.evaluate(data, verbose=0), -6)


def test_metrics_are_those_of_one_process():
    def make():
        metrics = [keras.metrics.BinaryAccuracy(name="accuracy"), keras.metrics.AUC(name="auc")]
        return compiled(Scalar(1.0), keras.optimizers.SGD(0.0), metrics=metrics)

    x = np.array([[0.9], [0.2], [0.6], *[[0.7]] * (SIZE - 1)], "float32")
    y = np.array([[1], [0], [1], *[[0]] * (SIZE - 1)], "float32")
    own = slice(0, 3) if RANK == 0 else slice(2 + RANK, 3 + RANK)
    expected = make().evaluate(x, y, return_dict=True, verbose=0)
    assert_close(expected["accuracy"], 3 / (2 + SIZE))
    model, seen = hvd.distribute(make()), []
    assert_close(
        model.evaluate(x[own], y[own], batch_size=2, return_dict=True, verbose=0), expected
    )
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(dict(logs)),
        on_epoch_end=lambda _, logs: seen.append(dict(logs)),
    )
    model.fit(x[own], y[own], validation_data=(x[own], y[own]), callbacks=[reader], **QUIET)
    assert_close(seen, [expected, expected | {f"val_{k}": v for k, v in expected.items()}])


@pytest.mark.slow
def test_logging_adds_no_collective_to_a_step():
    model = hvd.distribute(compiled(mlp(), metrics=["mae", "mse"]))

    def collectives(run, steps):
        before = hvd.stats().collectives
        run(batches(*regression(steps, RANK), size=1), verbose=0)
        return hvd.stats().collectives - before

    for run, per_step in ((model.fit, 1), (model.evaluate, 0)):  # The gradients carry the counts.
        collectives(run, 11)  # The first call, and the first check for drift, send more.
        assert collectives(run, 9) - collectives(run, 4) == 5 * per_step * (SIZE > 1)


@several_ranks
@pytest.mark.parametrize("method", ["auto", slow("sum"), slow("mean"), slow("first"), "concat"])
def test_plain_values_follow_the_reduction_method(method):
    class Reporting(Scalar):
        def train_step(self, x):
            self.tracker.update_state(x)
            return {"value": tf.reduce_mean(x), "renamed": self.tracker.result()}

    model = Reporting()
    model.tracker = keras.metrics.Mean()
    hvd.distribute(compiled(model), distribute_reduction_method=method)
    history = model.fit(np.full((RANK + 1, 1), OWN, "float32"), **QUIET).history
    values = 2.0 * np.arange(SIZE) + 1
    weighted = np.average(values, weights=np.arange(SIZE) + 1)
    expected = {"auto": weighted, "sum": values.sum(), "mean": values.mean(), "first": 1}
    assert_close(
        [history["value"][0], history["renamed"][0]], [expected.get(method, values), weighted]
    )


def test_train_on_batch():
    model, reference = hvd.distribute(compiled(mlp(RANK))), compiled(mlp())
    data = regression(3 * SIZE + 1)
    assert_close(model.train_on_batch(*hvd.shard(data)), reference.train_on_batch(*data))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("options", [{}, slow({"run_eagerly": True}), slow({"jit_compile": True})])
def test_a_model_that_is_built_by_its_first_batch(options):
    model, reference = (keras.Sequential([dense(1, seed)]) for seed in (RANK, 0))
    fit_both(hvd.distribute(compiled(model, **options)), compiled(reference), regression(8))
    assert_same_weights(model, reference)


@pytest.mark.slow
def test_a_model_compiled_again_still_reduces():
    model, reference = hvd.distribute(compiled(mlp(RANK))), compiled(mlp())
    for _ in range(2):
        fit_both(model, reference, regression(8 * SIZE))
        compiled(model)
    assert_same_weights(model, reference)


def test_each_optimizer_of_a_model_is_hooked():
    def apply(model, gradients):
        model.optimizer.apply(gradients[:2], model.trainable_variables[:2])
        model.second.apply(gradients[2:], model.trainable_variables[2:])

    model, reference = compiled(mlp(RANK, with_step(apply=apply))), compiled(mlp())
    model.second = keras.optimizers.SGD(0.1)
    fit_both(hvd.distribute(model), reference, regression(8 * SIZE))
    assert_same_weights(model, reference)


@several_ranks
def test_a_skipped_reduction_stops_the_first_epoch():
    model = hvd.distribute(compiled(mlp()), skip_gradients_aggregation=True)
    with mismatch(r"differ between ranks.*kernel"):
        model.fit(*regression(4, RANK), epochs=2, **QUIET)


@pytest.mark.parametrize("jit_compile", [False, slow(True)])
@pytest.mark.slow
def test_synchronised_batch_norm_trains_like_one_process(jit_compile):
    model = compiled(mlp(RANK, middle=hvd.SyncBatchNormalization()), jit_compile=jit_compile)
    reference = compiled(mlp(middle=keras.layers.BatchNormalization()))
    fit_both(hvd.distribute(model), reference, regression(8 * SIZE + 3))
    assert_same_weights(model, reference, 1e-5)


def test_synchronised_batch_norm_weighs_by_batch_size_and_mask(mode):
    layer = hvd.SyncBatchNormalization(momentum=0.0)
    parts = [[0.0], *[[]] * (SIZE - 1)]
    parts[-1] = parts[-1] + [2.0, 4.0, 6.0]
    x = tf.constant([*parts[RANK], 1e6])[:, None]
    mode(lambda: layer(x, mask=x[:, 0] < 100, training=True))()
    assert_close([layer.moving_mean.numpy()[0], layer.moving_variance.numpy()[0]], [3, 5])


def test_plain_moving_statistics_are_averaged():
    norm = keras.layers.BatchNormalization(momentum=0.0)
    model = hvd.distribute(compiled(keras.Sequential([keras.Input((1,)), norm])))
    model.fit(np.full((2, 1), OWN), np.zeros((2, 1)), **QUIET)
    assert_close(norm.moving_mean.numpy()[0], SIZE)


@pytest.mark.parametrize("seed", [slow(None), 7])
def test_dropout_masks_differ_between_ranks(seed):
    dropout = keras.layers.Dropout(0.5, seed=RANK if seed is None else seed)
    hvd.distribute(compiled(mlp(middle=dropout))).fit(*regression(4, RANK), **QUIET)
    mask = dropout(np.ones(100), training=True).numpy().tobytes()
    assert len(set(hvd.allgather_object(mask))) == SIZE


def test_a_name_cannot_make_a_shared_variables_state_local():
    class Two(Scalar):
        def call(self, x):
            return (self.own + self.shared) * x

    model = Two()
    model.w.trainable = False
    model.own, model.shared = (model.add_weight((), "zeros", name=n) for n in ("v", "v_shared"))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.0, 1.0))
    optimizer.register_local_var(model.own)
    optimizer.build(model.trainable_variables)
    for momentum in optimizer.momentums:
        momentum.assign(OWN)
    hvd.distribute(compiled(model, optimizer)).fit(np.ones((1, 1)), np.ones((1, 1)), **QUIET)
    assert_close([momentum.numpy() for momentum in optimizer.momentums], [OWN, 1])


@pytest.mark.slow
def test_saving_and_loading_equals_an_unbroken_run(shared_folder):
    model, reference = (compiled(mlp(), keras.optimizers.Adam(0.05)) for _ in range(2))
    data = regression(8 * SIZE)
    fit_both(hvd.distribute(model), reference, data)
    if RANK == 0:
        model.save(shared_folder / "model.keras")
    hvd.barrier()
    model = hvd.load_model(shared_folder / "model.keras")
    fit_both(model, reference, data)
    assert_same_weights(model, reference, 1e-5)


def test_state_that_only_rank_0_loaded_reaches_all():
    model, reference = (compiled(mlp(), keras.optimizers.SGD(0.1, 0.9)) for _ in range(2))
    data = regression(8 * SIZE)
    for trained in (reference, *[model] * (RANK == 0)):
        trained.fit(*data, **QUIET)
    history = hvd.distribute(model).fit(
        *hvd.shard(data), epochs=3, initial_epoch=0 if RANK else 2, **QUIET
    )
    reference.fit(*data, **QUIET)
    assert history.epoch == [2]
    assert_same_weights(model, reference)
