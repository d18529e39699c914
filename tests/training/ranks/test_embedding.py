"""A `ShardedEmbedding` gives what one process gives with a stock `Embedding`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current
from hvdtape._training.embedding import table as tables
from tests.support.models import assert_close, compiled, dense, with_step
from tests.support.tables import (
    ITEMS,
    STOCK,
    assert_same_state,
    ratings,
    recommender,
    state_of,
    table,
)
from tests.support.world import (
    LAST,
    RANK,
    SIZE,
    as_one_program,
    process_set,
    several_ranks,
    slow,
    three_ranks,
)

SHARDED = hvd.ShardedEmbedding
QUIET = {"verbose": 0, "shuffle": False}
optimizers = keras.optimizers


def whole(layer):
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    return state_of(model)[0]


def loop(model, optimizer, wrap, data, make_tape=tf.GradientTape):
    def step(x, y):
        with make_tape() as tape:
            loss = tf.reduce_mean((tf.cast(model(x), tf.float32) - y) ** 2) + sum(model.losses)
            loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    optimizer.build(model.trainable_weights)
    model.optimizer, step = optimizer, wrap(step)
    for batch in data:
        step(*batch)
    return model


def in_batches(data, rows):
    return tf.data.Dataset.from_tensor_slices(data).batch(rows)


@pytest.mark.contract
@pytest.mark.many_ranks
def test_a_loop_with_a_plain_optimizer_and_a_rank_whose_data_ends(xla_when_slow):
    def optimizer():
        return optimizers.Adagrad(0.1, global_clipnorm=0.3)

    data = ratings(4 * SIZE + 1)
    own = hvd.lockstep(in_batches(hvd.shard(data), 2))
    model = hvd.distribute(recommender(SHARDED))
    loop(model, optimizer(), xla_when_slow, own, hvd.DistributedGradientTape)
    assert_same_state(model, one_process(optimizer(), data, 2 * SIZE))
    assert model.get_layer("items").embeddings.shape == (-(-ITEMS // SIZE), 4)


def one_process(optimizer, data, rows, **options):
    """Keras would square a repeated row's gradients one by one, so they are made dense."""

    class DenseTape(tf.GradientTape):
        def gradient(self, *args):
            return [g if g is None else tf.convert_to_tensor(g) for g in super().gradient(*args)]

    model = recommender(STOCK, **options)
    return loop(model, optimizer, lambda step: step, in_batches(data, rows), DenseTape)


def scaled(inner):
    return optimizers.LossScaleOptimizer(inner, 8.0)


@pytest.mark.parametrize(
    ("make_optimizer", "hook", "xla", "layer"),
    [
        (lambda: scaled(optimizers.Adagrad(0.1, global_clipnorm=0.3)), {}, True, {}),
        (
            lambda: optimizers.SGD(0.1, 0.9, clipnorm=0.1, gradient_accumulation_steps=2),
            {"shard_optimizer_state": True},
            False,
            {"embeddings_regularizer": keras.regularizers.L2(0.01)},
        ),
        # With no momentum, the bias's clipped steps cancel, and zero has no relative tolerance.
        slow(lambda: optimizers.SGD(0.1, 0.3, clipnorm=0.1), {}, True, {}),
        slow(lambda: optimizers.SGD(0.1, 0.5, clipvalue=0.02), {}, False, {}),
        slow(lambda: optimizers.SGD(0.1), {"op": hvd.Average}, False, {"trainable": False}),
        slow(
            lambda: scaled(optimizers.SGD(0.1, global_clipnorm=0.3, gradient_accumulation_steps=2)),
            {},
            True,
            {},
        ),
        slow(
            lambda: scaled(optimizers.AdamW(0.01, 0.1, global_clipnorm=0.3, use_ema=True)),
            {"shard_optimizer_state": True},
            True,
            {"embeddings_constraint": keras.constraints.MaxNorm(0.7, axis=1)},
        ),
        slow(
            lambda: optimizers.RMSprop(0.01),
            {},
            True,
            {"embeddings_regularizer": "l1", "activity_regularizer": "l2"},
        ),
    ],
)
def test_fit_evaluate_and_predict(make_optimizer, hook, xla, layer):
    data = x, y = ratings(6 * SIZE + 1)
    model = compiled(recommender(SHARDED, **layer), make_optimizer(), jit_compile=xla)
    history = hvd.distribute(model, **hook).fit(*hvd.shard(data), batch_size=2, **QUIET)
    dense_step = with_step(apply=apply_dense)
    reference = compiled(recommender(STOCK, model=dense_step, **layer), make_optimizer())
    reference.fit(x, y, batch_size=2 * SIZE, **QUIET)
    assert np.isfinite(history.history["loss"]).all()
    assert_same_state(model, reference, 2e-4)
    loss = model.evaluate(*hvd.shard(data), batch_size=2, verbose=0)
    assert_close(loss, reference.evaluate(x, y, batch_size=2 * SIZE, verbose=0), 1e-4)
    found = hvd.predict(model, hvd.shard(x), batch_size=2, verbose=0)
    assert_close(found, reference(x), 1e-4)


