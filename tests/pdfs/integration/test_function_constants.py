"""Features of a Python function that are too narrow or too weak for a scan."""

import functools

import numpy as np
import pytest
from scipy import stats

import fitkit as fk

X, LINES = fk.Observable("x", 0, 50), {"calibration": np.array([21.7])}


@pytest.mark.parametrize(
    "peak",
    [
        lambda x: stats.norm.pdf(x, LINES["calibration"][0], 1e-7),
        stats.norm(21.7, 1e-7).pdf,
        functools.partial(stats.laplace.pdf, loc=21.7, scale=1e-7),
        lambda x: 1e6 * ((x > 21.7) & (x < 21.700001)),
    ],
)
def test_peak_at_a_constant_of_the_function_is_found(peak):
    model = fk.Generic(0.06 + fk.Function(peak, X), X)
    assert (model.pdf(5.0), model.cdf(25.0)) == pytest.approx((0.015, 0.625), rel=1e-6)
    assert np.mean(abs(model.sample(2000, seed=1)["x"] - 21.7) < 1e-5) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("function", [lambda x: 1 + 1e-8 * np.cumsum(x), lambda x: 9 + 1e-4 * (x - x.mean())])
def test_weak_row_dependence_is_rejected(function):
    with pytest.raises(fk.InputError, match="rows must be independent"):
        fk.Generic(fk.Function(function, X), X)
