"""A custom loop that is stopped at any moment, and started again, ends as an unbroken one."""

import collections
import contextlib
import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._compat import keras_compat
from tests.recovery.damage import contents, newest
from tests.support import records
from tests.support.models import assert_close, compiled, mlp, regression
from tests.support.moments import Counting, Crash, crash, terminate
from tests.support.world import RANK, SIZE, process_set, several_ranks, slow

Dataset = tf.data.Dataset
COUNTS = [9, 0, 11, 4, 1]
SAMPLES = sum(COUNTS)
OPTIONS = {
    "plain": {},
    "window": {"backward_passes_per_step": 3},
    "sharded": {"shard_optimizer_state": True},
    "PowerSGD": {"compression": hvd.Compression.powersgd(1, start_step=1)},
}


@pytest.fixture(autouse=True)
def one_seed():
    keras.utils.set_random_seed(0)
    yield
    keras.utils.set_random_seed(0)


def stopping(action, steps):
    """Returns a function for the loop to call after each step."""
    count = itertools.count(1)
    return lambda: next(count) == steps and action(None)


def train(folder, after_step, kind="plain", every=None, seed=0):
    """It has each kind of state, and changes some of it outside the steps."""
    keras.utils.set_random_seed(RANK)
    keras_compat.global_seed_state().assign([RANK + seed, 0])  # Early releases leave it as it is.
    model = hvd.distribute(mlp(seed, middle=keras.layers.Dropout(0.3)))
    steps = 2 if kind == "sharded" else None
    inner = keras.optimizers.SGD(0.05, 0.9, gradient_accumulation_steps=steps)
    optimizer = hvd.DistributedOptimizer(inner, **OPTIONS[kind])
    mean, total, counting, logs = keras.metrics.Mean(), tf.Variable(0.0), Counting(), {}
    data = Dataset.from_tensor_slices(regression(7 - RANK % 2, RANK)).shuffle(7, seed=1).batch(2)
    backup = hvd.Backup(folder, model, optimizer, mean, total, counting, every=every)
    for epoch in backup.epochs(3):
        mean.reset_state()
        optimizer.learning_rate = optimizer.learning_rate * 0.5
        shift = np.random.normal() + random.random()
        for x, y in backup.batches(data):
            with tf.GradientTape() as tape:
                noise = keras.random.normal([]) + tf.random.normal([]) + np.random.normal()
                loss = tf.reduce_mean((model(x + shift, training=True) - y + noise) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            mean.update_state(loss)
            total.assign_add(tf.reduce_sum(y))
            counting.on_train_batch_end(1)
            after_step()
        logs[epoch] = hvd.metric_result(mean)
    return [model.get_weights(), total.numpy(), counting.state[7][0], logs.get(2)]


@pytest.mark.parametrize(
    ("kind", "action", "steps", "every"),
    [
        slow("plain", crash, 7, None),
        ("window", terminate, 5, None),
        ("sharded", crash, 8, 3),
        slow("PowerSGD", terminate, 4, 100),
    ],
)
def test_a_restart_ends_as_the_unbroken_run(tmp_path, kind, action, steps, every):
    with pytest.raises((Crash, SystemExit)):
        train(tmp_path / "broken", stopping(action, steps), kind, every)
    resumed = train(tmp_path / "broken", lambda: None, kind, every, seed=5)
    assert_close(resumed, train(tmp_path / "unbroken", lambda: None, kind), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_stop_after_every_step_changes_nothing(tmp_path, kind):
    for seed in range(12):
        with pytest.raises(SystemExit):
            train(tmp_path / "broken", stopping(terminate, 1), kind, seed=seed)
    resumed = train(tmp_path / "broken", lambda: 1 / 0, kind, seed=20)
    assert_close(resumed[:3], train(tmp_path / "unbroken", lambda: None, kind)[:3], 1e-4)


def grain_range():
    return pytest.importorskip("grain").MapDataset.range(SAMPLES)


SOURCES = {
    "files": lambda shard, files, size: files().map(records.parse).shuffle(6).batch(size),
    "in order": lambda shard, files, size: shard(Dataset.range(SAMPLES).shuffle(9, 1)).batch(size),
    "grain": lambda shard, files, size: shard(grain_range()).shuffle(1).batch(size),
    "shuffled": lambda shard, files, size: shard(Dataset.range(SAMPLES)).shuffle(9, 1).batch(size),
    "cached": lambda shard, files, size: (
        shard(Dataset.range(SAMPLES)).shuffle(9, 1).cache().shuffle(3, 2).batch(size)
    ),
    "list": lambda shard, files, size: np.array_split(shard(np.arange(SAMPLES)), 5),
}


@pytest.fixture
def job(shared_folder):
    """Runs a loop on the first `ranks`, and returns on all the samples of each step."""
    pattern = hvd.broadcast_object(records.write(shared_folder, COUNTS) if RANK == 0 else None)

    def run(make, steps=None, ranks=SIZE, size=3, name="backup", is_made_anew=False):
        seen, after_step = [], stopping(terminate if ranks == SIZE else crash, steps)
        with process_set(list(range(ranks))) as among, contextlib.suppress(Crash, SystemExit):
            if among.included():

                def dataset():
                    return make(
                        lambda whole: hvd.shard(whole, process_set=among),
                        lambda: hvd.shard_files(pattern, shuffle=True, process_set=among),
                        size,
                    )

                optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=among)
                data, count = dataset(), keras.metrics.Sum()
                backup = hvd.Backup(shared_folder / name, optimizer, count, every=1)
                for _ in backup.epochs(3):
                    for batch in backup.batches(dataset() if is_made_anew else data):
                        ranks < SIZE and after_step()
                        count.update_state(len(batch))
                        seen.append(hvd.allgather(batch, process_set=among).numpy().tolist())
                        ranks == SIZE and after_step()
                assert hvd.allreduce(count.result(), hvd.Sum, process_set=among) == 3 * SAMPLES
        return hvd.broadcast_object(seen)

    run.folder = shared_folder / "backup"
    return run


@pytest.mark.slow
@pytest.mark.parametrize("is_made_anew", [False, True])
@pytest.mark.parametrize("source", ["shuffled", *map(slow, ["files", "grain", "cached", "list"])])
def test_the_batches_are_those_of_an_unbroken_run(job, source, is_made_anew):
    def run(*args, **kwargs):
        return job(SOURCES[source], *args, is_made_anew=is_made_anew, **kwargs)

    unbroken = run(name="unbroken")
    epoch = len(unbroken) // 3
    assert run(2) + run(epoch - 2) + run(epoch + 1) + run() == unbroken
    assert is_made_anew or source in ("grain", "list") or unbroken[0] != unbroken[epoch]


@pytest.mark.slow
@several_ranks
@pytest.mark.parametrize("source", ["files", "in order", "grain"])
def test_on_other_ranks_every_sample_comes_once(job, source):
    legs = [(2, SIZE, 2), (3, 1, 3), (1, SIZE, 4), (4, SIZE, 2), (None, 1, 7)]
    steps = [step for leg in legs for step in job(SOURCES[source], *leg)]
    seen = list(itertools.chain(*steps))
    for start in range(0, 3 * SAMPLES, SAMPLES):
        assert sorted(seen[start : start + SAMPLES]) == list(range(SAMPLES))


@pytest.mark.slow
def test_a_cache_that_is_shuffled_without_a_seed_resumes(job):
    def make(shard, files, size):
        return shard(Dataset.range(SAMPLES)).cache().shuffle(SAMPLES).batch(size)

    tf.random.set_seed(None)
    steps = job(make, 2) + job(make, 6) + job(make)
    assert set(collections.Counter(itertools.chain(*steps)).values()) == {3}


@several_ranks
def test_a_place_that_cannot_be_found_is_refused_and_nothing_changes(job):
    job(SOURCES["shuffled"], 2)
    before = contents(job.folder) if RANK == 0 else None
    with pytest.raises(ValueError, match=r"cannot be resumed exactly.*repeats \d+ samples"):
        job(SOURCES["shuffled"], size=5)
    assert RANK or contents(job.folder) == before


@pytest.mark.slow
def test_files_that_were_moved_are_named(tmp_path, shared_folder):
    def read(name):
        (shared_folder / name).mkdir(exist_ok=True)
        pattern = hvd.broadcast_object(RANK or records.write(shared_folder / name, COUNTS))
        for _ in hvd.Backup(tmp_path).batches(hvd.shard_files(pattern).batch(2)):
            terminate(None)

    with pytest.raises(SystemExit):
        read("before")
    with pytest.raises(ValueError, match="moved, renamed or changed"):
        read("after")


@pytest.mark.slow
def test_stages_breaks_and_second_passes_are_not_repeated(tmp_path):
    def run(folder, after_step):
        value, data = tf.Variable(0.0), Dataset.range(3, output_type=tf.float32).shuffle(3, 1)
        backup = hvd.Backup(folder, value)

        def one_pass():
            for number in backup.batches(data):
                value.assign(value * 0.9 + number + RANK)
                after_step()

        one_pass()
        for epoch in backup.epochs(5):
            one_pass()
            value.assign_add(1)
            one_pass()
            if epoch == 1:
                break
        value.assign(value * 2)
        for _ in backup.epochs(3):
            one_pass()
        return value.numpy()

    for steps in (2, 1, 4, 3, 5, 1):
        with pytest.raises(SystemExit):
            run(tmp_path / "broken", stopping(terminate, steps))
    assert_close(run(tmp_path / "broken", int), run(tmp_path / "unbroken", int))


def test_a_variable_that_a_tape_leaves_local_is_each_ranks_own(tmp_path):
    def run(count, among=None):
        model = mlp()
        optimizer = keras.optimizers.SGD(0.1, 0.9)
        hooked = hvd.DistributedOptimizer(keras.optimizers.SGD(), process_set=among)
        for _ in hvd.Backup(tmp_path / str(count > 2), model, optimizer, hooked).epochs(count):
            with hvd.PartialDistributedGradientTape(local_layers=model.layers[-1]) as tape:
                loss = tf.reduce_mean(model(regression(2, RANK)[0]) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return model.get_weights()

    run(1)
    resumed = run(2)
    (tmp_path / "False").rename(tmp_path / "True") if RANK == 0 else None
    assert_close(resumed, run(2))
    with process_set([0]) as first:
        if SIZE > 1 and first.included():
            with pytest.raises(ValueError, match="holds the local variables of the ranks"):
                run(3, first)


def test_an_optimizer_with_other_variables_is_refused(tmp_path):
    def backup(**options):
        (optimizer := keras.optimizers.Adam(**options)).build([variable := keras.Variable(0.0)])
        return hvd.Backup(tmp_path, variable, optimizer)

    list(backup().epochs(1))
    with pytest.raises(ValueError, match="4 variables for an optimizer that now has 5"):
        backup(amsgrad=True)


def test_stock_keras_loads_the_weights_file(tmp_path):
    weights, *_ = train(tmp_path, lambda: None)
    if RANK == 0:
        model = mlp(7, middle=keras.layers.Dropout(0.3))
        model.load_weights(newest(tmp_path, "weights.h5"))
        assert_close(model.get_weights(), weights, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: hvd.Backup(mlp()), "is no path"),
        (lambda folder: hvd.Backup(folder, 1000), "cannot keep a int"),
        (lambda folder: hvd.Backup(folder, keras.layers.Dense(1)), "has no variables yet"),
        (lambda folder: hvd.Backup(folder, every=0), "every=0"),
        (lambda folder: hvd.Backup(folder, tf.Variable(0), mlp()), "has other weights"),
        (lambda folder: hvd.Backup(folder, tf.Variable([0, 0])), "does not fit"),
        (
            lambda folder: hvd.distribute(compiled(mlp())).fit(
                *regression(2, RANK), callbacks=[keras.callbacks.BackupAndRestore(str(folder))]
            ),
            "that of a custom loop",
        ),
    ],
)
def test_what_cannot_be_kept_or_restored_is_refused(tmp_path, make, message):
    list(hvd.Backup(tmp_path, tf.Variable(0)).epochs(1))
    before = contents(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        make(tmp_path)
    assert contents(tmp_path) == before
