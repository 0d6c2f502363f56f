"""The expected values are from Feldman and Cousins, Phys. Rev. D 57 (1998) 3873, or from closed forms."""

import numpy as np
import pytest
from scipy import stats

import fitkit as fk


def fit_count(count, background, efficiency=1.0):
    signal = fk.Parameter("s", 1, limits=(0, None))
    model = (efficiency * signal + background) * fk.Uniform(fk.Observable("x", 0, 1))
    return fk.fit(model, fk.Histogram([count], [0, 1]))


def fit_measurement(measured, limits=(0, None)):
    mu, offset = fk.Parameter("mu", 0.5, limits=limits), fk.Parameter("offset")
    return fk.fit(fk.Constraint(mu + offset, measured, 0.8) + fk.Constraint(offset, 0, 0.6))


@pytest.mark.parametrize(
    ("count", "background", "cl", "expected"),
    [
        (0, 0, 0.9, (0, 2.44)),
        (1, 0, 0.9, (0.11, 4.36)),
        (3, 0, 0.9, (1.10, 7.42)),
        (10, 0, 0.9, (5.50, 16.50)),
        (0, 1, 0.9, (0, 1.61)),
        (0, 2, 0.9, (0, 1.26)),
        (0, 3, 0.9, (0, 1.08)),
        (0, 5, 0.9, (0, 0.98)),
        (1, 3, 0.9, (0, 1.88)),
        (2, 3, 0.9, (0, 3.04)),
        (6, 3, 0.9, (0.15, 8.47)),
        (10, 3, 0.9, (2.63, 13.50)),
        (0, 0, 0.95, (0, 3.09)),
        (2, 0, 0.6827, (0.74, 4.25)),
    ],
)
def test_poisson_interval_matches_published_tables(count, background, cl, expected):
    interval = fk.compute_interval(fit_count(count, background), "s", cl=cl, method="feldman-cousins")
    assert interval.ends == pytest.approx(expected, abs=0.0101)
    assert interval.lower_at_limit == (expected[0] == 0)


@pytest.mark.parametrize(
    ("measured", "cl", "expected"),
    [
        (-3, 0.9, (0, 0.26)),
        (-1, 0.9, (0, 0.81)),
        (0, 0.9, (0, 1.64)),
        (1.5, 0.9, (0.22, 3.14)),
        (2, 0.9, (0.58, 3.64)),
        (-1, 0.95, (0, 1.10)),
        (1, 0.6827, (0.24, 2.00)),
    ],
)
def test_gaussian_interval_matches_published_tables(measured, cl, expected):
    interval = fk.compute_interval(fit_measurement(measured), "mu", cl=cl)
    assert interval.ends == pytest.approx(expected, abs=0.0101)


def test_upper_bound_mirrors_lower_bound():
    interval = fk.compute_interval(fit_measurement(2, (None, 1)), "mu", cl=0.9)
    assert interval.ends == pytest.approx((1 - 0.81, 1), abs=0.01)
    assert interval.upper_at_limit


def test_interval_without_bounds_is_central():
    interval = fk.compute_interval(fit_measurement(-2, None), "mu", cl=0.9)
    assert interval.ends == pytest.approx(stats.norm(-2).interval(0.9), abs=1e-4)


def test_interval_between_two_bounds_matches_neyman_construction():
    upper = fk.compute_interval(fit_measurement(-0.5, (0, 2)), "mu", cl=0.9).ends[1]
    x = np.linspace(-8, 10, 180_001)
    statistics = (x - upper) ** 2 - (x - np.clip(x, 0, 2)) ** 2
    coverage = stats.norm.pdf(x, upper)[statistics < (upper + 0.5) ** 2 - 0.25].sum() * 1e-4
    assert coverage == pytest.approx(0.9, abs=1e-3)


def test_toys_match_published_tables():
    interval = fk.compute_interval(fit_count(10, 3, efficiency=0.5), "s", cl=0.9, toys=400)
    assert interval.ends == pytest.approx((2 * 2.63, 2 * 13.50), rel=0.1)


def test_interval_rejects_invalid_arguments():
    with pytest.raises(fk.InputError, match="method must be"):
        fk.compute_interval(fit_count(1, 1), "s", method="cls")
    with pytest.raises(fk.InputError, match="between 0 and 1"):
        fk.compute_interval(fit_count(1, 1), "s", cl=90)
