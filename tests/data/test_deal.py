"""Seeded property tests of how the records of files are dealt to the ranks."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtape._data.deal import END, Run, hand
from tests.support.properties import quick


@quick
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=40),
    st.integers(1, 70),
    st.floats(0.3, 3),
)
def test_dealing_gives_each_record_to_one_rank_however_wrong_the_guesses(counts, size, error):
    runs = [Run(file, 0, END) for file in range(len(counts))]
    guesses = [max(round(count * error), 1) for count in counts]
    dealt = [
        (file, index)
        for rank in range(size)
        for file, start, stop in hand(runs, guesses, rank, size)
        for index in range(start, min(stop, counts[file]))
    ]
    assert dealt == [(file, index) for file, count in enumerate(counts) for index in range(count)]


@settings(quick, max_examples=25)
@given(
    st.sampled_from([2, 3, 8, 100, 1024]), st.floats(4, 9), st.floats(0, 0.1), st.integers(0, 99)
)
def test_a_rank_gets_and_reads_little_more_than_its_share(size, files_each, spread, seed):
    scales = np.random.default_rng(seed).uniform(-spread, spread, int(np.ceil(size * files_each)))
    counts = (1000 * (1 + scales)).astype(int).tolist()
    runs, share = [Run(file, 0, END) for file in range(len(counts))], sum(counts) / size
    for rank in {0, size - 1, *range(seed % 7, size, 1 + size // 40)}:
        own = hand(runs, counts, rank, size, head_start=1000)
        read = sum(min(stop, counts[file]) for file, _, stop in own)
        assert read - own[0].start <= 1.1 * share
        assert read + 1000 * (rank == 0) <= (1.26 if rank == size - 1 else 1.25) * share + 1
