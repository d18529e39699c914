"""The even ranks are one set, and the odd ranks another."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
import hvdtape.tensorflow as horovod
from hvdtape._comm.engines.mpi import MpiEngine
from tests.support.models import (
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    mlp,
    regression,
)
from tests.support.world import (
    LAST,
    OWN,
    RANK,
    SIZE,
    communicator,
    gradient,
    mismatch,
    sgd,
    slow,
    three_ranks,
    weight,
)

pytestmark = [pytest.mark.process_sets, three_ranks]
MEMBERS = list(range(RANK % 2, SIZE, 2))
VALUES, PLACE = 2.0 * np.array(MEMBERS) + 1, RANK // 2


@pytest.fixture(scope="module")
def halves():
    """This rank's set, and the other."""
    sets = [hvd.add_process_set(range(first, SIZE, 2)) for first in range(2)]
    yield sets[RANK % 2], sets[1 - RANK % 2]
    assert [hvd.remove_process_set(found) for found in sets * 2] == [True, True, False, False]


def test_what_a_set_says_of_itself(halves):
    own, other = halves
    assert (own.ranks, own.rank(), own.size()) == (MEMBERS, PLACE, len(MEMBERS))
    assert (own.included(), other.included(), own.process_set_id) == (True, False, 1 + RANK % 2)
    assert (hvd.global_process_set.rank(), hvd.global_process_set.size()) == (RANK, SIZE)
    included = [hvd.process_set_included_op(s.process_set_id) for s in halves]
    assert_close([*included, hvd.size_op(own.process_set_id)], [1, 0, len(MEMBERS)])


def test_every_collective_stays_in_its_set(halves, xla_when_slow):
    among, w = {"process_set": halves[0]}, weight(OWN)

    @xla_when_slow
    def step(x):
        hvd.barrier(**among)
        hvd.broadcast_variables([w], MEMBERS[-1], **among)
        each = tf.fill([len(MEMBERS)], x)
        return [
            hvd.allreduce(x, **among),
            hvd.allreduce(x),
            hvd.allgather(x, **among),
            hvd.broadcast(x, MEMBERS[-1], **among),
            hvd.alltoall(each, **among),
            hvd.reducescatter(each, op=hvd.Sum, **among),
            gradient(hvd.DistributedGradientTape(compression="fp16", **among), w, x),
        ]

    mean, last = VALUES.mean(), VALUES[-1]
    expected = [mean, SIZE, VALUES, last, VALUES, [VALUES.sum()], mean]
    assert_close([step(tf.constant(OWN)), w.numpy()], [expected, last])
    hvd.assert_in_sync([w], **among)
    assert hvd.allgather_object(RANK, **among) == MEMBERS
    assert hvd.broadcast_object(RANK, MEMBERS[-1], **among) == MEMBERS[-1]
    assert_close(hvd.unshard(hvd.shard(np.arange(5), **among), **among), np.arange(5))
    turns = hvd.lockstep(range(RANK + 1), drop_remainder=True, **among)
    assert list(turns) == list(range(MEMBERS[0] + 1))
    assert hvd.join(**among) == MEMBERS[-1]


@pytest.mark.parametrize("eager", [True, slow(False)])
def test_two_sets_train_two_models_at_once(halves, eager):
    def make(seed, norm):
        return compiled(mlp(seed, middle=norm()), metrics=["mae"], run_eagerly=eager)

    own, data = halves[0], regression(6 * len(MEMBERS) + 1 + 3 * (RANK % 2), RANK % 2)
    model = hvd.distribute(make(RANK, hvd.SyncBatchNormalization), process_set=own)
    reference, part = (
        make(MEMBERS[0], keras.layers.BatchNormalization),
        hvd.shard(data, process_set=own),
    )
    options = {"epochs": 1 + RANK % 2, "verbose": 0, "shuffle": False}
    found = model.fit(batches(*part, size=4), **options).history
    assert_close(
        found, reference.fit(batches(*data, size=4 * len(MEMBERS)), **options).history, 1e-5
    )
    assert_same_weights(model, reference, 1e-5)
    assert_close(hvd.predict(model, part[0], verbose=0), reference(data[0]), 1e-4)


