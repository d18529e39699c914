"""Sharded tables are saved as stock ones, and their backups fit any number of ranks."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current
from hvdtape._training.embedding import table as tables
from tests.support.models import KERAS, assert_close, compiled
from tests.support.moments import At, Crash, crash
from tests.support.tables import STOCK, assert_same_state, ratings, recommender, state_of, table
from tests.support.world import RANK, SIZE, several_ranks, slow

pytestmark = several_ranks
SHARDED = hvd.ShardedEmbedding
QUIET = {"verbose": 0, "shuffle": False}
DATA = ratings(6 * SIZE)


@pytest.fixture(autouse=True)
def several_spans(monkeypatch):
    monkeypatch.setattr(tables, "_SPAN_VALUES", 20)


def with_adagrad(kind=SHARDED, seed=0, accumulation=None):
    optimizer = keras.optimizers.Adagrad(0.1, gradient_accumulation_steps=accumulation)
    return compiled(recommender(kind, seed), optimizer)


def trained(*callbacks, **options):
    model = hvd.distribute(with_adagrad(), **options)
    model.fit(*hvd.shard(DATA), callbacks=list(callbacks), **QUIET)
    return model


@pytest.mark.parametrize("options", [{}, slow({"shard_optimizer_state": True})])
def test_files_and_exports_are_those_of_a_stock_layer(shared_folder, options):
    paths = [shared_folder / name for name in ("saved.keras", "checkpoint.keras")]
    model = trained(keras.callbacks.ModelCheckpoint(paths[1]), **options)
    expected = hvd.predict(model, hvd.shard(DATA[0]), verbose=0)
    with hvd.gathered_state(model.optimizer, root_rank=0):
        if RANK == 0:
            model.save(paths[0])
            model.export(shared_folder / "export")
            assert_close(model.predict(DATA[0], verbose=0), expected, 1e-5)
    hvd.barrier()
    state = state_of(model)
    for path in paths:
        with zipfile.ZipFile(path) as archive:
            assert b"hvdtape" not in archive.read("config.json")
        assert_close(state_of(keras.saving.load_model(path)), state, 0)
    exported = tf.saved_model.load(shared_folder / "export")
    assert_close(
        exported.serve(DATA[0] if KERAS > (3, 5) else tf.nest.flatten(DATA[0])), expected, 1e-5
    )
    assert b"vdtape" not in (shared_folder / "export/saved_model.pb").read_bytes()
    hvd.barrier()


def test_a_save_outside_gathered_state_raises_and_leaves_the_old_file(tmp_path):
    model = trained()
    for name, save in (("a.keras", model.save), ("a.weights.h5", model.save_weights)):
        (tmp_path / name).write_text("old")
        with pytest.raises(RuntimeError, match="gathered_state"):
            save(tmp_path / name)
        assert (tmp_path / name).read_text() == "old"
    for save in (model.export, tf.train.Checkpoint(model=model).write):
        with pytest.raises(RuntimeError, match="gathered_state"):
            save(str(tmp_path / "other"))


@pytest.mark.parametrize("name", ["stock.keras", "stock.weights.h5", "checkpoint"])
def test_a_stock_file_loads_with_its_optimizer(tmp_path, name):
    path, (stock, model) = str(tmp_path / name), (with_adagrad(STOCK, 1), with_adagrad())
    for each in (stock, model):
        each.optimizer.build(each.trainable_weights)
    for number, slot in enumerate(stock.optimizer.variables[2:]):
        slot.assign(np.random.default_rng(number).random(slot.shape))
    if name == "checkpoint":
        tf.train.Checkpoint(model=stock).write(path)
        tf.train.Checkpoint(model=model).read(path)
    else:
        (stock.save if name.endswith(".keras") else stock.save_weights)(path)
        model.load_weights(path)
    hvd.broadcast_variables([*model.weights, *model.optimizer.variables])
    assert_same_state(model, stock, 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_types_come_back_from_a_file(shared_folder, dtype):
    def build(kind, seed):
        layer = table(kind, 9, 4, seed, dtype=dtype)
        return keras.Sequential([keras.Input((), dtype="int32"), layer])

    model, path = build(SHARDED, 0), shared_folder / "table.weights.h5"
    expected = model(tf.range(9))
    with hvd.gathered_state(model):
        assert_close(model(tf.range(9)), expected, 0)
        if RANK == 0:
            model.save_weights(path)
    hvd.barrier()
    for kind in (SHARDED, STOCK):
        (other := build(kind, 1)).load_weights(path)
        assert_close(other(tf.range(9)), expected, 0)
    hvd.barrier()


def test_a_function_that_was_traced_on_the_gathered_table_does_not_keep_it():
    layer = SHARDED(4, 1, "zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    compiled_call, ids = hvd.function(lambda ids: model(ids), jit_compile=True), tf.range(4)
    with hvd.gathered_state(model):
        compiled_call(ids)
    layer.set_weights([np.ones((4, 1))])
    assert_close(compiled_call(ids), np.ones((4, 1)))


def test_a_table_that_only_one_rank_has_loaded_stops_the_job(tmp_path):
    recommender(STOCK, 1).save_weights(path := tmp_path / "stock.weights.h5")
    model = recommender(SHARDED)
    if RANK == 0:
        model.load_weights(path)
    with pytest.raises(ValueError, match="Only some ranks have loaded"):
        hvd.distribute(model)


@pytest.mark.parametrize(
    ("before", "after", "save_freq", "accumulation", "options"),
    [
        (SIZE, 1, 1, 2, {}),
        (1, SIZE, 1, None, {"backward_passes_per_step": 2}),
        slow(1, SIZE, 1, 2, {"shard_optimizer_state": True}),
        slow(SIZE, 1, 1, None, {"backward_passes_per_step": 2}),
        slow(SIZE, SIZE, "epoch", 2, {}),
    ],
)
def test_a_backup_resumes_on_any_number_of_ranks(
    shared_folder, before, after, save_freq, accumulation, options
):
    def train(ranks, folder, *more, seed=0):
        if ranks == 1 and RANK:
            return None
        with current.acting_alone() if ranks == 1 else tf.name_scope("all"):
            model = hvd.distribute(with_adagrad(SHARDED, seed, accumulation), **options)
            backup = keras.callbacks.BackupAndRestore(str(shared_folder / folder), save_freq)
            given = {"epochs": 2, "batch_size": 2 * SIZE // ranks, "callbacks": [backup, *more]}
            try:
                model.fit(*hvd.shard(DATA), **given, **QUIET)
            except Crash:
                return None
            return state_of(model)

    assert train(before, "broken", At(crash, 1, 2)) is None
    hvd.barrier()
    found = train(after, "broken", seed=5)
    expected = train(SIZE, "unbroken")
    if found is not None:
        assert_close(found, expected, 2e-5)
    hvd.barrier()


def test_a_loop_with_a_plain_optimizer_resumes(shared_folder):
    def train(folder, epochs, seed=0):
        model, optimizer = recommender(SHARDED, seed), keras.optimizers.SGD(0.1, 0.9)
        for epoch in hvd.Backup(shared_folder / folder, model, optimizer).epochs(2):
            if epoch == epochs:
                raise Crash
            x, y = hvd.shard(DATA)
            with hvd.DistributedGradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        model.optimizer = optimizer
        return model

    with pytest.raises(Crash):
        train("broken", 1)
    assert_same_state(train("broken", 2, seed=5), train("unbroken", 2))


def test_early_stopping_restores_each_ranks_rows():
    stopping = keras.callbacks.EarlyStopping("loss", 10, patience=2, restore_best_weights=True)
    model = hvd.distribute(with_adagrad())
    model.fit(*hvd.shard(DATA), epochs=4, callbacks=[stopping], **QUIET)
    count = len(model.weights)
    assert_close(state_of(model)[:count], state_of(trained())[:count])