class Subclassed(keras.Model):
    """It calls its tables together, and in a conditional, below a batch norm."""

    def __init__(self, kind):
        super().__init__()
        self.tables = [table(kind, ITEMS, 4, seed) for seed in range(2)]
        self.norm, self.head = keras.layers.BatchNormalization(), dense(1, 1)

    def call(self, x, training=False):
        ids = [x["user"], x["item"]]
        if isinstance(self.tables[0], SHARDED):
            user, item = SHARDED.call_together(self.tables, ids)
        else:
            user, item = (layer(own) for layer, own in zip(self.tables, ids, strict=True))
        is_true = tf.size(x["item"]) >= 0
        seen = tf.cond(is_true, lambda: self.tables[1](x["seen"][:, 0, 0]), lambda: item)
        return self.head(self.norm(user * item + seen, training=training))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "policy", "rtol"),
    [
        ({"steps_per_execution": 2}, "float32", 1e-4),
        ({"run_eagerly": True}, "float32", 1e-4),
        ({"jit_compile": True}, "mixed_float16", 2e-2),
    ],
)
def test_a_subclassed_model_with_validation(request, options, policy, rtol):
    if policy != "float32":
        request.getfixturevalue(policy)
    data, held_out = ratings(8 * SIZE + 3), ratings(2 * SIZE + 1, seed=1)
    model, reference = compiled(Subclassed(SHARDED), **options), compiled(Subclassed(STOCK))
    for each in (model, reference):
        optimizer = keras.optimizers.SGD(0.1)
        each.optimizer = each.optimizer if policy == "float32" else scaled(optimizer)
    given = {"batch_size": 4, "validation_data": hvd.shard(held_out)}
    found = hvd.distribute(model).fit(*hvd.shard(data), **given, **QUIET)
    expected = reference.fit(*data, batch_size=4 * SIZE, validation_data=held_out, **QUIET)
    assert_close(found.history, expected.history, rtol)
    assert_close(state_of(model)[:2], state_of(reference)[:2], rtol)


@pytest.mark.slow
def test_a_traced_model_under_an_eager_tape():
    def optimizer():
        return optimizers.SGD(0.1)

    data, model = ratings(4 * SIZE + 1), hvd.distribute(recommender(SHARDED))
    model.call = tf.function(model.call)
    own = hvd.lockstep(in_batches(hvd.shard(data), 2))
    loop(model, optimizer(), lambda step: step, own, hvd.DistributedGradientTape)
    assert_same_state(model, one_process(optimizer(), data, 2 * SIZE))


def apply_dense(model, gradients):
    model.optimizer.apply(list(map(tf.convert_to_tensor, gradients)), model.trainable_weights)


@several_ranks
def test_ranks_with_no_data_at_all_still_serve_their_rows():
    data = x, y = ratings(1)
    model, reference = (compiled(recommender(kind)) for kind in (SHARDED, STOCK))
    hvd.distribute(model).fit(*hvd.shard(data), **QUIET)
    reference.fit(x, y, **QUIET)
    assert_close(hvd.predict(model, hvd.shard(x), verbose=0), reference(x), 1e-5)


