"""Where the rows of a sharded table live."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtape._training.embedding.table import owners_of
from tests.support.properties import quick


@quick
@given(st.integers(1, 1024), st.integers(0, 2**31 - 1))
def test_each_rank_has_one_of_the_rows_that_share_an_index(ranks, index):
    assert sorted(owners_of(index * ranks + np.arange(ranks), ranks)) == list(range(ranks))


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 64])
@pytest.mark.parametrize("stride", [1, 2, 10, 64, 100, 1000, 1024, 65536])
def test_ids_with_a_common_factor_are_spread_evenly(ranks, stride):
    counts = np.bincount(owners_of(np.arange(200 * ranks) * stride, ranks), minlength=ranks)
    assert counts.max() <= 1.25 * 200
