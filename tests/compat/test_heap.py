"""A search finds every live instance once, whenever a program has frozen its heap."""

import gc
import weakref

import keras

from hvdtape._compat import heap


class Sought(keras.Layer):
    pass


def names():
    return sorted(layer.name for layer in heap.instances_of(Sought))


def test_instances_are_found_before_and_after_each_freeze():
    gc.unfreeze()
    gc.collect()  # Another test's layers.
    layers = []
    for number, change in enumerate([gc.freeze, gc.collect, gc.freeze, gc.unfreeze, gc.freeze]):
        layers.append(Sought(name=f"layer{number}"))
        change()
        assert names() == names() == [layer.name for layer in layers]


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
    """Python 3.12 starts with some frozen objects of its own."""
    gc.unfreeze()
    monkeypatch.setattr(heap, "_heap", heap._Heap())
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)
    layer = Sought(name="listed")
    assert "listed" in names()
    assert id(layer) in map(id, gc.get_objects())
