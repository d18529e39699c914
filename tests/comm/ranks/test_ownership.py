"""State has an owner, and nothing outlives the call or the model that it belongs to."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.communicator import alone
from hvdtape._comm.engines.mpi import MpiEngine
from hvdtape._comm.job import current
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._fit.state import ModelState
from hvdtape._ops.codecs.codec import Uncompressed
from hvdtape._training.hook import Hook
from hvdtape._training.optimizer import hook_options
from hvdtape._training.state.snapshot import SnapshotsInPlace, restore
from tests.support.models import assert_close, batches, compiled, mlp, regression
from tests.support.world import MEAN, OWN, RANK, TOTAL, gradient, several_ranks, sgd, slow, weight

pytestmark = several_ranks


def count_graphs():
    gc.collect()
    return sum(issubclass(type(item), tf.Graph) for item in gc.get_objects())


@pytest.mark.skipif(not hvd.mpi_enabled(), reason="the second communicator needs MPI")
def test_two_communicators_work_side_by_side():
    second = ProcessCommunicator(MpiEngine(), timeout=120)
    a, b, own = weight(), weight(), tf.constant(OWN)
    first_optimizer, second_optimizer = hvd.DistributedOptimizer(sgd()), sgd()
    Hook(second_optimizer, hook_options(op="sum"), lambda: Route(workers=second))
    first_step = tf.function(lambda: first_optimizer.apply([own], [a]))
    second_step = tf.function(lambda: second_optimizer.apply([own], [b]))
    before = hvd.stats().reductions
    first_step(), second_step(), second_step()
    assert (hvd.stats().reductions - before, second.ledger.read().reductions) == (1, 2)
    second.close()
    with pytest.raises(tf.errors.OpError, match=r"before hvd\.shutdown"):
        second_step()
    first_step()
    assert_close([a.numpy(), b.numpy()], [-2 * MEAN, -2 * TOTAL])


def test_a_codec_may_keep_state(any_mode):
    class Delayed(Uncompressed):
        """Sends each bucket one step late."""

        def reduce(self, wire, values, terms):
            sent = memory[terms.number].read_value()
            memory[terms.number].assign(values)
            return super().reduce(wire, sent, terms)

    memory, codec, w = [tf.Variable([0.0])], Delayed("delayed"), weight()
    step = any_mode(lambda k: gradient(hvd.DistributedGradientTape(compression=codec), w, k * OWN))
    assert_close([step(tf.constant(k)) for k in (1.0, 2.0, 3.0)], [0, MEAN, 2 * MEAN])


def test_a_snapshot_gives_a_new_model_its_loss_scale_and_momentum():
    def made(seed):
        momentum = keras.optimizers.SGD(0.1, momentum=0.9)
        return compiled(mlp(seed), keras.optimizers.LossScaleOptimizer(momentum, 256.0))

    trained, new = made(0), made(1)
    trained.train_on_batch(*regression(8))
    source, target = ModelState(trained, Route(alone())), ModelState(new, Route(alone()))
    target.build_optimizers(source.built_for())
    restore(target.inventory(), SnapshotsInPlace(source.inventory()).take())
    assert new.optimizer.built
    for found, expected in zip(new.optimizer.variables, trained.optimizer.variables, strict=True):
        assert_close(found.numpy(), expected.numpy())


def checked(x):
    return tf.debugging.check_numerics(x / 0.0, "caught by all")


def impossible(x):
    """Nothing orders this op before the call, so it holds back only the second message."""
    return x + tf.reduce_sum(tf.fill(tf.cast(-x, tf.int32), x[0]))


@pytest.mark.parametrize(
    "fail",
    [
        checked,
        impossible,
    ],
)
@pytest.mark.graph_ops
def test_an_error_that_every_rank_catches_leaves_no_call_open(fail):
    step = tf.function(lambda x: hvd.grouped_allreduce([fail(x), tf.cast(x, tf.float64)]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant([OWN]))
    assert current.job().communicator.ledger.read().waiting_in is None
    assert_close(tf.function(hvd.allreduce)(tf.constant(OWN)), MEAN)


def test_a_tensorflow_1_graph_is_refused_and_leaves_nothing_behind():
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match="TensorFlow 1 graph"):
        hvd.allreduce(tf.constant(OWN))
    for run in (hvd.grouped_allreduce, tf.function(hvd.grouped_allreduce)):
        assert_close(run([tf.constant(OWN)] * 2), [MEAN] * 2)


@pytest.mark.parametrize("compression", [slow("none"), "fp16"])
def test_eager_calls_with_ever_new_shapes_keep_no_graphs(compression):
    def graphs_after(sizes):
        for size in sizes:
            totals = hvd.grouped_allreduce([tf.fill([size], OWN)] * 2, compression=compression)
            assert_close(totals, [np.full(size, MEAN)] * 2)
        return count_graphs()

    before = graphs_after([1000])
    assert graphs_after(range(1001, 1021)) <= before


def join_iterator_threads():
    for thread in threading.enumerate():
        if thread.name == "hvdtape-iterator":
            thread.join(90)


def test_a_pass_that_ends_early_leaves_no_iterator_to_the_collector():
    """Collecting an old one has held a rank up for 40 s."""

    def iterators():
        return sum(issubclass(type(item), tf.data.Iterator) for item in gc.get_objects())

    unknown_length = batches(*regression(2, RANK), size=1).filter(lambda *_: True)
    model = hvd.distribute(compiled(mlp(), run_eagerly=True))
    gc.collect()
    gc.disable()
    try:
        before = iterators()
        model.fit(unknown_length, verbose=0, shuffle=False)
        model.evaluate(unknown_length, verbose=0)
        join_iterator_threads()
        assert iterators() == before
    finally:
        gc.enable()


def test_fit_does_not_wait_for_an_iterator_that_is_slow_to_end():
    has_returned, waits = threading.Event(), []

    def endless():
        try:
            while True:
                yield regression(2, RANK)
        finally:
            waits.append(has_returned.wait(30))

    specs = tuple(tf.TensorSpec(part.shape, part.dtype) for part in regression(2))
    data = tf.data.Dataset.from_generator(endless, output_signature=specs)
    model = hvd.distribute(compiled(mlp(), run_eagerly=True))
    model.fit(data, steps_per_epoch=2, verbose=0, shuffle=False)
    has_returned.set()
    join_iterator_threads()
    assert waits == [True]


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_that_is_dropped_takes_its_graphs_along(jit_compile):
    def train():
        layer = keras.layers.Dropout(0.1)
        model = compiled(mlp(middle=layer), jit_compile=jit_compile)
        hvd.distribute(model, compression="fp16").train_on_batch(*regression(2))
        return weakref.ref(model), weakref.ref(model.weights[0].value)

    train()
    before = count_graphs()
    references = [*train(), *train()]
    gc.collect()
    assert count_graphs() <= before
    assert [reference() for reference in references] == [None] * 4
