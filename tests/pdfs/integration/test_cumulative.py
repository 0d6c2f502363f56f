"""A numerical cdf at many points."""

import numpy as np
import pytest
from scipy import special

import fitkit as fk
from fitkit.pdfs.integration.cumulative import integrate_cumulatively

x = fk.Observable("x", 0, 10)
POINTS = np.random.default_rng(1).uniform(0, 10, 20_000)


def test_smooth_cdf_is_evaluated_at_few_points():
    counts = []

    def evaluate_cdf(points):
        counts.append(len(points))
        return -np.expm1(-points)

    actual = integrate_cumulatively(evaluate_cdf, lambda points: np.exp(-points), POINTS)
    np.testing.assert_allclose(actual, -np.expm1(-POINTS), rtol=1e-12)
    assert sum(counts) < 200


@pytest.mark.parametrize(
    ("shape", "integrate_shape"),
    [
        (np.exp(-0.5 * (x - 9) ** 2 / 0.3**2), lambda t: special.ndtr((t - 9) / 0.3)),
        (x**-0.5, np.sqrt),
        (np.where(x < 3.3, 1, 4), lambda t: t + 3 * np.maximum(t - 3.3, 0)),
        (
            1 + np.exp(-0.5 * ((x - 4.321) / 1e-6) ** 2),
            lambda t: t + 1e-6 * (2 * np.pi) ** 0.5 * special.ndtr((t - 4.321) / 1e-6),
        ),
    ],
    ids=["far tail", "pole", "step", "narrow peak"],
)
def test_cdf_keeps_relative_accuracy(shape, integrate_shape):
    points = POINTS[POINTS > 4] if integrate_shape(1.0) < 1e-100 else POINTS
    expected = integrate_shape(points) / integrate_shape(10.0)
    np.testing.assert_allclose(fk.Generic(shape, x).cdf(points), expected, rtol=1e-8)


def test_cdf_accepts_repeated_infinite_and_nan_points():
    points = np.r_[POINTS, [2.0] * 3000, np.linspace(-5, 15, 995), np.nan, np.nan, np.inf, -np.inf, 0]
    actual = fk.Generic(1 + x, x).cdf(points.reshape(2, -1))
    clipped = np.clip(points, 0, 10).reshape(2, -1)
    np.testing.assert_allclose(actual, (clipped + clipped**2 / 2) / 60, rtol=1e-10)
