"""A global fit of many curves that share one parameter."""

import functools

import numpy as np
from scipy import sparse
from scipy.optimize import least_squares

import fitkit as fk
from benchmarks.harness import Times, assert_agreement, measure_best_times, register_workload

SIGMA, INITIAL_TAU, INITIAL_HEIGHT, INITIAL_FLOOR = 0.5, 2.0, 15.0, 1.0


def generate_curves(curve_count, point_count):
    rng, xs = np.random.default_rng(1), np.linspace(0, 10, point_count)
    heights, floors = rng.uniform(10, 30, (curve_count, 1)), rng.uniform(0, 3, (curve_count, 1))
    return xs, rng.normal(heights * np.exp(-xs / 2.5) + floors, SIGMA)


def fit_with_fitkit(xs, rows):
    x, tau = fk.Observable("x"), fk.Parameter("tau", INITIAL_TAU)
    costs = []
    for k, ys in enumerate(rows):
        height, floor = fk.Parameter(f"height{k}", INITIAL_HEIGHT), fk.Parameter(f"floor{k}", INITIAL_FLOOR)
        costs.append(fk.Chi2(height * np.exp(-x / tau) + floor, fk.Points(xs, ys, error=SIGMA)))
    return fk.fit(sum(costs))


def fit_with_scipy(xs, rows):
    """Return the values and the errors, in the order of the parameters of `fit_with_fitkit`."""

    def compute_residuals(p):
        return ((p[1::2, None] * np.exp(-xs / p[0]) + p[2::2, None] - rows) / SIGMA).ravel()

    blocks = sparse.kron(sparse.eye(len(rows)), np.ones((len(xs), 2)))
    sparsity = sparse.hstack([np.ones((rows.size, 1)), blocks])
    start = [INITIAL_TAU, *[INITIAL_HEIGHT, INITIAL_FLOOR] * len(rows)]
    result = least_squares(compute_residuals, start, jac_sparsity=sparsity, x_scale="jac")
    return result.x, np.sqrt(np.linalg.inv((result.jac.T @ result.jac).toarray()).diagonal())


@register_workload("global fit, 300 curves", "scipy sparse least_squares", 2)
def time_global_fit(curve_count=300, point_count=50):
    xs, rows = generate_curves(curve_count, point_count)
    calls = (functools.partial(fit, xs, rows) for fit in (fit_with_fitkit, fit_with_scipy))
    seconds, (result, columns) = measure_best_times(*calls)
    assert_agreement(result, *(dict(zip(result.names, column, strict=True)) for column in columns))
    return Times(*seconds)
