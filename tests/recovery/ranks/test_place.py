"""A resumed `fit` goes on at its place in the data, on whatever number of ranks."""

import collections
import contextlib
import functools
import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._data import feed, lineage
from tests.support import records
from tests.support.models import KERAS, Rows, Scalar, compiled
from tests.support.moments import Crash
from tests.support.world import RANK, SIZE, logged, many_draws, process_set, several_ranks, slow

Dataset = tf.data.Dataset
COUNTS = [9, 0, 21, 4, 1, 13]
SAMPLES = sum(COUNTS)


class Recording(Scalar):
    """Notes this rank's samples of each step, and raises after so many steps of all."""

    def __init__(self, steps):
        super().__init__()
        self.seen, self.steps = [], steps

    def train_step(self, data):
        self.steps -= 1
        if self.steps < 0:
            raise Crash
        x = tf.cast(tf.nest.flatten(data)[0], tf.float32)
        numbers = hvd.allgather(x, process_set=self.ranks_in_use())
        self.seen.append(numbers.numpy().astype(int).tolist())
        return super().train_step((x, x * 0))


@pytest.fixture(scope="module")
def sets():
    """The first n ranks, by n."""
    with contextlib.ExitStack() as stack:
        yield {n: stack.enter_context(process_set(list(range(n)))) for n in range(1, SIZE + 1)}


@pytest.fixture
def job(sets, shared_folder):
    """Runs `fit` on the first `size` ranks, and returns on all the samples of each step."""
    pattern = hvd.broadcast_object(records.write(shared_folder, COUNTS) if RANK == 0 else None)

    def run(make, steps=10**6, size=SIZE, batch=2, together=1, backup=True, **options):
        seen = None
        if size > RANK:
            model, among = Recording(steps), sets[size]
            model.ranks_in_use = lambda: among
            compiled(
                model, keras.optimizers.SGD(0.0), run_eagerly=True, steps_per_execution=together
            )
            hvd.distribute(model, verify=False, process_set=among)
            tools = Tools(functools.partial(hvd.shard, process_set=among), pattern, among, batch)
            data = make(tools)
            options |= {"x": data, "batch_size": batch} if isinstance(data, np.ndarray) else {}
            keeper = keras.callbacks.BackupAndRestore(str(shared_folder / "backup"), save_freq=1)
            with contextlib.suppress(Crash):
                model.fit(
                    **{"x": data, "epochs": 2} | options, callbacks=[keeper] * backup, verbose=0
                )
            seen = list(map(list, model.seen))
        return hvd.broadcast_object(seen)

    run.folder = shared_folder / "backup"
    return run


class Tools(collections.namedtuple("Tools", "shard pattern among batch")):
    def files(self, read=tf.data.TFRecordDataset, shuffle=True):
        found = hvd.shard_files(self.pattern, read, shuffle=shuffle, process_set=self.among)
        return found.map(records.parse)

    def range(self):
        return self.shard(Dataset.range(SAMPLES))

    def grain(self):
        if KERAS < (3, 11):
            pytest.skip("This Keras takes no Grain.")
        return pytest.importorskip("grain").MapDataset.range(SAMPLES)

    def rank(self):
        return self.among.rank()


def shuffled_files(t):
    paths = t.shard(Dataset.list_files(t.pattern, seed=4))
    found = paths.interleave(tf.data.TFRecordDataset, cycle_length=2).map(records.parse)
    return found.shuffle(7, seed=5).batch(t.batch).prefetch(2)


