"""The spline through the tabulated values of a Landau density or of a kernel density estimate."""

import math

import numpy as np
import pytest
from scipy.interpolate import make_interp_spline

from fitkit.pdfs.shapes.numerics.spline import compute_cell_polynomials


@pytest.mark.parametrize("node_count", [8, 33, 500])
def test_cell_polynomials_equal_those_of_scipy(node_count):
    nodes, values = np.arange(node_count), np.random.default_rng(1).normal(size=node_count)
    spline = make_interp_spline(nodes, values, 5)
    expected = [spline(nodes[:-1], power) / math.factorial(power) for power in range(6)]
    np.testing.assert_allclose(compute_cell_polynomials(values), expected, rtol=0, atol=1e-12)
