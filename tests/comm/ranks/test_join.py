"""Rank r has r + 1 steps, so the first ranks join while the others go on."""

import numpy as np
import pytest
import tensorflow as tf

import hvdtape as hvd
from tests.support.models import assert_close
from tests.support.world import LAST, OWN, RANK, SIZE, logged, mismatch, several_ranks, sgd, weight


def active(step):
    return 2.0 * np.arange(step, SIZE) + 1


@pytest.mark.contract
def test_a_rank_that_has_joined_is_left_out(xla_when_slow):
    w, table = weight([0.0, 0.0]), tf.Variable(tf.zeros([2, 1]))

    @xla_when_slow
    def step(x):
        with hvd.DistributedGradientTape(compression="fp16") as tape:
            loss = x * tf.reduce_sum(w + tf.gather(table, 1))
        dense, sparse = tape.gradient(loss, [w, table])
        extremes = [hvd.allreduce(x, op=op, name="x") for op in (hvd.Min, hvd.Product)]
        return [dense[0], tf.convert_to_tensor(sparse)[1, 0] / 2, *extremes]

    found = [step(tf.constant(OWN)) for _ in range(RANK + 1)]
    assert xla_when_slow(hvd.join)() == SIZE - 1
    values = map(active, range(RANK + 1))
    assert_close(found, [[*[v.mean()] * 2, v.min(), v.prod()] for v in values], 1e-3)
    assert_close(hvd.allreduce(OWN, op=hvd.Max, name="y"), 2 * SIZE - 1)


@pytest.mark.slow
def test_a_rank_with_no_data_and_a_weight_that_leaves_it_out(mode):
    w, optimizer = weight(), hvd.DistributedOptimizer(sgd(), compression="int8")
    step = mode(lambda: optimizer.apply([tf.constant(2.0)], [w], weight=1))
    with logged() as messages:
        for _ in range(2):  # The check for drift comes round, and the ranks' counts differ.
            for _ in range(12 * (RANK == 0)):
                step()
            last = int(hvd.join())
            hvd.broadcast_variables([w], last)
            for _ in range(11):
                step()
    assert (last, messages) == (0, [])
    assert_close(w.numpy(), -92, 2e-2)


@several_ranks
def test_only_reductions_go_on(mode):
    with mismatch(f"Rank 0 has joined, while rank {SIZE - 1} is in allgather"):
        mode(hvd.allgather)(tf.ones([1])) if LAST else hvd.join()
