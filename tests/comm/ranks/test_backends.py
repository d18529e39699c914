"""The contract of the backends, with none of the layers above the wire."""

import pytest
import tensorflow as tf

from hvdtape._comm.calls import Call
from hvdtape._comm.communicator import alone
from hvdtape._compat.ops import Sum
from tests.comm import contract
from tests.support.ranks_suite import wrapper
from tests.support.world import ON_NCCL, communicator, several_ranks, slow

pytestmark = pytest.mark.contract


def runner(ranks, wrap):
    def run(body, inputs):
        @wrap
        @tf.autograph.experimental.do_not_convert
        def step(own):
            call = Call("the contract", is_static=True)
            return ranks.run(call, lambda wire, tensors: body(wire, *tensors), own)

        return {ranks.rank: step(list(map(tf.constant, inputs(ranks.rank))))}

    return run


@several_ranks
@pytest.mark.parametrize("mode", ["eager", "xla" if ON_NCCL else slow("xla"), slow("graph")])
@pytest.mark.parametrize("check", contract.CHECKS)
def test_the_backend_of_this_launch(check, mode):
    ranks = communicator()
    check(runner(ranks, wrapper(mode)), ranks.size)


@several_ranks
def test_one_rank_may_send_the_same_tensor_twice():
    """The graph optimizer would merge two messages that differ in nothing but their names."""
    ranks = communicator()

    def body(wire, x):
        return [wire.allreduce(y, Sum).done() for y in (x, x + 1 if ranks.rank else x)]

    (found,) = runner(ranks, wrapper("graph"))(body, lambda _: [1.0]).values()
    assert list(map(float, found)) == [ranks.size, 2 * ranks.size - 1]


@pytest.mark.parametrize("check", contract.CHECKS)
def test_a_world_of_one(check):
    check(runner(alone(), wrapper("eager")), 1)
