"""Successive calls of `pdf`, which share their evaluators."""

import numpy as np
import pytest
from scipy import stats

import fitkit as fk
from fitkit.engine.settings import require_compilation


def test_repeated_calls_follow_the_points_and_the_parameters():
    mean, sigma, xs = fk.Parameter("mean", 0.0), fk.Parameter("sigma", 1.0), np.linspace(-1, 1, 20)
    model, results, expected = fk.Gaussian(fk.Observable("x"), mean, sigma), [], []
    for step in range(6):
        xs += step % 2  # The same array changes in place.
        mean.value = 0.3 * step
        results.append(model.pdf(xs))
        expected.append(stats.norm.pdf(xs, mean.value))
    np.testing.assert_allclose(results, expected, rtol=1e-12)
    with pytest.raises(fk.DomainError, match="sigma"):
        model.pdf(xs, at={"sigma": -1.0})
    np.testing.assert_allclose(model.pdf(xs.reshape(4, 5)), expected[-1].reshape(4, 5), rtol=1e-12)


def test_calls_with_other_point_counts():
    model = fk.Gaussian(fk.Observable("x"), fk.Parameter("mean", 0.0), 1.0)
    for count in (3, 50, 0, 1, 3000, 7):
        xs = np.linspace(-1, 2, count)
        np.testing.assert_allclose(model.pdf(xs), stats.norm.pdf(xs), rtol=1e-12)


def test_domain_check_follows_the_conditional_points():
    model = fk.Gaussian(fk.Observable("x"), 0.0, fk.Parameter("scale", 1.0) * fk.Observable("error"))
    assert model.pdf({"x": 1.0, "error": 2.0}) == pytest.approx(stats.norm.pdf(1, scale=2))
    with pytest.raises(fk.DomainError, match="must be positive"):
        model.pdf({"x": 1.0, "error": -2.0})


@pytest.mark.parametrize("count", [1, 5, 40])
def test_compiled_calls_follow_the_points(count):
    model = fk.Exponential(fk.Observable("t", 0, 900), fk.Parameter("slope", -0.5))
    points = np.random.default_rng(1).uniform(0, 9, (4, count))
    with require_compilation():
        results = [model.pdf(xs) for xs in points]
    np.testing.assert_allclose(results, stats.expon.pdf(points, scale=2), rtol=1e-12)
