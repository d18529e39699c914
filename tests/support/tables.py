"""A small recommender, with sharded tables or with stock ones."""

import keras
import numpy as np

import hvdtape as hvd
from tests.support.models import KERAS, assert_close, dense

USERS, ITEMS, TAGS = 11, 23, 7
STOCK = keras.layers.Embedding


def table(kind, rows, width, seed, **options):
    return kind(rows, width, keras.initializers.RandomNormal(0, 0.5, seed), **options)


def recommender(kind, seed=0, model=keras.Model, **options):
    """It has three tables of two widths. One is masked, and one is used twice."""
    shapes = {"user": (), "item": (), "seen": (2, 2), "tags": (3,)}
    inputs = {name: keras.Input(shape, dtype="int32", name=name) for name, shape in shapes.items()}
    users, items = (
        table(kind, rows, 4, seed + rows, name=name, **options)
        for name, rows in (("users", USERS), ("items", ITEMS))
    )
    masks = KERAS > (3, 5)  # Its pooling takes a mask's first row for the whole.
    tags = table(kind, TAGS, 3, seed, mask_zero=masks, name="words")(inputs["tags"])
    features = [
        keras.layers.Flatten()(users(inputs["user"])),
        keras.layers.Flatten()(items(inputs["item"])),
        keras.layers.Flatten()(items(inputs["seen"])),
        keras.layers.GlobalAveragePooling1D()(tags),
    ]
    hidden = dense(5, seed + 1, activation="tanh")(keras.layers.Concatenate()(features))
    return model(inputs, dense(1, seed + 2)(hidden))


def ratings(count, seed=0):
    draw = np.random.default_rng(seed)
    tags = draw.integers(1, TAGS, (count, 3)) * (np.arange(3) < draw.integers(1, 4, (count, 1)))
    x = {
        "user": draw.integers(0, USERS, count),
        "item": draw.integers(0, ITEMS, count),
        "seen": draw.integers(0, ITEMS, (count, 2, 2)),
        "tags": tags,
    }
    return {k: v.astype("int32") for k, v in x.items()}, draw.normal(size=(count, 1)).astype("f4")


def state_of(model):
    """The whole weights, and the optimizer's state."""
    with hvd.gathered_state(model):
        optimizer = model.optimizer.variables if getattr(model, "optimizer", None) else []
        # A loss scale counts the steps of a window as one, and stock Keras each.
        kept = (v for v in (*model.weights, *optimizer) if v.name != "step_counter")
        return [np.array(variable.numpy()) for variable in kept]


def assert_same_state(model, reference, rtol=2e-5):
    assert_close(state_of(model), state_of(reference), rtol)
