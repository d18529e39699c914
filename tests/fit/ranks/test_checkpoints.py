"""What a user saves holds the whole job's state, or the save is refused."""

import functools
import gc
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._training.sharded import spill
from tests.support.models import Scalar, assert_close, compiled, mlp, regression, with_step
from tests.support.world import MEAN, OWN, RANK, SIZE, several_ranks, sgd

pytestmark = several_ranks
QUIET = {"verbose": 0, "shuffle": False}
stock = keras.callbacks


def partly_local(named_by):
    def make_tape():
        return hvd.PartialDistributedGradientTape(local_layers=model.layers[-1])

    model = mlp(kind=with_step(make_tape) if named_by == "tape" else keras.Model)
    hvd.distribute(compiled(model, run_eagerly=True))
    if named_by == "optimizer":
        model.optimizer.register_local_var(model.layers[-1].kernel)
    return model


@pytest.mark.parametrize("named_by", ["optimizer", "tape"])
def test_local_variables_need_a_checkpoint_for_each_rank(shared_folder, named_by):
    def fit(name):
        model, path = partly_local(named_by), shared_folder / f"{name}.weights.h5"
        callback = stock.ModelCheckpoint(path, save_weights_only=True)
        model.fit(*regression(2, RANK), callbacks=[callback], **QUIET)
        return model, path

    model, path = fit(RANK)
    (loaded := mlp(7)).load_weights(path)
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    with pytest.raises(ValueError, match=r"local variables.*hvd\.rank\(\) in its path"):
        fit("all")
    assert not (shared_folder / "all.weights.h5").exists()
    hvd.barrier()


def accumulating():
    keras.backend.clear_session(free_memory=False)
    model = compiled(Scalar(), sgd(gradient_accumulation_steps=2))
    model(np.ones((1, 1)))
    model.optimizer.build([model.w])
    return model


@pytest.mark.parametrize("way", ["save_weights", "checkpoint"])
def test_a_save_in_the_middle_of_a_window_needs_all_ranks(tmp_path, way):
    def save():
        if way == "checkpoint":
            tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(path))
        else:
            model.save_weights(path)

    model, path = accumulating(), tmp_path / "model.weights.h5"
    optimizer = hvd.DistributedOptimizer(model.optimizer)
    optimizer.apply([tf.constant(OWN)], [model.w])
    path.write_text("an earlier file")
    with pytest.raises(RuntimeError, match=r"accumulation window.*hvd\.gathered_state"):
        save()
    assert [found.read_text() for found in tmp_path.iterdir()] == ["an earlier file"]
    with hvd.gathered_state(optimizer):
        save()
    alone = accumulating()
    if way == "checkpoint":
        tf.train.Checkpoint(model=alone, optimizer=alone.optimizer).read(str(path))
    else:
        alone.load_weights(path)
    alone.optimizer.apply([tf.constant(0.0)], [alone.w])
    assert_close(alone.w.numpy(), -MEAN / 2)


def test_a_checkpoint_by_batches_holds_all_ranks_sums(tmp_path):
    model, path = hvd.distribute(accumulating()), tmp_path / "{batch}.weights.h5"
    callback = stock.ModelCheckpoint(str(path), save_weights_only=True, save_freq=1)
    y = np.full((2, 1), -OWN / 2, "float32")
    model.fit(np.ones_like(y), y, 1, callbacks=[callback], **QUIET)
    if RANK == 0:
        (alone := accumulating()).load_weights(tmp_path / "1.weights.h5")
        assert_close(alone.optimizer.variables[-1].numpy(), MEAN)


def trained(shards, *callbacks, epochs=1):
    """`shards` is None for stock Keras."""
    keras.backend.clear_session(free_memory=False)
    model, data = (
        compiled(mlp(), keras.optimizers.SGD(0.1, 0.9), run_eagerly=True),
        regression(SIZE),
    )
    if shards is not None:
        model, data = hvd.distribute(model, shard_optimizer_state=shards), hvd.shard(data)
    model.fit(*data, epochs=epochs, callbacks=list(callbacks), **QUIET)
    return model


def optimizer_state(model):
    with hvd.gathered_state(model.optimizer):
        return {v.path: v.numpy() for v in model.optimizer.variables}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(keras.Model, "get_state_tree"), reason="this Keras has none")
@pytest.mark.parametrize("shards", [False, True])
def test_a_state_tree_passes_to_and_from_stock_keras(shards):
    ours, expected = trained(shards, epochs=2), optimizer_state(trained(None, epochs=2))
    if shards:
        with pytest.raises(RuntimeError, match="gathered_state"):
            ours.get_state_tree()
    with hvd.gathered_state(ours.optimizer):
        tree = ours.get_state_tree("numpy_array")
    for other in (trained(None), trained(shards)):
        other.set_state_tree(tree)
        assert_close(optimizer_state(other), expected, 1e-5)


def test_sharded_state_is_reset_by_its_paths():
    def reset(model):
        for variable in model.optimizer.variables:
            if "dense_kernel" in variable.path:
                variable.assign(keras.ops.zeros(variable.shape))
        return optimizer_state(model)

    expected = reset(trained(None))
    assert sum(not value.any() for value in expected.values()) == 1
    assert_close(reset(trained(True)), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(stock, "OrbaxCheckpoint"), reason="this Keras has none")
@pytest.mark.parametrize("shards", [False, True])
def test_orbax_on_every_rank_writes_once_and_loses_nothing(shared_folder, shards):
    pytest.importorskip("orbax.checkpoint")
    ours = trained(shards, stock.OrbaxCheckpoint(str(shared_folder / "orbax")), epochs=2)
    hvd.barrier()
    (loaded := trained(None)).load_weights(str(shared_folder / "orbax"))
    assert_close(loaded.get_weights(), ours.get_weights(), 0)
    assert_close(optimizer_state(loaded), optimizer_state(ours), 0)
    hvd.barrier()


@pytest.mark.slow
def test_backups_of_sharded_state_leave_no_file_open(tmp_path):
    def deleted_files(*_):
        links = (Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd"))  # noqa: PTH208
        counts.append(sum("(deleted)" in str(link.resolve()) for link in links))

    counts = []
    gc.collect()
    gc.disable()
    try:
        deleted_files()
        trained(True, stock.BackupAndRestore(str(tmp_path)), epochs=4)
        deleted_files()
    finally:
        gc.enable()
    assert counts[1] <= counts[0]


def test_a_full_folder_for_temporary_files_is_named_on_every_rank(monkeypatch):
    model = trained(True)
    if RANK == 0:
        monkeypatch.setattr(
            spill.tempfile, "TemporaryFile", functools.partial(Path("/dev/full").open, "wb")
        )
    with pytest.raises(OSError, match=r"On rank 0.*is full.*set TMPDIR"):
        optimizer_state(model)