@pytest.mark.parametrize(
    ("options", "weight", "times"),
    [
        ({"op": hvd.Sum}, None, 1),
        ({}, RANK, SIZE * (SIZE - 1) / 2),
        ({"op": hvd.Sum, "backward_passes_per_step": 2}, None, 1),
        ({}, None, SIZE),
    ],
)
@several_ranks
def test_ops_and_given_weights(mode, options, weight, times):
    """Rank r's gradient is r + 1, for row 2. Rank 0 may have a weight of zero."""
    layer = SHARDED(5, 1, "zeros")
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), **options)
    steps = options.get("backward_passes_per_step", 1)

    @mode
    def step():
        with tf.GradientTape() if weight is None else hvd.DistributedGradientTape() as tape:
            loss = tf.reduce_sum(layer(tf.constant([2]))) * (RANK + 1)
        given = {} if weight is None else {"weight": weight}
        optimizer.apply(tape.gradient(loss, layer.weights, **given), layer.weights)

    for _ in range(steps):
        step()
    total = sum((rank + 1) * (1 if weight is None else rank) for rank in range(SIZE))
    assert_close(whole(layer)[:, 0], [0, 0, -steps * total / times, 0, 0])


@several_ranks
def test_an_overflow_in_one_row_skips_the_step_on_all_ranks(mode):
    layer, optimizer = SHARDED(4, 1, "zeros"), scaled(optimizers.SGD(1.0))
    optimizer.build(layer.weights)

    @mode
    def step(slope):
        with hvd.DistributedGradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(layer(tf.range(4))[:, 0] * slope))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    step(tf.constant([np.inf if LAST else 1.0, 1, 1, 1]))
    step(tf.constant([1.0, 2, 3, 4]))
    assert float(optimizer.dynamic_scale) == 4
    assert_close(whole(layer)[:, 0], [-1, -2, -3, -4])


def test_ids_of_any_shape_and_kind(mode):
    layer, stock = (table(kind, 9, 2, 0, mask_zero=True) for kind in (SHARDED, STOCK))
    ragged = tf.ragged.constant([[1, 8, RANK], []])
    for ids in (tf.constant(RANK), tf.zeros([RANK, 2], tf.int64), tf.fill([1, 2, RANK + 1], 7.0)):
        assert_close(mode(layer)(ids), stock(ids))
    assert mode(layer)(ragged).to_list() == tf.gather(stock.embeddings, ragged).to_list()
    mask = layer(tf.constant([0, 3]))._keras_mask
    assert mask.numpy().tolist() == [False, True]


@several_ranks
def test_a_table_that_the_loss_does_not_use_has_no_gradient(mode):
    used, unused = SHARDED(4, 2), SHARDED(4, 2)

    @mode
    def gradients():
        with hvd.DistributedGradientTape() as tape:
            rows, _ = SHARDED.call_together([used, unused], [tf.range(2)] * 2)
        return tape.gradient(rows, [used.embeddings, unused.embeddings])

    assert [type(found) for found in gradients()] == [tf.IndexedSlices, type(None)]


@pytest.mark.contract
@pytest.mark.parametrize("bad", [9, -1])
def test_an_id_outside_the_table_raises_on_every_rank(xla_when_slow, bad):
    layers = [SHARDED(20, 2, name="fine"), SHARDED(9, 2, name="cities")]
    both = xla_when_slow(lambda ids: SHARDED.call_together(layers, [abs(ids), ids]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"cities has .* the id {bad}\\."):
        both(tf.constant([1, bad if LAST else 2]))
    assert both(tf.constant([1, 2]))[1].shape == (2, 2)


def test_a_lone_rank_checks_ids_under_xla_which_drops_assertions():
    def build(layer, xla):
        layers = [keras.Input((), dtype="int32"), layer, dense(1, 1)]
        return compiled(keras.Sequential(layers), optimizers.SGD(0.1), jit_compile=xla)

    good, bad, y = np.int32([1, 8, 1, 3]), np.int32([1, 8, 1, 9]), np.float32([[1], [2], [3], [4]])
    with process_set([0]) as first:
        if RANK:
            return
        model = build(table(SHARDED, 9, 2, 0, name="cities", process_set=first), True)
        hvd.distribute(model, process_set=first).fit(good, y, batch_size=2, epochs=2, **QUIET)
        reference = build(table(STOCK, 9, 2, 0), False)
        reference.fit(good, y, batch_size=2, epochs=2, **QUIET)
        for call in (model.fit, model.evaluate, lambda x, _, **more: hvd.predict(model, x, **more)):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"cities has .* the id 9\."):
                call(bad, y, verbose=0)
        assert_close(model.get_weights(), reference.get_weights())
        assert_close(model.evaluate(good, y, verbose=0), reference.evaluate(good, y, verbose=0))
        assert_close(hvd.predict(model, good, verbose=0), reference(good))


