import numpy as np
import pytest
from scipy.ndimage import distance_transform_cdt

from fitkit.costs.templates.distances import compute_chessboard_distances


@pytest.mark.parametrize(
    "shape", [(1,), (40,), (1, 30), (13, 21), (21, 13), (5, 9, 7), (4, 3, 6, 5), (4,) * 6]
)
@pytest.mark.parametrize("filled_fraction", [0.01, 0.1, 0.6])
def test_distances_match_scipy(shape, filled_fraction):
    rng = np.random.default_rng(4)
    for _ in range(5):
        is_empty = rng.random(shape) > filled_fraction
        is_empty.flat[rng.integers(is_empty.size)] = False
        np.testing.assert_array_equal(
            compute_chessboard_distances(is_empty), distance_transform_cdt(is_empty)
        )
