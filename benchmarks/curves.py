"""Least-squares fits of curves."""

import numpy as np
from scipy.linalg import cholesky
from scipy.optimize import curve_fit

import fitkit as fk
from benchmarks.harness import Times, assert_agreement, measure_best_times, register_workload

INITIAL_VALUES = {"floor": 97, "rate": 0.009, "h1": 100, "x1": 65, "w1": 20, "h2": 70, "x2": 178, "w2": 16.5}


def evaluate_curve(x, floor, rate, h1, x1, w1, h2, x2, w2):
    decay = floor * np.exp(-rate * x)
    return decay + h1 * np.exp(-(((x - x1) / w1) ** 2)) + h2 * np.exp(-(((x - x2) / w2) ** 2))


@register_workload("curve, 100,000 points", "scipy curve_fit", 13)
def time_curve(point_count=100_000):
    xs, sigmas = np.linspace(0, 250, point_count), np.linspace(2, 3, point_count)
    ys = np.random.default_rng(1).normal(evaluate_curve(xs, 99, 0.0105, 100, 67.5, 23, 72, 179, 18), sigmas)
    model = evaluate_curve(fk.Observable("x"), *(fk.Parameter(*pair) for pair in INITIAL_VALUES.items()))
    seconds, (result, (values, covariance)) = measure_best_times(
        lambda: fk.fit(model, fk.Points(xs, ys, error=sigmas)),
        lambda: curve_fit(evaluate_curve, xs, ys, list(INITIAL_VALUES.values()), sigmas, absolute_sigma=True),
    )
    names, errors = list(INITIAL_VALUES), covariance.diagonal() ** 0.5
    assert_agreement(result, dict(zip(names, values, strict=True)), dict(zip(names, errors, strict=True)))
    return Times(*seconds)


@register_workload("correlated curve, 2,000 points", "one Cholesky factorisation", 1)
def time_correlated_curve(point_count=2000):
    x, xs = fk.Observable("x"), np.linspace(0, 10, point_count)
    covariance = 0.01 * (np.eye(point_count) + np.exp(-np.abs(xs - xs[:, None])))
    factor = cholesky(covariance, lower=True)
    ys = 3 * np.exp(-xs / 4) + factor @ np.random.default_rng(1).normal(size=point_count)
    model = fk.Parameter("height", 1) * np.exp(-x / fk.Parameter("tau", 2))
    seconds, (result, _) = measure_best_times(
        lambda: fk.fit(model, fk.Points(xs, ys, covariance=covariance)),
        lambda: cholesky(covariance, lower=True),
    )
    assert result.valid
    return Times(*seconds)
