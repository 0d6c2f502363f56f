import numpy as np
import pytest
from scipy.interpolate import BSpline

import fitkit as fk

X = fk.Observable("x")


@pytest.mark.parametrize("knots", [[0, 0, 0, 0, 0.3, 1, 1, 4, 4, 4, 4], np.linspace(-3, 7, 11)])
def test_spline_matches_scipy(knots):
    values, x = [0.2, 1, -0.5, 2, 0.7, 3, 1], np.linspace(-1, 5, 61)
    coefficients = [fk.Parameter("c", 0.2), 1 + 0 * X, *values[2:]]
    expected = BSpline(knots, values, 3)(x.clip(0, 4))
    np.testing.assert_allclose(fk.Spline(X, knots, coefficients).evaluate(x), expected, atol=1e-13)


def test_fit_of_coefficients_matches_linear_least_squares():
    x, knots = np.linspace(0, 4, 40), [0, 1, 2.5, 4]
    design = BSpline.design_matrix(x, np.pad(knots, 3, mode="edge"), 3).toarray()
    curve = fk.Spline(X, knots, [fk.Parameter(f"c{k}", 0.5) for k in range(6)])
    result = fk.fit(curve, fk.Points(x, np.sin(x), error=0.1))
    np.testing.assert_allclose(list(result.values.values()), np.linalg.lstsq(design, np.sin(x))[0], atol=1e-6)


@pytest.mark.parametrize(
    ("knots", "coefficients", "message"),
    [
        ([0, 1, 2], [1, 1, 1], "need a list of 5 coefficients"),
        ([0, 2, 1], [1] * 5, "must increase"),
        ([0, np.inf], [1] * 4, "finite numbers"),
        ([0, 1], [1, 1, 1, np.nan], "must be finite"),
    ],
)
def test_invalid_arguments_are_rejected(knots, coefficients, message):
    with pytest.raises(fk.InputError, match=message):
        fk.Spline(X, knots, coefficients)
