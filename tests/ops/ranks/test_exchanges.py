"""alltoall, reducescatter, the grouped gather, Product and Adasum."""

import contextlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current
from tests.support.models import Scalar, assert_close, compiled
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    TOTAL,
    gradient,
    mismatch,
    on_horovod,
    several_ranks,
    sgd,
    slow,
    weight,
)

RANKS = range(SIZE)


def count(source, target):
    """How many rows go from one rank to another. Some are 0."""
    return (source + 2 * target) % 3 + source


def rows(source, target):
    return 100.0 * source + 10 * target + np.arange(3 * count(source, target)).reshape(-1, 3)


SPLITS = [count(RANK, target) for target in RANKS]
OUTGOING = np.concatenate([rows(RANK, target) for target in RANKS]).astype("float32")
INCOMING = np.concatenate([rows(source, RANK) for source in RANKS])


@pytest.mark.contract
def test_alltoall_with_uneven_splits_and_its_gradient(xla_when_slow):
    @xla_when_slow
    def step(x, splits):
        with tf.GradientTape() as tape:
            tape.watch(x)
            received, counts = hvd.alltoall(x, splits)
            loss = received * OWN
        return received, counts, tape.gradient(loss, x)[:, 0]

    found = step(tf.constant(OUTGOING), tf.constant(SPLITS))
    targets = np.repeat(2 * np.arange(SIZE) + 1, SPLITS)
    assert_close(found, (INCOMING, [count(source, RANK) for source in RANKS], targets), 0)
    assert found[1].dtype == tf.int32


@pytest.mark.parametrize("dtype", ["bool", "int64", slow("bfloat16")])
def test_alltoall_in_equal_parts_of_shapes_that_a_trace_does_not_know(dtype):
    step = tf.function(hvd.alltoall, input_signature=[tf.TensorSpec([None, None], dtype)])
    table = tf.cast(np.arange(SIZE * SIZE * 4).reshape(SIZE, SIZE, 2, 2) % 7, dtype)
    assert_close(step(tf.reshape(table[RANK], [-1, 2])), tf.reshape(table[:, RANK], [-1, 2]), 0)


@pytest.mark.parametrize("bad", [[3] * SIZE, [SIZE, *[0] * SIZE], [SIZE + 1, *[-1] * (SIZE > 1)]])
def test_one_ranks_bad_splits_raise_on_every_rank(mode, bad):
    step, x = mode(lambda x, splits: hvd.alltoall(x, splits)[0]), tf.ones([SIZE])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"on these ranks: {SIZE - 1}. Give"):
        step(x, tf.constant(bad if LAST else [1] * SIZE))
    assert_close(step(x, tf.ones([SIZE], tf.int32)), x)


@several_ranks
def test_a_gradient_that_an_idle_rank_would_lose_is_an_error():
    x = tf.Variable(tf.ones([SIZE]))
    with current.route().sample_weights.during_step({None: (float(not LAST),)}):
        with tf.GradientTape() as tape:
            received = hvd.alltoall(x)
        with mismatch("of this rank has ended") if LAST else contextlib.nullcontext():
            assert_close(tape.gradient(received, x), np.arange(SIZE) < SIZE - 1)


@several_ranks
def test_rows_that_do_not_divide_or_differ():
    with pytest.raises(ValueError, match="rows must divide evenly"):
        hvd.alltoall(tf.ones([SIZE + LAST]))
    with mismatch(r"rows of float32\[1\].*rows of float32\[2\]"):
        tf.function(hvd.alltoall)(tf.ones([SIZE, 1 + LAST]))


@several_ranks
@on_horovod
def test_what_an_engine_could_not_count_travels_in_pieces(mode, monkeypatch):
    engine, sizes = current.job().engine, []
    monkeypatch.setattr(engine, "max_bytes", 16 * SIZE)  # Four floats from each rank.
    table = tf.Variable(tf.zeros([3 * SIZE, 3]))

    @mode
    def step(x):
        with hvd.DistributedGradientTape() as tape:
            loss = tf.gather(table, tf.range(3) + 3 * RANK) * OWN
        slices = tape.gradient(loss, table)
        return hvd.allgather(x), hvd.alltoall(x, SPLITS)[0], tf.convert_to_tensor(slices)[::3, 0]

    if mode is not tf.function:
        gather = engine.allgather
        monkeypatch.setattr(engine, "allgather", lambda t, k: sizes.append(t.shape) or gather(t, k))
    everything = np.concatenate([rows(s, t) for s in RANKS for t in RANKS])
    expected = everything, INCOMING, (2 * np.arange(SIZE) + 1) / SIZE
    assert_close(step(tf.constant(OUTGOING)), expected)
    assert all(shape[0] <= 4 for shape in sizes)
    monkeypatch.undo()
    monkeypatch.setattr(engine, "max_bytes", 100 * SIZE)
    assert hvd.allgather_object("x" * 250 * RANK) == ["x" * 250 * rank for rank in RANKS]


def test_reducescatter_of_uneven_parts_and_its_gradient(xla_when_slow):
    whole = np.arange(2 * (2 * SIZE + 1), dtype="float32").reshape(-1, 2)

    @xla_when_slow
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            parts = [hvd.reducescatter(x), hvd.reducescatter(x, op=hvd.Sum, prescale_factor=2.0)]
            losses = [part * OWN for part in parts]
        return parts, [tape.gradient(loss, x)[:, 0] for loss in losses]

    own = np.array_split(whole, SIZE)[RANK]
    owners = np.repeat(2 * np.arange(SIZE) + 1, [3] + [2] * (SIZE - 1))
    expected = [own * MEAN, 2 * own * TOTAL], [owners / SIZE, 2 * owners]
    assert_close(step(tf.constant(whole * OWN)), expected)