NUMBERED = {
    "arrays": lambda t: t.shard(np.arange(SAMPLES)),
    "files": lambda t: t.files().batch(t.batch),
    "files, shuffled": lambda t: t.files().shuffle(9).batch(t.batch).prefetch(3),
    "files, cached": lambda t: t.files().cache().shuffle(5, t.rank()).batch(t.batch).shuffle(2),
    "grain": lambda t: t.shard(t.grain().shuffle(1)).batch(t.batch),
    "grain, shuffled": lambda t: (
        t.shard(t.grain()).shuffle(t.rank()).to_iter_dataset().batch(t.batch)
    ),
}
ENDLESS = {
    "endless files": lambda t: t.files().shuffle(9).repeat().batch(t.batch),
    "endless files, shuffled last": lambda t: t.files().repeat().shuffle(5).batch(t.batch),
    "endless grain": lambda t: t.shard(t.grain().shuffle(1).repeat()).batch(t.batch),
    "endless grain, shuffled": lambda t: t.shard(t.grain()).shuffle(2).repeat().batch(t.batch),
}
OTHERS = {
    "two shuffles": lambda t: t.range().shuffle(5, seed=1).shuffle(9, seed=2).batch(t.batch),
    "shuffled files": shuffled_files,
    "filtered files": lambda t: t.files().filter(lambda n: n % 5 > 0).shuffle(4).batch(t.batch),
    "cached": lambda t: t.range().cache().shuffle(5, seed=1).batch(t.batch),
    "PyDataset": lambda t: t.shard(Rows(np.arange(SAMPLES), size=t.batch)),
    "a stream of grain": lambda t: t.shard(t.grain().shuffle(3).to_iter_dataset()).batch(t.batch),
    "endless shuffled files": lambda t: shuffled_files(t).repeat(),
    "repeated twice": lambda t: t.shard(Dataset.range(21).shuffle(9, 1).repeat(2)).batch(t.batch),
    "endless dataset": lambda t: t.range().shuffle(5, seed=1).repeat().batch(t.batch),
}
SOURCES = NUMBERED | ENDLESS | OTHERS
QUICK = ("arrays", "grain, shuffled", "endless dataset")


def flat(steps):
    return [number for step in steps for number in step]


def cases(names, quick=QUICK):
    return [name if name in quick else slow(name) for name in names]


@pytest.mark.parametrize("source", cases(SOURCES))
def test_on_the_same_ranks_the_steps_are_those_of_an_unbroken_run(job, source):
    options = {"batch": 5, "epochs": 3} | ({"steps_per_epoch": 4} if "endless" in source else {})
    unbroken = job(SOURCES[source], backup=SIZE == 1, **options)
    with logged() as messages:
        parts = [job(SOURCES[source], steps, **options) for steps in (2, len(unbroken) // 2, 10**6)]
    assert list(itertools.chain(*parts)) == unbroken
    assert not messages
    assert "endless" in source or len(set(collections.Counter(flat(unbroken)).values())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 2}])
def test_a_resume_between_two_passes_has_the_seeds_of_an_unbroken_run(job, options):
    def make(tools):
        return tools.shard(Dataset.range(2 * SIZE).shuffle(9, seed=1).repeat(2)).batch(2)

    unbroken = job(make, backup=False, epochs=4, **options)
    assert job(make, 4, epochs=4, **options) + job(make, epochs=4, **options) == unbroken


@pytest.mark.parametrize("options", [{}, slow({"steps_per_epoch": 100})])
def test_a_pass_that_is_longer_than_the_first_is_read_whole(job, options):
    def growing(tools):
        def numbers():
            return range(next(lengths) if tools.rank() == 0 else 3)

        lengths = itertools.count(1, 4)
        return Dataset.from_generator(numbers, output_signature=tf.TensorSpec([], tf.int64))

    # Alone and with no backup, Keras's own loop would run.
    steps = job(lambda tools: growing(tools).batch(1), backup=SIZE == 1, epochs=3, **options)
    assert len(flat(steps)) == 1 + 5 + 9 + 3 * 3 * (SIZE - 1)


@pytest.mark.slow
def test_a_second_fit_draws_the_seeds_that_keras_would():
    def later_order(prepare):
        data = Dataset.range(9, output_type=tf.float32).shuffle(9, seed=1).batch(5)
        model = prepare(compiled(Scalar(), run_eagerly=True))
        model.fit(Dataset.zip(data, data), steps_per_epoch=2, epochs=2, shuffle=False, verbose=0)
        return [batch.numpy().tolist() for batch in data]

    assert later_order(functools.partial(hvd.distribute, verify=False)) == later_order(lambda m: m)


