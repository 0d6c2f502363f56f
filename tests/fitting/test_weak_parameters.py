"""Fits with weakly determined parameters or numerical derivatives."""

import numpy as np
import pytest
from scipy import optimize, stats

import fitkit as fk

x = fk.Observable("x", 0, 10)


def generate_events(seed, signal, background):
    rng = np.random.default_rng(seed)
    peak = rng.normal(5, 0.4, rng.poisson(signal))
    slope = -4 * np.log(1 - rng.random(rng.poisson(background)) * (1 - np.exp(-2.5)))
    return np.concatenate([peak, slope])


def test_unconstrained_tail_stays_outside_peak():
    events = generate_events([6000, 0], 6000, 2000)
    mean, width = fk.Parameter("mean", 5.1), fk.Parameter("width", 0.5, (0.01, 3))
    tail = fk.Parameter("alpha", 1.5, (0.1, 10)), fk.Parameter("n", 3, (1, 50))
    background = fk.Bernstein(x, [1, fk.Parameter("b1", 0.5, (0, 10)), fk.Parameter("b2", 0.2, (0, 10))])
    fraction = fk.Parameter("fraction", 0.5, (0, 1))
    model = fraction * fk.CrystalBall(x, mean, width, *tail) + (1 - fraction) * background
    result = fk.fit(model, events)
    assert -2 * model.logpdf(events, at=result).sum() == pytest.approx(result.minimum, abs=1e-4)
    assert result.values["alpha"] > 3


def test_minos_stays_in_basin_of_low_significance_peak():
    counts, edges = np.histogram(generate_events([0, 10_000, 0], 0, 10_000), 40, (0, 10))
    peak = fk.Gaussian(x, fk.Parameter("mean", 5.1), fk.Parameter("width", 0.5))
    slope = fk.Exponential(x, fk.Parameter("slope", -0.1))
    model = fk.Parameter("n", 3) * peak + fk.Parameter("b", 10_000) * slope
    result = fk.fit(model, fk.Histogram(counts, edges))
    lower_bound = result.values["n"] + result.minos("n").lower

    def compute_deviance(nuisance_values):
        mean, width, b, slope = nuisance_values
        expected = lower_bound * np.diff(stats.norm.cdf(edges, mean, abs(width)))
        expected += b * np.diff(np.exp(slope * edges)) / np.expm1(10 * slope)
        return 2 * np.sum(expected - counts + counts * np.log(counts / expected))

    start = [result.values[name] for name in ("mean", "width", "b", "slope")]
    profiled = optimize.minimize(compute_deviance, start, method="Nelder-Mead").fun
    assert profiled - result.minimum == pytest.approx(1, abs=0.01)


def test_function_with_steps_only_in_x_keeps_exact_hessian():
    events = generate_events([30, 1], 30, 30)
    box = fk.Function(lambda x, h: np.where((x > 4.5) & (x < 5.5), h, 1.0), x, fk.Parameter("height", 3))
    result = fk.fit(fk.Generic(box, x), events)
    inside, outside = np.sum(abs(events - 5) < 0.5), np.sum(abs(events - 5) > 0.5)
    height = 9 * inside / outside
    assert result.values["height"] == pytest.approx(height, rel=1e-5)
    assert result.errors["height"] == pytest.approx(height * (1 / inside + 1 / outside) ** 0.5, rel=1e-3)