@pytest.mark.parametrize(("compression", "width"), [("none", 4), ("fp16", 2)])
def test_a_grouped_reducescatter_sends_half_of_an_allreduce(compression, width):
    shapes = {"float32": [SIZE, 25600], "int32": [1], "float64": [0, 2], "bfloat16": [SIZE, 0]}
    tensors = [tf.cast(tf.fill(shape, OWN), dtype) for dtype, shape in shapes.items()]
    before = hvd.stats()
    parts = hvd.grouped_reducescatter(tensors, compression=compression)
    for part, tensor in zip(parts, tensors, strict=True):
        assert part.dtype == tensor.dtype
        assert_close(part, np.array_split(np.full(tensor.shape, MEAN), SIZE)[RANK], 1e-3)
    sent = hvd.stats().bytes_sent - before.bytes_sent
    assert sent == pytest.approx(25600 * width * (SIZE - 1), rel=0.05)
    assert hvd.stats().collectives - before.collectives == (SIZE > 1)


def test_a_grouped_allgather_and_an_assigning_broadcast(xla_when_slow):
    w, before = weight([OWN, OWN]), hvd.stats().collectives

    @xla_when_slow
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            ids, values = hvd.grouped_allgather([tf.range(RANK), x])
        return ids, values, tape.gradient(values, x), hvd.broadcast_([w], SIZE - 1)

    ids, values = [i for r in RANKS for i in range(r)], 2 * np.arange(SIZE) + 1
    assert_close(step(tf.constant([OWN])), (ids, values, [SIZE], [values[[-1, -1]]]))
    assert hvd.stats().collectives - before == 3 * (SIZE > 1)
    assert w.numpy()[0] == values[-1]


@pytest.mark.parametrize("module", [hvd, hvd.tensorflow], ids=lambda module: module.__name__)
def test_objects_that_only_cloudpickle_takes(module):
    assert module.broadcast_object_fn(SIZE - 1)(lambda: RANK)() == SIZE - 1
    assert [get() for get in module.allgather_object(lambda: RANK)] == list(RANKS)


def test_an_object_keeps_a_class_that_the_script_defines(monkeypatch):
    kind = type("Settings", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Settings", kind, raising=False)
    assert isinstance(hvd.broadcast_object(kind()), kind)


def test_a_product_and_its_gradient(xla_when_slow):
    table = np.arange(2.0, 2 + 3 * SIZE).reshape(SIZE, 3)
    table[0, 1] = table[:, 2] = 0

    @xla_when_slow
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            product = hvd.allreduce(x, op=hvd.Product)
        return product, tape.gradient(product, x)

    others = np.delete(table, RANK, 0).prod(0)
    assert_close(step(tf.constant(table[RANK], tf.float32)), (table.prod(0), SIZE * others))


def adasum(gradients):
    """The paper's formula, level by level."""
    if len(gradients) == 1:
        return gradients[0]
    combined = [
        (1 - np.vdot(a, b) / (2 * np.vdot(a, a))) * a
        + (1 - np.vdot(a, b) / (2 * np.vdot(b, b))) * b
        for a, b in zip(gradients[::2], gradients[1::2], strict=False)
    ]
    return adasum(combined + gradients[2 * len(combined) :])


@pytest.mark.contract
@pytest.mark.many_ranks
@pytest.mark.parametrize(("compression", "rtol"), [("none", 1e-6), slow("fp16", 2e-3)])
def test_adasum_follows_the_paper_for_each_tensor(xla_when_slow, compression, rtol):
    def inputs(rank):
        random = np.random.default_rng(rank)
        return [random.normal(1, 1, shape) * size for shape, size in (((), 1e-30), ((7, 3), 1e30))]

    step = xla_when_slow(lambda t: hvd.grouped_allreduce(t, op=hvd.Adasum, compression=compression))
    expected = [adasum(list(parts)) for parts in zip(*map(inputs, RANKS), strict=True)]
    assert_close(step([tf.constant(t, tf.float32) for t in inputs(RANK)]), expected, rtol)


def test_by_adasum_orthogonal_gradients_add_and_parallel_ones_average():
    w, table = weight([0.0] * SIZE), tf.Variable(tf.zeros([SIZE]))
    assert_close(gradient(hvd.DistributedGradientTape(op=hvd.Adasum), w, 3.0), np.full(SIZE, 3))
    optimizer = hvd.DistributedOptimizer(sgd(), op="adasum")
    with tf.GradientTape() as tape:
        loss = OWN * tf.gather(table, [RANK])
    optimizer.apply([tape.gradient(loss, table)], [table])
    assert_close(-table, 2 * np.arange(SIZE) + 1)


def test_in_fit_adasum_leaves_out_a_rank_whose_data_has_ended():
    model = compiled(Scalar(), sgd(), loss=lambda _, prediction: prediction, run_eagerly=True)
    x = np.array([[1.0], [5.0]][: 1 if RANK else 2])
    hvd.distribute(model, op=hvd.Adasum).fit(x, x, 1, verbose=0, shuffle=False)
    assert_close(model.w.numpy(), -6)


def test_ranks_and_sizes_as_ops(any_mode):
    @any_mode
    def step():
        ops = hvd.rank_op, hvd.size_op, hvd.local_rank_op, hvd.local_size_op
        return [2 * op() for op in (*ops, hvd.process_set_included_op)]

    assert_close(step(), 2 * np.array([RANK, SIZE, RANK, SIZE, 1]), 0)
