import itertools

import numpy as np
import pytest
from scipy import integrate, stats

import fitkit as fk

x = fk.Observable("x", -2, 3)
EDGES = np.linspace(-2, 3, 11)


def compute_narrow_peak(x):
    return 1 + 5 * stats.norm.pdf(x, 0.773, 4e-4)


def test_cdf_and_bins_find_narrow_peak_in_python_function():
    shape = fk.Generic(fk.Function(compute_narrow_peak, x), x)
    cumulative = (EDGES + 2 + 5 * (EDGES > 0.773)) / 10
    assert shape.cdf(EDGES) == pytest.approx(cumulative, abs=1e-8)
    result = fk.fit(fk.Parameter("n", 700) * shape, fk.Histogram(1000 * np.diff(cumulative), EDGES))
    assert result.values["n"] == pytest.approx(1000, abs=0.01)
    assert result.minimum == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("formula", "breakpoints"),
    [
        (lambda x: np.floor(x + 3.3), np.arange(-1.3, 3)),
        (lambda x: np.where(x**3 > 2, 1, 2), [2 ** (1 / 3)]),
        (lambda x: np.maximum(np.sin(3 * x), 0), np.pi / 3 * np.arange(-1, 3)),
        (lambda x: 1 + np.sin(100 * x) ** 2, np.linspace(-2, 3, 200)),
        (lambda x: 1 / np.sqrt((3 - x) * (x + 2)), []),
    ],
)
def test_cdf_handles_steps_kinks_oscillations_and_poles(formula, breakpoints):
    points = np.array([-1.7, 0.2, 1.3, 2.9, 2.999999, 3])
    bounds = np.union1d([-2, *points], breakpoints)
    integrals = np.cumsum([integrate.quad(formula, a, b)[0] for a, b in itertools.pairwise(bounds)])
    expected = integrals[np.searchsorted(bounds, points) - 1] / integrals[-1]
    assert fk.Generic(formula(x), x).cdf(points) == pytest.approx(expected, rel=2e-7)


@pytest.mark.parametrize("start", [0.5, 0.62])
def test_bin_derivatives_match_closed_form_at_kink(start):
    mean, width = fk.Parameter("mean", start), fk.Parameter("width", 0.8)
    formula = np.exp(-0.5 * np.where(x < mean, (x - mean) / width, (x - mean) / 0.3) ** 2)
    histogram = fk.Histogram([1, 3, 9, 20, 30, 25, 4, 2, 1, 1], EDGES)
    numerical = fk.BinnedNLL(fk.Generic(formula, x), histogram)
    closed_form = fk.BinnedNLL(fk.BifurcatedGaussian(x, mean, width, 0.3), histogram)
    assert numerical() == pytest.approx(closed_form(), rel=1e-9)
    assert numerical.gradient() == pytest.approx(closed_form.gradient(), rel=1e-7)
    assert numerical.hessian() == pytest.approx(closed_form.hessian(), rel=1e-6)


def test_bin_integrals_are_accurate_in_far_tails():
    width = fk.Parameter("width", 0.06)
    histogram = fk.Histogram([1, 0, 1, 5, 5, 0, 1, 0, 0, 1], EDGES)
    numerical = fk.BinnedNLL(fk.Generic(np.exp(-0.5 * (x / width) ** 2), x), histogram)
    assert numerical() == pytest.approx(fk.BinnedNLL(fk.Gaussian(x, 0, width), histogram)(), abs=1e-3)