@several_ranks
@pytest.mark.contract
@pytest.mark.parametrize(("compression", "size", "rtol"), [("none", 4, 1e-6), ("fp16", 2, 1e-3)])
def test_only_distinct_ids_travel_and_tables_share_their_messages(compression, size, rtol):
    def build(kind, count, **options):
        ids = keras.Input((count,), dtype="int32")
        found = [table(kind, 500, 64, k, **options)(ids[:, k]) for k in range(count)]
        return keras.Model(ids, keras.layers.Concatenate()(found))

    def cost(count):
        model = hvd.distribute(build(SHARDED, count, compression=compression))
        ids = np.tile(np.arange(100, dtype="int32")[:, None] + RANK, (5, count))
        before = hvd.stats()
        with tf.GradientTape() as tape:
            rows = model(ids)
        tape.gradient(rows, model.weights)
        after = hvd.stats()
        assert_close(rows, build(STOCK, count)(ids), rtol)
        return after.collectives - before.collectives, after.bytes_sent - before.bytes_sent

    (calls, sent), (as_many, _) = cost(4), cost(1)
    assert calls == as_many == 3
    assert 0 < sent <= 1.2 * 4 * 100 * (8 + 2 * 64 * size) * (SIZE - 1) / SIZE


@pytest.mark.parametrize(
    "initializer",
    [keras.initializers.HeNormal, slow(keras.initializers.RandomUniform)],
)
def test_the_initial_rows_do_not_depend_on_the_ranks(monkeypatch, initializer):
    monkeypatch.setattr(tables, "_SPAN_VALUES", 8 * 101)
    rows = whole(SHARDED(1000, 8, initializer(seed=3 + RANK)))
    with current.acting_alone():
        alone = SHARDED(1000, 8, initializer(seed=3))
    assert_close(rows, alone.embeddings, 0)
    assert len(np.unique(rows, axis=0)) == 1000
    assert rows.std() == pytest.approx(np.std(initializer(seed=0)((1000, 8))), rel=0.05)
    given = np.arange(8000.0).reshape(1000, 8)
    assert_close(whole(SHARDED(1000, 8, keras.initializers.Constant(given))), given, 0)
    assert_close(whole(SHARDED(1000, 8, weights=[given])), given, 0)
    with pytest.raises(ValueError, match="too large to be made at once"):
        SHARDED(1000, 8, "orthogonal")


@pytest.mark.parametrize(
    "over",
    [
        {"embeddings_constraint": keras.constraints.UnitNorm()},
        {"embeddings_regularizer": keras.regularizers.OrthogonalRegularizer()},
        {"lora_rank": 2},
        {"compression": "powersgd"},
        {"weights": [np.ones((3, 3))]},
    ],
    ids=lambda options: next(iter(options)),
)
@several_ranks
def test_what_would_not_give_one_process_is_refused_at_once(over):
    with pytest.raises(ValueError, match=r"mixes rows|no LoRA|cannot compress|the whole table"):
        SHARDED(8, 3, **over)


def test_an_elastic_job_is_refused(monkeypatch):
    monkeypatch.setattr(current, "in_elastic_job", lambda: True)
    with pytest.raises(ValueError, match="lost worker's rows"):
        SHARDED(8, 3)