def test_a_rank_outside_gets_an_error_but_in_horovods_modules_keeps_its_gradients(halves):
    w, other = weight(), halves[1]
    for call in (
        other.rank,
        lambda: hvd.allreduce(1.0, process_set=other),
        lambda: hvd.distribute(compiled(mlp()), process_set=other),
        lambda: gradient(hvd.DistributedGradientTape(process_set=other), w, OWN),
    ):
        with pytest.raises(ValueError, match=rf"Rank {RANK} is not in the process set \["):
            call()
    tape = horovod.DistributedGradientTape(tf.GradientTape(), process_set=other)
    assert gradient(tape, w, OWN) == OWN


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_tape_over_a_set_and_a_hook_over_all_count_each_rank_once(halves, op):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), op=op)
    tape = hvd.DistributedGradientTape(op=op, process_set=halves[0])
    optimizer.apply([gradient(tape, w, OWN**2)], [w])
    total = sum((2 * rank + 1) ** 2 for rank in range(SIZE))
    assert_close(w.numpy(), -total / (SIZE if op is hvd.Average else 1))


def test_bad_input_raises_on_every_rank(halves):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass one of the process set"):
        hvd.broadcast(1.0, halves[1].ranks[0], process_set=halves[0])
    with mismatch(r"process sets=\[0\], rank \d has process sets=\[1\]"):
        hvd.add_process_set([int(LAST)])
    for ranks, message in (([0, SIZE], "from 0 to"), (range(0, SIZE, 2), "duplicate")):
        with pytest.raises(ValueError, match=message):
            hvd.add_process_set(ranks)
    if len(MEMBERS) > 1:
        with mismatch(f"rank {MEMBERS[0]} has float32.*rank {MEMBERS[1]} has float32"):
            hvd.allreduce(tf.ones([1 + PLACE]), process_set=halves[0])


def test_a_graph_that_was_traced_before_a_set_changed(halves):
    included = tf.function(lambda: hvd.process_set_included_op(3))
    assert included() == -3
    pair = hvd.add_process_set([1, 2])
    assert included() == (RANK in (1, 2))
    step = tf.function(lambda: hvd.allreduce(OWN, process_set=pair))
    assert not pair.included() or step() == 4
    assert hvd.remove_process_set(pair)
    with pytest.raises(tf.errors.OpError, match=r"was removed|not part of this job"):
        step()


@pytest.mark.skipif(not hvd.mpi_enabled(), reason="the second communicator needs MPI")
def test_a_roll_call_and_the_making_of_a_set_keep_their_messages_apart():
    engine, everyone = MpiEngine(), list(range(SIZE))
    roll_call = engine.roll_call
    if RANK == 0:  # The watchdog reads while the others are already making the set.
        time.sleep(0.3)
        assert roll_call.read() == {}
    assert engine.subset(everyone)

    hvd.barrier()
    roll_call.post(10 + RANK)  # These notes lie unread while the next set is made.
    hvd.barrier()
    assert engine.subset(everyone)
    hvd.barrier()
    assert heard(roll_call, SIZE) == {rank: 10 + rank for rank in everyone}


def heard(roll_call, count):
    """Every rank relays until all have heard from so many."""
    for _ in range(1000):
        if all(hvd.allgather_object(len(found := roll_call.read()) == count)):
            break
    return found


@pytest.mark.many_ranks
def test_a_roll_call_names_those_that_have_posted_and_their_last_position():
    own = communicator().engine.roll_call
    roll_call = MpiEngine().roll_call if hvd.mpi_enabled() else own.subset(list(range(SIZE)))
    if RANK % 3 == 0:
        assert roll_call.post(-5)
        assert roll_call.post(RANK + 1)
    expected = {rank: rank + 1 for rank in range(0, SIZE, 3)}
    for _ in range(SIZE):
        found = heard(roll_call, len(expected))
    assert found == expected
    assert roll_call.gather("x" * RANK) == ["x" * rank for rank in range(SIZE)]
    roll_call.close()


@pytest.mark.skipif(not hvd.mpi_enabled(), reason="needs MPI")
def test_a_removed_set_leaves_no_communicator_or_group_of_mpi():
    from mpi4py import MPI

    def next_handles():
        """MPI gives out the lowest numbers that are free."""
        made = [MPI.COMM_SELF.Dup() for _ in range(9)]
        if hvd.backend() == "mpi":  # Horovod itself never frees one group for each of its sets.
            made += [MPI.COMM_WORLD.group.Incl([0]) for _ in range(9)]
        numbers = [handle.py2f() for handle in made]
        for handle in reversed(made):
            handle.Free()
        return sorted(numbers)

    found = []
    for _ in range(3):
        hvd.remove_process_set(hvd.add_process_set([0, 1]))
        found.append(next_handles())
    assert found[1] == found[2]
