"""Every row is used once, or the job stops."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import Rows, assert_close
from tests.support.one_weight import QUIET, column, prepared, silence
from tests.support.world import RANK, mismatch, slow, two_ranks
from tests.training.ranks.test_loops import stepper

pytestmark = two_ranks
Dataset = tf.data.Dataset
X, Y = np.ones((24, 1), "float32"), column(range(24))
DIFFER, SAME = "data differ before hvd.shard", "All ranks were given the same data"


def grain():
    return pytest.importorskip("grain")


def whole():
    return Dataset.from_tensor_slices((X, Y))


def in_order(seed):
    return X, np.random.default_rng(seed).permutation(Y)


def stock_model(**options):
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    return prepared(keras.Sequential([keras.Input((1,)), dense]), 0.01, run_eagerly=True, **options)


def train(way, data, **options):
    if way == "fit":
        model = stock_model()
        model.fit(*data if isinstance(data, tuple) else [data], **QUIET | options)
        return
    hvd.distribute(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    *_, step = stepper()
    data = [data] if isinstance(data, tuple) else data
    for batch in hvd.lockstep(data) if way == "lockstep" else data:
        step(*batch)


def listed(folder, seed):
    if RANK == 0:
        for label in range(24):
            (folder / f"{label}.txt").write_text(str(label))
    hvd.barrier()
    files = Dataset.list_files(str(folder / "*.txt"), seed=seed)
    labels = files.interleave(tf.data.TextLineDataset).map(tf.strings.to_number)
    return hvd.shard(labels).map(lambda y: ([1.0], [y])).batch(6)


SOURCES = {
    "shuffle": lambda seed, _: hvd.shard(whole().shuffle(24, seed=seed)).batch(6),
    "batches": lambda seed, _: hvd.shard(whole().shuffle(24, seed=seed).batch(6)),
    "split": lambda seed, _: hvd.shard(tuple(part[:20] for part in in_order(seed))),
    "list_files": lambda seed, folder: listed(folder, seed),
    "PyDataset": lambda seed, _: hvd.shard(Rows(*in_order(seed), size=6)),
    "Grain": lambda seed, _: hvd.shard(
        grain().MapDataset.source(list(zip(X, Y, strict=True))).shuffle(seed)
    ).batch(6),
}


@pytest.mark.parametrize("way", [slow("fit"), "lockstep", slow("loop")])
@pytest.mark.parametrize("source", SOURCES)
def test_data_that_differs_before_the_shard(way, source, shared_folder):
    if (
        source == "Grain"
        and way == "fit"
        and not hasattr(keras.src.trainers.data_adapters, "grain_dataset_adapter")
    ):
        pytest.skip("needs a Keras that takes Grain")
    with silence():
        train(way, SOURCES[source](7, shared_folder))
    with mismatch(DIFFER):
        train(way, SOURCES[source](7 + RANK, shared_folder))


@pytest.mark.parametrize("way", ["fit", "lockstep"])
def test_a_generator_that_differs(way):
    def data(seed):
        return hvd.shard(batch for batch in Rows(*in_order(seed), size=6))

    with silence():
        train(way, data(0))
    with mismatch(DIFFER):
        train(way, data(RANK))


def test_a_stop_comes_before_the_first_update_and_verify_turns_it_off():
    data = SOURCES["shuffle"](RANK, None)
    with mismatch(DIFFER):
        (model := stock_model()).fit(data, **QUIET)
    assert int(model.optimizer.iterations) == 0
    stock_model(verify=False).fit(data, **QUIET)
    stock_model(verify=False).fit(X, Y, **QUIET)
    stock_model()


class Reshuffling(Rows):
    def on_epoch_end(self):
        self.arrays = in_order(RANK)


def look_on_rank_0(data):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: RANK or next(iter(data)))


@pytest.mark.parametrize("cause", ["PyDataset", "a look on one rank", "a late row"])
def test_data_that_comes_to_differ(cause):
    data = (
        hvd.shard(Reshuffling(X, Y, size=6))
        if cause == "PyDataset"
        else SOURCES["shuffle"](7, None)
    )
    if cause == "a late row":
        late = Dataset.range(10_000).filter(lambda number: number != 5000 * RANK - 1 + RANK)
        data = (
            hvd.shard(late)
            .batch(2500)
            .map(lambda rows: (tf.cast(rows[:, None] % 3, tf.float32),) * 2)
        )
    callbacks = [look_on_rank_0(data)] * (cause == "a look on one rank")
    with mismatch(DIFFER):
        train("fit", data, epochs=3, callbacks=callbacks)


def noisy(x, y):
    return x + tf.random.normal([1], seed=RANK), y


def endlessly():
    random = np.random.default_rng(RANK)
    return ((X[:6], random.choice(Y, 6)) for _ in itertools.count())


@pytest.mark.parametrize(
    "make",
    [
        lambda: hvd.shard(whole().shuffle(24, seed=RANK).repeat()).batch(6),
        lambda: whole().shuffle(24, seed=RANK).repeat().batch(6),
        lambda: hvd.shard(endlessly()),
        lambda: hvd.shard(whole().map(noisy)).batch(6),
        lambda: Dataset.from_tensor_slices(hvd.shard((X, Y // 2 + 50))).batch(6),
    ],
)
def test_no_false_alarms(make):
    with silence():
        train("fit", make(), steps_per_epoch=2, validation_data=(X, Y))


@pytest.mark.parametrize("way", ["fit", "lockstep"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, Y),
        lambda: whole().shuffle(24, seed=RANK).batch(6),
        lambda: whole().shuffle(24, seed=RANK).map(lambda x, y: (x, y + 1)).batch(6),
        lambda: Rows(*in_order(RANK), size=6),
    ],
)
def test_the_same_data_on_all_ranks(way, make):
    with mismatch(SAME):
        train(way, make())


def test_a_loop_that_does_not_train_may_read_the_same_data():
    stock_model()
    assert len(list(hvd.lockstep(whole().batch(6)))) == 4


def test_one_cache_file_for_all_ranks(shared_folder):
    data = hvd.shard(whole()).batch(6)
    with pytest.raises(ValueError, match=r"cache their parts .* hvd\.rank\(\)"):
        train("fit", data.cache(str(shared_folder / "cache")))
    train("fit", data.cache(str(shared_folder / f"cache{RANK}")), epochs=2)
    hvd.barrier()


@pytest.fixture
def files(shared_folder):
    contents = {"a": range(20), "b": range(20, 24), "empty": ()}
    for name, lines in contents.items() if RANK == 0 else ():
        (shared_folder / name).write_text("".join(f"{line}\n" for line in lines))
    hvd.barrier()
    yield [str(shared_folder / name) for name in contents]
    hvd.barrier()


def shuffled_in_python(path):
    def lines(name):
        yield from np.random.default_rng().permutation(tf.io.read_file(name).numpy().split())

    return Dataset.from_generator(lines, tf.string, (), args=[path])


READERS = {
    "lines": tf.data.TextLineDataset,
    "whole files": lambda path: Dataset.from_tensors(tf.io.read_file(path)),
    "shuffled": lambda path: tf.data.TextLineDataset(path).shuffle(20),
    "shuffled in Python": shuffled_in_python,
}


def everyones(records):
    own = [record.numpy() for record in records]
    return sorted(itertools.chain(*hvd.allgather_object(own)))


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("twice", [False, True])
def test_shard_files_gives_what_one_process_reads(files, reader, twice):
    paths, read = files + files[1:2] * twice, READERS[reader]
    expected = sorted(record.numpy() for path in paths for record in read(path))
    assert everyones(hvd.shard_files(paths, read)) == expected


def test_shard_files_caches_each_ranks_part_apart(files):
    records = hvd.shard_files(files, READERS["lines"]).cache(f"{files[0]}.cache")
    assert everyones(records) == everyones(records) == sorted(b"%d" % n for n in range(24))


@pytest.mark.slow
def test_what_goes_by_position_is_refused_after_shard_files(files):
    records, others = (hvd.shard_files(paths, READERS["lines"]) for paths in (files, files[:1]))
    for cut in (records.take, records.skip, records.batch(2).take, records.batch(2).skip):
        with pytest.raises(ValueError, match="each rank's own records"):
            cut(2)
    assert len(list(records.batch(2).take(1))) == 1
    assert len(list(records.repeat().take(30))) == 30
    with pytest.raises(ValueError, match="is zipped with other data"):
        hvd.lockstep(Dataset.zip((records, others)))
    assert len(list(hvd.lockstep(Dataset.zip((records, Dataset.counter())).batch(24)))) == 1


class Loader:
    """As torch's DataLoader, an object that gives batches."""

    def __iter__(self):
        return iter([Y])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (
            hvd.shard(grain().MapDataset.source(Y))
            .batch(2)
            .to_iter_dataset()
            .mp_prefetch(grain().MultiprocessingOptions(num_workers=2))
        ),
        lambda: hvd.shard(Dataset.from_tensor_slices(Y)).shuffle(9).batch(2),
        lambda: hvd.shard(Dataset.from_tensor_slices(Y)).batch(5, drop_remainder=True),
        lambda: Rows(hvd.shard(Y), size=2),
        lambda: Y[: 2 + 4 * RANK],
        Loader,
    ],
)
def test_predict_refuses_rows_whose_order_it_cannot_tell(make):
    with pytest.raises(ValueError, match=r"cannot tell the order|not as hvd\.shard made them"):
        hvd.predict(keras.Sequential([keras.layers.Identity()]), make(), verbose=0)


@pytest.mark.parametrize("count", [2, 5])
def test_predict_on_batches_of_different_widths(count):
    expected = [[float(width)] * width for width in range(1, count + 1)]
    data = hvd.shard(
        Dataset.range(1, count + 1).map(lambda n: tf.fill([1, n], tf.cast(n, tf.float32)))
    )
    model = keras.Sequential([keras.layers.Identity()])
    assert_close(hvd.predict(model, data, verbose=0).to_list(), expected)
