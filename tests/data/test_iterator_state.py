"""A `tf.data` pipeline goes on from its state as if unbroken, whichever of its parts had ended."""

import functools
import itertools

import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdtape._comm.communicator import alone
from hvdtape._data import iterator_state
from hvdtape._data.file_source import FileSource
from hvdtape._data.files import Files
from hvdtape._data.records import Records
from hvdtape._data.source import DatasetSource, Place, skip
from tests.support import records

Dataset = tf.data.Dataset


def shuffled(count=6, seed=1):
    return Dataset.range(count).shuffle(4, seed)


STAGES = {
    "shuffle": lambda dataset: dataset.shuffle(3, seed=2),
    "shuffle once": lambda dataset: dataset.shuffle(3, seed=3, reshuffle_each_iteration=False),
    "shard": lambda dataset: dataset.shard(2, 1),
    "interleave": lambda dataset: dataset.interleave(with_its_negative, cycle_length=2),
    "map": lambda dataset: dataset.map(tf.negative),
    "batch": lambda dataset: dataset.batch(4).unbatch(),
    "prefetch": lambda dataset: dataset.prefetch(2),
    "twice": lambda dataset: dataset.repeat(2),
    "repeat": lambda dataset: dataset.repeat(),
    "take": lambda dataset: dataset.take(7),
    "concatenate": lambda dataset: dataset.concatenate(shuffled(3, seed=4)),
    "mix": lambda dataset: Dataset.sample_from_datasets(
        [dataset.repeat(), shuffled(3, seed=6).repeat()], seed=5
    ),
}
LONGEST = 12


def with_its_negative(number):
    return Dataset.from_tensor_slices([number, -number])


def source_of(dataset):
    return DatasetSource(dataset, dataset, 1, is_saved=True)


def read(batches, count=LONGEST):
    return [batch.numpy().tolist() for batch in itertools.islice(batches, count)]


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(list(STAGES)), max_size=4), st.integers(1, 6))
@example(["shard", "interleave", "shuffle"], 2)
@example(["twice"], 5)
@example(["concatenate"], 4)
@example(["repeat", "take"], 4)
@example(["shuffle", "batch", "repeat"], 5)
def test_this_pass_and_the_next_are_those_of_an_unbroken_one(names, done):
    def make():
        return functools.reduce(lambda found, name: STAGES[name](found), names, shuffled()).batch(2)

    def after_one_pass():
        dataset = make()
        return dataset if len(read(dataset)) < LONGEST else make()  # It may be endless.

    stock = after_one_pass()
    this, following = read(stock), read(stock)
    source = source_of(after_one_pass())
    state = source.save(skip(source.open(Place()), done))
    resumed = source_of(after_one_pass())
    assert read(resumed.load(Place(), state), LONGEST - done) == this[done:]
    assert len(this) == LONGEST or read(resumed.open(Place())) == following


@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled().cache(),
        lambda: Dataset.range(3).shuffle(10**7),
        lambda: Dataset.sample_from_datasets([Dataset.range(1), Dataset.range(9)], seed=3),
    ],
    ids=["cached", "a huge buffer", "a mixture that would hang"],
)
def test_a_state_that_would_do_harm_is_not_kept(make):
    source = source_of(make())
    assert source.save(source.open(Place())) is None


@pytest.mark.parametrize(("places", "is_kept"), [(4, True), (2**20 + 1, False)])
def test_the_limit_on_buffers_holds_for_files_too(tmp_path, places, is_kept):
    files = Files(records.write(tmp_path, [3]), tf.data.TFRecordDataset, False, 0, alone())
    source = FileSource(Records(files).shuffle(places).batch(1), lambda dataset: dataset)
    assert (source.save(skip(source.open(Place()), 1)) is not None) == is_kept


def test_seeds_fit_only_the_pipeline_that_they_are_from():
    kept = source_of(shuffled().repeat(2)).save_seeds()
    assert source_of(shuffled().repeat(2)).fits(kept)
    assert not source_of(shuffled().repeat(3)).fits(kept)


def test_the_search_for_a_shuffles_count_of_seeds_ends(monkeypatch):
    dataset = shuffled()
    for _ in range(5):
        list(dataset)
    iterator_state.SeedCounter(dataset)
    monkeypatch.setattr(iterator_state, "_MOST_SEEDS", 3)
    with pytest.raises(RuntimeError, match="started more than 3 times"):
        iterator_state.SeedCounter(dataset)
