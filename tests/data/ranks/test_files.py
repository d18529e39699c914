"""`shard_files`, and the warnings about data that is not divided as it should be."""

import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import hvdtape as hvd
from hvdtape._comm.job.step_times import times
from tests.support import records
from tests.support.models import (
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    mlp,
    regression,
)
from tests.support.world import LAST, RANK, SIZE, logged, several_ranks, slow

QUIET = {"verbose": 0, "shuffle": False}


def written(folder, counts, kind="tfrecord"):
    return hvd.broadcast_object(records.write(folder, counts, kind) if RANK == 0 else None)


def of_all_ranks(dataset):
    return hvd.allgather_object([int(number) for number in dataset])


@pytest.mark.many_ranks
@pytest.mark.parametrize(
    ("counts", "kind"),
    [
        ([200, 10, 150, 0, 60, 15, 40, 25], "tfrecord"),
        ([3, 480, 0, 17], "gzip"),
        ([500], "text"),
        slow([0, 0], "tfrecord"),
        ([1], "tfrecord"),
    ],
)
def test_every_record_is_seen_once_and_the_shares_are_even(shared_folder, counts, kind):
    pattern = written(shared_folder, counts, kind)
    parts = of_all_ranks(hvd.shard_files(pattern, records.READERS[kind]).map(records.parse))
    assert [number for part in parts for number in part] == list(range(sum(counts)))
    assert max(map(len, parts)) <= np.ceil(1.1 * sum(counts) / SIZE)


@pytest.mark.many_ranks
def test_a_rank_reads_little_more_than_its_share(shared_folder):
    counts, reads = [40 + index % 5 for index in range(4 * SIZE + 1)], []

    def read(path):
        def note(record):
            return tf.numpy_function(lambda r: reads.append(r) or r, [record], tf.string)

        return tf.data.TFRecordDataset(path).map(note)

    own = list(hvd.shard_files(written(shared_folder, counts), read, shuffle=True))
    assert sum(hvd.allgather_object(len(own))) == sum(counts)
    looks = 16  # At a reader with Python in it, to see whether it keeps its order.
    assert len(reads) - looks <= 1.25 * sum(counts) / SIZE


def test_each_pass_is_dealt_anew_even_after_one_rank_has_had_a_look(shared_folder):
    data = hvd.shard_files(written(shared_folder, [5] * 8 * SIZE), shuffle=True).map(records.parse)
    first, second = of_all_ranks(data), of_all_ranks(data)
    if LAST:
        next(iter(data))
    third = of_all_ranks(hvd.lockstep(data))
    assert first != second != third
    for parts in (first, second, third):
        assert sorted(number for part in parts for number in part) == list(range(40 * SIZE))


@pytest.mark.slow
def test_later_stages_are_those_of_tf_data(shared_folder):
    data = hvd.shard_files(written(shared_folder, [4] * SIZE)).map(records.parse)
    for factor in (2, 5):
        data = data.map(lambda number: number * factor if number > 0 else number)  # noqa: B023
    data = data.filter(lambda number: number != 10).cache().shuffle(9).repeat(2).batch(99)
    found = sorted(np.concatenate(hvd.allgather_object(next(iter(data)).numpy())))
    assert found == sorted([10 * number for number in range(4 * SIZE) if number != 1] * 2)


def test_predictions_come_in_the_order_of_the_files(shared_folder):
    data = hvd.shard_files(written(shared_folder, [3, 4, 2])).map(records.parse).batch(2)
    doubler = compiled(keras.Sequential([keras.layers.Rescaling(2)]), run_eagerly=True)
    assert_close(hvd.predict(doubler, data, verbose=0), 2 * np.arange(9))


def test_files_that_are_missing_or_differ_are_named(shared_folder):
    written(shared_folder, [3, 4])
    with pytest.raises(FileNotFoundError, match=r"no file matches .*/other-\*"):
        hvd.shard_files(f"{shared_folder}/{'other' if LAST else 'part'}-*")
    paths = sorted(shared_folder.iterdir())
    if SIZE > 1:
        with pytest.raises(ValueError, match=f"part-0001, .* rank {SIZE - 1} has no such file"):
            hvd.shard_files(paths[:1] if LAST else paths)
    parts = of_all_ranks(hvd.shard_files(paths[::-1] if RANK else paths).map(records.parse))
    assert [number for part in parts for number in part] == list(range(7))


