"""What is particular to NCCL: work that the host does not wait for."""

import os

import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.calls import Call
from hvdtape._comm.engines.mpi import MpiEngine
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._comm.route import Route
from hvdtape._compat.ops import Sum
from hvdtape._ops.reduction.options import ReduceOptions
from hvdtape._ops.reduction.reducer import reduce_tensors
from tests.gpu import stand_in
from tests.support.models import assert_close
from tests.support.world import (
    LAST,
    MEAN,
    OWN,
    RANK,
    SIZE,
    communicator,
    gradient,
    mismatch,
    on_nccl,
    weight,
)

pytestmark = [pytest.mark.contract, on_nccl]
xla = hvd.function(jit_compile=True, autograph=False)
with_faults = pytest.mark.skipif("TEST_NCCL" not in os.environ, reason="needs the stand-in")


@pytest.fixture
def fail():
    yield stand_in.fail
    stand_in.fail("")


@pytest.fixture
def second():
    """A communicator that a test may ruin."""
    if not hvd.mpi_enabled():
        pytest.skip("The second communicator needs MPI.")
    made = ProcessCommunicator(MpiEngine(), timeout=120)
    yield made
    hvd.barrier()
    made.abandon()


def test_a_bad_weight_in_a_program_gives_no_gradient_and_raises_once_on_every_rank():
    w, backend = weight(), communicator().backend

    @xla
    def step(count):
        with hvd.DistributedGradientTape() as tape:
            loss = w * OWN
        return tape.gradient(loss, w, weight=count)

    assert float(step(tf.constant(-1.0 if LAST else 1.0))) == 0
    if RANK == 0:  # The others may not know yet.
        backend.settle()
    with mismatch("`weight` that is negative"):
        step(tf.constant(1.0))
    backend.settle()
    assert_close(step(tf.constant(1.0)), MEAN)


@with_faults
def test_a_result_is_read_only_once_it_has_come(fail, any_mode):
    w = weight(np.zeros(1000, "float32"))
    step = any_mode(lambda: gradient(hvd.DistributedGradientTape(compression="fp16"), w, OWN))
    fail("is slow")
    assert_close(step(), np.full(1000, MEAN), 1e-3)


@with_faults
def test_wrong_values_at_the_start_stop_every_rank(second, fail):
    fail("wrong sums" if LAST else "")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"rank {SIZE - 1} wrong.*float16.*HVDTAPE_NCCL=0"):
            second.connect()


@with_faults
def test_after_a_failure_no_program_starts_and_nothing_is_vouched_for(second, fail):
    w = weight()
    step = xla(lambda: w.assign_add(*reduce_tensors(Route(second), [w + OWN], ReduceOptions(Sum))))
    step()
    fail("fails and goes on")
    spoilt = float(step())
    for refused in (second.backend.settle, step):
        with pytest.raises(tf.errors.UnknownError, match="A collective of NCCL failed"):
            refused()
    assert float(w) == spoilt


def test_ranks_that_have_launched_different_numbers_of_collectives_go_no_further(second):
    def send(wire, inputs):
        if LAST:  # As if an error had ended the others' step after its header.
            wire.alltoall(inputs[0], [tf.zeros([SIZE], tf.int64)] * 2).done()
        return []

    second.run(Call("a step"), send, [tf.zeros([0])])
    with mismatch("launched different numbers of collectives"):
        second.exchange(Call("the next"), b"")
