"""The cells that a resized axis reads, against integer arithmetic."""

import numpy as np
import pytest

from graphconv.kernels.map.sampling import Sampling


@pytest.mark.parametrize("tenths", [3, 6, 7, 11, 14, 17, 22])
def test_a_decimal_scale_keeps_its_ties_exact(tenths):
    cells = np.arange(101 * tenths // 10)
    plain, centred = (
        Sampling(101, cells.size, rule, tenths / 10) for rule in ("asymmetric", "half_pixel")
    )
    np.testing.assert_array_equal(plain.nearest("floor"), 10 * cells // tenths)
    np.testing.assert_array_equal(centred.nearest("round_prefer_ceil"), (10 * cells + 5) // tenths)
