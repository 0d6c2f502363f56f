"""Random points around a curve, with the uncertainties of measured ones."""

import copy

import numpy as np
from numpy.typing import NDArray

from fitkit.costs.curves.asymmetric import draw_deviations
from fitkit.data import Points
from fitkit.estimates.covariance import factorise_semidefinite
from fitkit.graph import Array


def draw_points(points: Points, residual_std: float | None, rng: np.random.Generator) -> Points:
    """Draw points whose true values are `points`. `residual_std` is the scatter of points without errors."""
    toy, noise = copy.copy(points), _draw_noise(points, residual_std, rng)
    toy.y = points.y * (1 + points.scale_error * rng.standard_normal()) + noise
    variables = zip(points.xs, points.x_errors, points.x_covariances, strict=True)
    toy.xs = tuple(_draw_x_values(*variable, rng) for variable in variables)
    return toy


def replace_rows(all_points: Points, rows: NDArray[np.intp], points: Points) -> Points:
    """Return `all_points` with the values of `points`, whose complex values take two real rows, in `rows`."""
    data = copy.copy(all_points)
    data.y, data.xs = data.y.copy(), tuple(x.copy() for x in data.xs)
    data.y[rows] = [1, 1j] @ points.y.reshape(2, -1) if data.is_complex else points.y
    for x, fitted_x in zip(data.xs, points.xs, strict=False):
        x[rows] = fitted_x[: len(rows)]
    return data


def _draw_noise(points: Points, residual_std: float | None, rng: np.random.Generator) -> Array:
    if points.side_errors:
        return -draw_deviations(*points.side_errors, rng)
    normal, budget = rng.standard_normal(len(points)), points.budget
    if budget is None:  # no errors, or only those of x
        return (residual_std or 0.0) * normal
    return np.asarray(budget.errors * normal if budget.factor is None else budget.factor @ normal)


def _draw_x_values(
    x: Array, errors: Array | None, covariance: Array | None, rng: np.random.Generator
) -> Array:
    if covariance is not None:
        factor = factorise_semidefinite(covariance, "The covariance of x")
        return np.asarray(x + factor @ rng.standard_normal(len(x)))
    return x if errors is None else rng.normal(x, errors)
