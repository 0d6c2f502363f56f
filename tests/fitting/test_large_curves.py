"""Curves with so many points that their fit starts from a subsample, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy.optimize import least_squares

import fitkit as fk


@pytest.mark.parametrize("tau", [1.5, 40.0], ids=["well-conditioned", "ill-conditioned"])
def test_minimum_and_exact_hessian_of_a_large_curve(tau):
    xs = np.linspace(0, 10, 30_000)
    ys = np.random.default_rng(1).normal(1 + 9 * np.exp(-xs / tau) + 0.01 * np.sin(xs), 0.05)
    start = {"height": 8.0, "tau": 1.1 * tau, "floor": 1.2}
    result = fk.fit(
        lambda x, height, tau, floor: floor + height * np.exp(-x / tau), fk.Points(xs, ys, 0.05), start=start
    )

    def compute_residuals(values):
        return (values[2] + values[0] * np.exp(-xs / values[1]) - ys) / 0.05

    values = least_squares(compute_residuals, list(start.values()), "cs", ftol=1e-15, xtol=1e-15).x
    (height, tau, _), residuals = values, compute_residuals(values)
    decay = np.exp(-xs / tau) / 0.05
    jacobian = np.array([decay, height * xs / tau**2 * decay, np.full(len(xs), 1 / 0.05)])
    hessian = jacobian @ jacobian.T
    hessian[[0, 1], [1, 0]] += residuals @ jacobian[1] / height
    hessian[1, 1] += residuals @ (jacobian[1] * (xs / tau**2 - 2 / tau))
    errors = np.linalg.inv(hessian).diagonal() ** 0.5
    assert result.valid
    for name, value, error in zip(start, values, errors, strict=True):
        assert result.values[name] == pytest.approx(value, abs=1e-4 * error)
        assert result.errors[name] == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize("degree", [0, 4], ids=["well-conditioned", "ill-conditioned"])
@pytest.mark.parametrize("seed", [13, 16])
def test_weak_peak_at_its_start_is_not_lost_to_a_fluctuation_of_the_subsample(degree, seed):
    def evaluate_spectrum(x, height, mean, width, *coefficients):
        background = sum(coefficient * x**power for power, coefficient in enumerate(coefficients))
        return background + height * np.exp(-0.5 * ((x - mean) / width) ** 2)

    xs, start = np.linspace(0, 10, 48_000), [0.3, 4.0, 0.03, *[0.1**power for power in range(degree + 1)]]
    ys = np.random.default_rng(seed).normal(evaluate_spectrum(xs, *start))
    parameters = [fk.Parameter(f"p{index}", value) for index, value in enumerate(start)]
    result = fk.fit(evaluate_spectrum(fk.Observable("x"), *parameters), fk.Points(xs, ys, 1.0))
    expected = least_squares(lambda values: evaluate_spectrum(xs, *values) - ys, start, x_scale="jac")
    assert result.valid
    assert result.minimum == pytest.approx(2 * expected.cost, abs=0.01)