class Normalized(optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        gradient = tf.convert_to_tensor(gradient)
        super().update_step(gradient / tf.norm(gradient), variable, learning_rate)


@several_ranks
@pytest.mark.parametrize(
    ("make_tape", "optimizer", "problem"),
    [
        (tf.GradientTape, optimizers.SGD, "must come from a DistributedGradientTape"),
        (hvd.DistributedGradientTape, optimizers.Adafactor, "from the whole table"),
        (hvd.DistributedGradientTape, Normalized, "from the whole table"),
        (lambda: hvd.DistributedGradientTape(op=hvd.Adasum), optimizers.SGD, "no Adasum"),
    ],
)
def test_a_wrong_update_is_refused_before_it_changes_anything(make_tape, optimizer, problem):
    layer = SHARDED(4, 2, "ones")
    with make_tape() as tape:
        rows = layer(tf.range(4))
    with pytest.raises(ValueError, match=problem):
        optimizer().apply(tape.gradient(rows, layer.weights), layer.weights)
    assert_close(whole(layer), np.ones((4, 2)), 0)


@several_ranks
def test_the_tensorflow_variable_is_no_source():
    layer = SHARDED(4, 2)
    with hvd.DistributedGradientTape() as tape:
        rows = layer(tf.range(4))
    with pytest.raises(ValueError, match="trainable_weights"):
        tape.gradient(rows, tape.watched_variables())


@several_ranks
def test_a_step_of_your_own_is_still_verified():
    def times_size(model, gradients):
        gradients = [tf.convert_to_tensor(gradient) * hvd.size() for gradient in gradients]
        model.optimizer.apply(gradients, model.trainable_weights)

    data = hvd.shard(ratings(4 * SIZE))
    model = hvd.distribute(compiled(recommender(SHARDED, model=with_step(apply=times_size))))
    with pytest.raises(RuntimeError, match="differs from one process's"):
        model.fit(*data, **QUIET)
    model, reference = (compiled(recommender(k, model=with_step())) for k in (SHARDED, STOCK))
    hvd.distribute(model).fit(*data, **QUIET)
    reference.fit(*ratings(4 * SIZE), **QUIET)
    assert_same_state(model, reference)


@three_ranks
@pytest.mark.process_sets
def test_a_table_among_some_of_the_ranks():
    with process_set([0, 2]) as chosen:
        if chosen.included():
            layer = SHARDED(4, 1, "zeros", process_set=chosen)
            with hvd.DistributedGradientTape(process_set=chosen) as tape:
                rows = layer(tf.constant([RANK, 3]))
            optimizers.SGD(1.0).apply(tape.gradient(rows, layer.weights), layer.weights)
            assert_close(whole(layer)[:, 0], [-0.5, 0, -0.5, -1])


@several_ranks
@pytest.mark.contract
@pytest.mark.parametrize(("window", "shards"), [(None, False), slow(2, False), slow(2, True)])
def test_a_large_plain_table_stays_sparse_under_xla(window, shards):
    def build():
        layers = [table(STOCK, 40_000, 8, 0), keras.layers.Flatten(), dense(1, 1)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
        return model, optimizers.SGD(0.1, gradient_accumulation_steps=window)

    draw, count = np.random.default_rng(0), 60 * SIZE + 1
    ids = draw.integers(0, 20, (count, 3), "int32")
    ids[30 * SIZE :] = draw.integers(0, 40_000, (count - 30 * SIZE, 3))  # It outgrows the padding.
    data = ids, draw.normal(size=(count, 1)).astype("float32")
    model, optimizer = build()
    own, before = hvd.lockstep(in_batches(hvd.shard(data), 15)), hvd.stats()
    optimizer = hvd.DistributedOptimizer(optimizer, shard_optimizer_state=shards)
    loop(model, optimizer, hvd.function(jit_compile=True), own)
    assert shards or hvd.stats().bytes_sent - before.bytes_sent < 40_000 * 8
    assert_same_state(model, loop(*build(), lambda step: step, in_batches(data, 15 * SIZE)))


@as_one_program
def test_a_small_plain_table_leaves_the_step_one_program():
    layer = STOCK(100, 8)
    layer.build()

    @hvd.function(jit_compile=True)
    def step():
        with hvd.DistributedGradientTape() as tape:
            rows = layer(tf.range(RANK, 3))
        return tape.gradient(rows, layer.embeddings)

    assert isinstance(step(), tf.Tensor)
