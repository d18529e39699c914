"""A search finds every live instance once, however the heap was collected or frozen."""

import functools
import gc
import weakref

import keras
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdtape._compat import heap


class Sought(keras.Layer):
    pass


def names():
    return sorted(layer.name for layer in heap.instances_of(Sought))


MOVES = {"freeze": gc.freeze, "unfreeze": gc.unfreeze} | {
    f"collect {generation}": functools.partial(gc.collect, generation) for generation in range(3)
}


@settings(derandomize=True, deadline=None, max_examples=6)
@given(st.lists(st.lists(st.sampled_from(list(MOVES)), max_size=2), max_size=3))
@example([["freeze"], ["collect 2"], ["freeze"], ["unfreeze"], ["collect 0"], ["collect 1"], []])
def test_instances_are_found_wherever_the_collector_has_moved_them(rounds):
    gc.unfreeze()
    gc.collect()  # Another test's layers.
    layers = []
    for number, moves in enumerate(rounds):
        layers.append(Sought(name=f"layer{number}"))
        for move in moves:
            MOVES[move]()
        assert names() == names() == [layer.name for layer in layers]
    gc.unfreeze()


def test_a_search_soon_after_another_lists_only_the_new_objects(monkeypatch):
    """`lockstep` searches in every turn of a rank whose data has ended."""
    counts, get_objects = [], gc.get_objects

    def counting(*generation):
        counts.append(len(listed := get_objects(*generation)))
        return listed

    gc.unfreeze()
    older = Sought(name="older")
    names()
    gc.collect()  # So that no collection is due in what follows.
    names()
    monkeypatch.setattr(gc, "get_objects", counting)
    newer = Sought(name="newer")
    assert {older.name, newer.name} <= set(names())
    assert 0 < sum(counts) < len(get_objects()) / 20


def test_a_remembered_instance_can_still_be_freed():
    layer = Sought(name="frozen")
    gc.freeze()
    assert "frozen" in names()
    reference, layer = weakref.ref(layer), None
    gc.unfreeze()
    gc.collect()
    assert reference() is None
    assert names() == []


def test_a_search_freezes_nothing_in_a_program_that_does_not(monkeypatch):
    """Python 3.12 starts with some frozen objects of its own, so their count shows no freeze."""
    gc.unfreeze()
    monkeypatch.setattr(heap, "_heap", heap._Heap())
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)
    layer = Sought(name="listed")
    assert "listed" in names()
    assert id(layer) in map(id, gc.get_objects())
