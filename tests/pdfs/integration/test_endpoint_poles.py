import numpy as np
import pytest
from scipy import special, stats

import fitkit as fk

x = fk.Observable("x", -2, 3)


@pytest.mark.parametrize(
    ("formula", "a", "b"),
    [
        ((3 - x) ** -0.7, 1, 0.3),
        (1 / (x + 2) ** 0.9, 0.1, 1),
        ((6 + x - x**2) ** (-2 / 3), 1 / 3, 1 / 3),
        ((x + 2) ** 2 * np.exp(-0.75 * np.log1p(-x / 3)), 3, 0.25),
    ],
)
def test_normalisation_handles_strong_poles_at_nonzero_bounds(formula, a, b):
    shape, exact, points = fk.Generic(formula, x), stats.beta(a, b, -2, 5), [-1.999, 0.5, 2.999]
    assert shape.pdf(points) == pytest.approx(exact.pdf(points), rel=1e-7)
    assert shape.cdf(points) == pytest.approx(exact.cdf(points), rel=1e-6)
    edges = [-2, -1.9999, -1, 2, 2.9999, 3]
    fractions = np.histogram(shape.sample(40_000, seed=1)["x"], edges)[0] / 40_000
    assert fractions == pytest.approx(np.diff(exact.cdf(edges)), abs=0.01)


@pytest.mark.parametrize("power", [-1.0001, -1.3])
def test_nonintegrable_pole_raises_domain_error(power):
    with pytest.raises(fk.DomainError, match="does not converge"):
        fk.Generic((3 - x) ** power, x).pdf(0.0)


def test_fit_recovers_pole_exponent():
    b, values = fk.Parameter("b", 1.5), 3 - 5 * np.linspace(0.05, 0.95, 50) ** 4
    estimate = -1 / np.log((3 - values) / 5).mean()
    result = fk.fit(fk.Generic((3 - x) ** (b - 1), x), values)
    assert result.valid
    assert (result.values["b"], result.errors["b"]) == pytest.approx(
        (estimate, estimate / np.sqrt(50)), rel=1e-3
    )


@pytest.mark.parametrize("k", [0.15, 0.3, 0.8])
def test_cdf_is_accurate_at_any_distance_from_a_pole_at_zero(k):
    points = np.array([1e-30, 1e-7, 1e-3, 2])
    actual = fk.Gamma(fk.Observable("x", 0, 80), k, 2).cdf(points)
    assert actual == pytest.approx(special.gammainc(k, points / 2), rel=1e-9)


def test_cdf_is_accurate_near_a_logarithmic_pole():
    x, points = fk.Observable("x", 0, 1), np.array([1e-11, 1e-3])
    assert fk.Generic(-np.log(x), x).cdf(points) == pytest.approx(points * (1 - np.log(points)), rel=1e-6)


def test_cdf_is_accurate_near_poles_at_other_bounds():
    x, distances = fk.Observable("x", 1, 2), 2.0 ** np.array([-40, -30, -20])
    power = fk.Parameter("power", -0.7)
    assert fk.Generic((x - 1) ** power, x).cdf(1 + distances) == pytest.approx(distances**0.3, rel=1e-5)
    assert 1 - fk.Generic((2 - x) ** power, x).cdf(2 - distances) == pytest.approx(distances**0.3, rel=1e-5)