@several_ranks
def test_validation_data_that_is_longer_than_at_first_is_read_whole():
    def rows():
        return ((np.float32([n]),) * 2 for n in range(next(lengths) if RANK == 0 else 3))

    lengths, spec = itertools.count(1, 4), (tf.TensorSpec([1]),) * 2
    data = Dataset.from_generator(rows, output_signature=spec)
    model = hvd.distribute(compiled(Scalar(), run_eagerly=True), verify=False)
    batches = []
    count = keras.callbacks.LambdaCallback(on_test_begin=lambda _: batches.append(0))
    count.on_test_batch_end = lambda batch, logs: batches.append(batches.pop() + 1)
    x = np.float32([RANK])
    model.fit(x, x, validation_data=data, epochs=3, callbacks=[count], verbose=0)
    assert RANK or batches == [1, 5, 9]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["arrays", *map(slow, ["files", "two shuffles", "grain", "repeated twice"])]
)
@pytest.mark.parametrize("together", [1, 2])
def test_a_pass_that_spans_epochs_resumes(job, source, together):
    options = {"batch": 5, "epochs": 5, "steps_per_epoch": 2, "together": together}
    unbroken = job(SOURCES[source], **options)
    parts = [job(SOURCES[source], steps, **options) for steps in (2, 3, 10**6)]
    if together == 2 and parts[1][-1] == parts[2][0]:  # No backup falls inside an execution.
        parts[1].pop()
    assert list(itertools.chain(*parts)) == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("source", ["two shuffles", "files, shuffled"])
def test_an_iterator_that_is_too_large_to_keep_is_read_up_to_its_place(job, source, monkeypatch):
    monkeypatch.setattr(feed, "_MOST_STATE", 0)
    unbroken = job(SOURCES[source], batch=5)
    assert (
        job(SOURCES[source], len(unbroken) - 2, batch=5) + job(SOURCES[source], batch=5) == unbroken
    )


@pytest.mark.slow
def test_an_iterator_that_only_some_ranks_could_keep_is_read_up_to_its_place(job, monkeypatch):
    monkeypatch.setattr(feed, "_MOST_STATE", feed._MOST_STATE * RANK)
    make = SOURCES["two shuffles"]
    assert job(make, 2, batch=5) + job(make, batch=5) == job(make, batch=5)