@pytest.mark.parametrize("files", [2, 8 * SIZE])
def test_a_damaged_file_is_named(shared_folder, files):
    pattern = written(shared_folder, [20] * files)
    damaged = shared_folder / "part-0000"
    if RANK == 0:
        os.truncate(damaged, damaged.stat().st_size - 3)
    hvd.barrier()
    try:
        message = str(len(list(hvd.shard_files(pattern))))
    except tf.errors.DataLossError as error:
        message = error.message
    assert f"{damaged} cannot be read" in hvd.allgather_object(message)[0]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ("data.csv", TypeError, "use hvd.shard_files"),
        ((np.ones((5, 2)), np.ones(4)), ValueError, r"unequal length: \[5, 4\]"),
        (({"a": np.ones(5)}, [1, 2]), ValueError, "unequal length"),
    ],
)
def test_shard_refuses_what_it_would_garble(data, error, message):
    with pytest.raises(error, match=message):
        hvd.shard(data)


def test_shard_still_takes_several_splits_at_once():
    train, test = (np.arange(4 * SIZE),) * 2, (np.arange(SIZE),) * 2
    for parts in (hvd.shard((train, test)), hvd.shard({0: train, 1: test})):
        assert [len(parts[0][1]), len(parts[1][0])] == [4, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "fraction"), [(10, 0.3), (5, 0.1)])
def test_validation_split_holds_out_the_rows_that_one_process_does(rows, fraction):
    data, options = regression(rows), {"validation_split": fraction, "epochs": 2, **QUIET}
    model, reference = (compiled(mlp(), run_eagerly=True) for _ in range(2))
    found = hvd.distribute(model).fit(*hvd.shard(data), 2, **options)
    assert_close(found.history, reference.fit(*data, 2 * SIZE, **options).history, 1e-5)
    assert_same_weights(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "dataset", "dataset of unknown length"])
@pytest.mark.parametrize(("rows", "steps"), [(SIZE + 1, 1), slow(4 * SIZE + 1, 2)])
def test_with_steps_per_epoch_all_ranks_start_their_data_again_together(kind, rows, steps):
    def train(model, data, size):
        dataset = batches(*data, size=size)
        given = {"arrays": (*data, size), "dataset": [dataset]}
        data = given.get(kind, [dataset.filter(lambda *_: True)])
        model.fit(*data, steps_per_epoch=steps, epochs=5, **QUIET)
        return model

    data = regression(rows)
    model = train(hvd.distribute(compiled(mlp(), run_eagerly=True)), hvd.shard(data), 1)
    assert_same_weights(model, train(compiled(mlp(), run_eagerly=True), data, SIZE))


@several_ranks
@pytest.mark.slow
def test_a_job_that_waits_for_its_input_says_so_once(shared_folder):
    def slowly():
        for _ in range(40):
            time.sleep(0.15)
            yield regression(2, RANK)

    model, path = hvd.distribute(compiled(mlp())), shared_folder / "timeline.json"
    before, times.has_warned = hvd.stats(), False
    hvd.start_timeline(path)
    with logged(of_speed=True) as messages:
        model.fit(slowly(), **QUIET)
    hvd.stop_timeline()
    hvd.barrier()
    after = hvd.stats()
    assert sum("The input bounds this job" in message for message in messages) == (RANK == 0)
    assert after.seconds_waiting_for_data > before.seconds_waiting_for_data + 1
    assert after.seconds_computing > before.seconds_computing
    assert path.read_text().count('"name": "step"') == 40 * SIZE
    assert '"waiting for data"' in path.read_text()
    hvd.barrier()


def test_each_rank_writes_its_own_profile(shared_folder):
    board = keras.callbacks.TensorBoard(shared_folder, write_graph=False, profile_batch=(2, 3))
    model = hvd.distribute(compiled(mlp(), run_eagerly=True))
    model.fit(*regression(8, RANK), 2, callbacks=[board], **QUIET)
    # TensorFlow would go on to record every later test's graphs, which doubles the time to trace.
    context.context().disable_graph_collection()
    # Older Keras writes rank 0's into the folder itself, and not into train/.
    folders = [f"rank{RANK}"] if RANK else ["train", "plugins"]
    assert any(list(shared_folder.glob(f"{name}/**/*.xplane.pb")) for name in folders)
    hvd.barrier()


def test_paths_may_be_a_tensor_or_lie_in_a_folder_with_brackets(shared_folder):
    folder = shared_folder / "run[1]"
    folder.mkdir(exist_ok=True)
    hvd.broadcast_object(RANK or records.write(folder, [3, 4]))
    paths = tf.constant(sorted(map(str, folder.iterdir())))
    for given in (paths, list(paths), f"{folder}/*"):
        assert hvd.allreduce(len(list(hvd.shard_files(given))), hvd.Sum) == 7
    for given, cause in ((folder, "That is a folder"), (f"{shared_folder}/a[1]*", "the bracket")):
        with pytest.raises(FileNotFoundError, match=cause):
            hvd.shard_files(given)
    hvd.barrier()
