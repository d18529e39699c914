"""Seeded property tests of which rank owns which part of the optimizer's state."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvdtape._training.sharded.plan import VariableSpec, plan_rounds
from tests.support.properties import quick


@quick
@given(
    st.lists(st.integers(1, 9) | st.integers(10**3, 10**7), min_size=1, max_size=60),
    st.sampled_from([0, 10**9]),
    st.sampled_from([2, 3, 4, 8, 64]),
    st.booleans(),
)
def test_each_value_has_one_owner_and_no_rank_much_more_than_its_share(sizes, table, ranks, mixed):
    sizes = [*sizes, table, 10**5]
    weights = [VariableSpec(size, "float32", 2 * size, size % 2) for size in sizes]
    weights += [VariableSpec(1000, "float32", 1000, None)] * 3 * mixed
    parts = [part for found in plan_rounds(weights, ranks) for part in found.parts]
    reached, loads = [0] * len(weights), np.zeros(ranks)
    for piece, part in sorted((piece, found) for found in parts for piece in found.pieces):
        assert piece.start == reached[piece.whole]
        assert len({weights[other.whole].family for other in part.pieces}) == 1
        reached[piece.whole] += piece.size
        loads[part.owner] += piece.size * weights[piece.whole].state / weights[piece.whole].size
    assert reached == [weight.size for weight in weights]
    assert loads.max() <= 1.1 * loads.mean()