@pytest.mark.slow
def test_what_is_done_is_not_read_again(job):
    def read(path):
        return tf.data.TFRecordDataset(path).map(
            lambda record: tf.numpy_function(lambda r: reads.append(r) or r, [record], tf.string)
        )

    def make(tools):
        data = tools.files(read).shuffle(3).batch(2)
        reads.clear()
        return data

    reads = []
    done = flat(job(make, 16 // SIZE, epochs=1))
    assert sorted(done + flat(job(make, epochs=1))) == list(range(SAMPLES))
    assert not set(done) & set(map(int, reads))


def test_a_shuffle_without_a_seed_resumes_from_its_state_or_says_what_repeats(job, monkeypatch):
    def make(tools):
        return tools.range().shuffle(SAMPLES).batch(6)

    tf.random.set_seed(None)
    assert sorted(flat(job(make, 2, epochs=1) + job(make, epochs=1))) == list(range(SAMPLES))
    monkeypatch.setattr(feed, "_MOST_STATE", 0)
    with logged() as messages:
        job(make, 1, epochs=1), job(make, epochs=1)
    assert sum(f"up to {6 * SIZE} samples" in message for message in messages) == (RANK == 0)


def assert_no_sample_is_skipped_or_repeated(job, source, legs, **options):
    """A leg is a number of ranks, a batch size, and the steps after which it is stopped."""
    is_endless = source in ENDLESS
    options |= {"steps_per_epoch": 7, "epochs": 10**6} if is_endless else {}
    with logged() as messages:
        parts = [job(SOURCES[source], steps, size, batch, **options) for size, batch, steps in legs]
        size, batch, _ = legs[-1]
        steps = -(-3 * SAMPLES // (size * batch)) if is_endless else 10**6
        parts.append(job(SOURCES[source], steps, size, batch, **options))
    seen = flat(itertools.chain(*parts))
    if not is_endless:
        assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))
    else:  # Ranks with unequal shares, and a shuffle after the repeat, mix adjacent passes.
        counts = np.bincount(seen, minlength=SAMPLES)
        assert counts.max() - counts.min() <= 2
        if source == "endless grain":
            stream = Tools(*[None] * 4).grain().shuffle(1).repeat()
            assert sorted(seen) == sorted(stream[: len(seen)])
    assert not messages


@several_ranks
@pytest.mark.parametrize("source", cases(NUMBERED | ENDLESS, ["arrays"]))
def test_on_other_ranks_no_sample_is_skipped_or_repeated(job, source):
    legs = [(SIZE, 3, 2), (1, 5, 3), (SIZE, 4, 1), (SIZE, 6, 3), (1, 9, 0)]
    assert_no_sample_is_skipped_or_repeated(job, source, legs)


@pytest.mark.slow
@pytest.mark.many_ranks
@pytest.mark.parametrize("seed", [0, *map(many_draws, range(1, 12))])
def test_every_sample_is_counted_over_files_shuffles_stops_and_ranks(job, seed, monkeypatch):
    draw = random.Random(seed)
    counts = np.diff([0, *sorted(draw.choices(range(SAMPLES), k=draw.randint(0, 11))), SAMPLES])
    kind, buffers = draw.choice(list(records.READERS)), draw.choices([1, 4, 60], k=seed % 3)
    shuffle, folder = draw.random() < 0.7, job.folder.with_name("drawn")
    folder.mkdir(exist_ok=True)
    pattern = hvd.broadcast_object(records.write(folder, counts, kind) if RANK == 0 else None)

    def make(tools):
        data = tools._replace(pattern=pattern).files(records.READERS[kind], shuffle)
        return functools.reduce(lambda d, size: d.shuffle(size), buffers, data).batch(tools.batch)

    legs = [(draw.randint(1, SIZE), draw.randint(3, 6), draw.randint(0, 3)) for _ in range(3)]
    legs = [(size, batch, min(steps, 24 // (size * batch))) for size, batch, steps in legs]
    monkeypatch.setitem(SOURCES, "drawn", make)
    assert_no_sample_is_skipped_or_repeated(job, "drawn", legs)


@several_ranks
@pytest.mark.parametrize("source", ["by rows", slow("by batches")])
def test_other_data_in_its_order_goes_on_within_a_batch(job, source):
    def make(tools):
        whole = Dataset.range(SAMPLES).shuffle(9, seed=1)
        if source == "by rows":
            return tools.shard(whole).batch(tools.batch)
        return tools.shard(whole.batch(tools.batch))

    with logged() as messages:
        legs = [(3, 1, 3), (0, SIZE, 2), (2, SIZE, 2), (1, SIZE, 5), (10**6, 1, 7)]
        seen = flat(step for leg in legs for step in job(make, *leg, epochs=1))
    assert sorted(seen) == list(range(SAMPLES))
    assert not messages


def test_a_resume_that_would_repeat_samples_is_refused_by_default(job):
    def make(tools):
        return tools.range().batch(tools.batch, drop_remainder=True).shuffle(9, seed=1)

    job(make, 2, batch=3, epochs=1)
    model = hvd.distribute(compiled(Scalar()))
    data = make(Tools(hvd.shard, None, None, 5)).map(lambda x: (tf.cast(x, tf.float32),) * 2)
    with pytest.raises(ValueError, match=f"cannot be resumed exactly.*repeats {6 * SIZE} samples"):
        model.fit(data, callbacks=[keras.callbacks.BackupAndRestore(str(job.folder))], verbose=0)
    assert RANK or list(job.folder.glob("*.json"))


@several_ranks
def test_without_the_checks_an_iterator_has_the_form_of_a_plain_shard():
    """Backups of format 3 hold such iterators."""
    hvd.distribute(compiled(Scalar()), verify=False)
    whole = Dataset.range(SAMPLES)
    assert lineage.form(hvd.shard(whole)) == lineage.form(whole.shard(SIZE, RANK))


def test_a_changed_batch_size_is_noticed_although_the_length_is_unknown(job):
    def make(tools):
        return tools.range().filter(lambda _: True).shuffle(9, seed=1).batch(tools.batch)

    job(make, 2, batch=3, epochs=1)
    with logged() as messages:
        assert len(set(flat(job(make, batch=6, epochs=1)))) == SAMPLES - 6 * (SIZE == 1)
    said = any(f"starts again, and repeats {6 * SIZE} samples" in message for message in messages)
    assert said == (RANK == 0 and SIZE > 1)


@several_ranks
def test_arrays_that_were_divided_in_another_way_start_their_pass_again(job):
    def make(tools):
        return np.array_split(np.arange(SAMPLES), tools.among.size())[tools.rank()]

    job(make, 2, epochs=1)
    with logged() as messages:
        assert sorted(flat(job(make, size=1, batch=9, epochs=1))) == list(range(SAMPLES))
    assert any("starts again" in message for message in messages) == (RANK == 0)
