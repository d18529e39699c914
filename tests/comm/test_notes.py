"""Seeded property tests of the notes that ranks exchange."""

import numpy as np
import tensorflow as tf
from hypothesis import assume, given
from hypothesis import strategies as st

from hvdtape._comm.calls import Call
from hvdtape._comm.notes import Notes, of_arrays
from hvdtape._fit.metrics.values import merge
from tests.support.models import assert_close
from tests.support.properties import quick


def notes_of(texts):
    lengths = np.array(list(map(len, texts)))
    return Notes(np.frombuffer(b"".join(texts), np.uint8), np.cumsum(lengths) - lengths, lengths)


@quick
@given(st.lists(st.sampled_from([b"", b"\0", b"a", b"a\0", b"\0a", b"ab"]), min_size=1))
def test_distinct_notes_are_found_under_their_first_member(texts):
    assert list(notes_of(texts)) == texts
    assert notes_of(texts).distinct() == {texts.index(text): text for text in texts}


replica_counts = st.lists(st.integers(0, 3), min_size=1, max_size=2)


@quick
@given(st.lists(st.tuples(st.integers(1, 2), replica_counts), min_size=1, max_size=9))
def test_logs_are_combined_as_a_loop_over_the_ranks_would(ranks):
    def combined(value_of, method):
        texts = [
            of_arrays([np.array([step, *ns]), *(value_of(r, i, n) for i, n in enumerate(ns))])
            for r, (step, ns) in enumerate(ranks)
        ]
        return merge(notes_of(texts).stacks(), slice(1, None), method, by_process=True).numpy()

    last = max(step for step, _ in ranks)
    latest = {rank: counts for rank, (step, counts) in enumerate(ranks) if step == last}
    active = [(r, i, n) for r, counts in latest.items() for i, n in enumerate(counts) if n]
    assume(active)
    rows = [10 * rank + replica for rank, replica, count in active for _ in range(count)]
    assert combined(lambda r, i, n: np.full(n, 10 * r + i), "concat").tolist() == rows
    pairs = np.array([[10.0 * rank + replica, 1] for rank, replica, _ in active])
    shares = np.array([sum(latest[rank]) for rank, _, _ in active])
    weighted = pairs[0] if len(active) == 1 else shares @ pairs / sum(map(sum, latest.values()))
    methods = {"first": pairs[0], "sum": pairs.sum(0), "mean": pairs.mean(0), "auto": weighted}
    for method, expected in methods.items():
        assert_close(combined(lambda r, i, n: np.array([10.0 * r + i, 1]), method), expected)


@quick
@given(st.text())
def test_any_name_of_a_call_can_name_an_op(name):
    with tf.Graph().as_default(), tf.name_scope(f"hvdtape_{Call(name).slug}"):
        assert tf.constant(0).op.name.count("/") == 1
