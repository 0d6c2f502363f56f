"""`differentiate_formula`, against mpmath."""

import mpmath
import numpy as np
import pytest

import fitkit as fk

X, SIGMA = fk.Observable("x", 0, 10), fk.Parameter("sigma", 1.3)


@pytest.mark.parametrize(
    "pdf", [fk.Gaussian(X, 4, SIGMA), fk.Generic(np.exp(-0.5 * ((X - 4) / SIGMA) ** 2), X)]
)
@pytest.mark.parametrize(("x_order", "sigma_order"), [(1, 0), (3, 0), (0, 3), (1, 1)])
def test_derivatives_of_density_match_mpmath(pdf, x_order, sigma_order):
    def compute_density(x, sigma):
        return mpmath.npdf(x, 4, sigma) / (mpmath.ncdf(10, 4, sigma) - mpmath.ncdf(0, 4, sigma))

    derivative = fk.differentiate_formula(
        fk.differentiate_formula(pdf.density, X, x_order), SIGMA, sigma_order
    )
    expected = float(mpmath.diff(compute_density, (3, 1.3), (x_order, sigma_order)))
    assert derivative.evaluate([3.0])[0] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("variable", "order", "message"), [("x", 1, "variable"), (X, -1, "order"), (X, 1.5, "order")]
)
def test_invalid_arguments_are_rejected(variable, order, message):
    with pytest.raises(fk.InputError, match=message):
        fk.differentiate_formula(X**2, variable, order)
