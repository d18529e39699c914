import numpy as np
import pytest

from tests.support.models import assert_close


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (np.nan, np.nan),
        ([1.0, np.nan], [1.0, 1.0]),
        (np.array([5.0, np.inf]), np.array([1.0, np.inf])),
        ({"loss": 1.0}, {"mae": 1.0}),
        ({"loss": 1.0}, [1.0]),
        ([[1.0], [2.0, 3.0]], [[1.0, 2.0], [3.0]]),
    ],
)
def test_assert_close_can_fail(found, expected):
    with pytest.raises(AssertionError):
        assert_close(found, expected)
