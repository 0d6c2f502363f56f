"""Step sizes, Hessians and domain boundaries from cost values alone, for where derivatives are unreliable."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fitkit.costs.traits import Smoothness
from fitkit.estimates.validation import Mask
from fitkit.fitting.curvature import analyse_hessian
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.graph import Array

_DEFAULT_RELATIVE_STEP, _DEFAULT_ABSOLUTE_STEP = 0.01, 1e-6
_MAX_STEP_ITERATIONS, _MIN_DELTA_RATIO, _MAX_DELTA_RATIO, _MAX_DELTA_CORRECTION = 30, 0.7, 1.5, 1e2
_RESOLUTION, _HESSIAN_TOLERANCE, _STEP_FRACTIONS = 1e-8, 0.07, (1.0, 0.3, 0.1)
_BOUND_PROBE_STEP, _MIN_ACTIVE_BOUND_DELTA, _JUMP_PROBE_STEP = 2e-3, 0.1, 1e-11
#: The offsets of a coordinate search, relative to the parameter's magnitude, in increasing size.
_COORDINATE_OFFSETS = np.outer(2.0 ** np.r_[-16:-6, -6:0:0.5, 0:5], [1, -1]).ravel()


def find_sigma_steps(problem: Problem, point: Point, mask: Mask) -> Array:
    """Return, for each parameter in `mask`, a step that changes the cost by about `one_sigma_deltas`."""
    with np.errstate(all="ignore"):
        steps = np.fmin(1 / point.diagonal_scale, problem.one_sigma_deltas / np.abs(point.gradient))
    default_steps = _DEFAULT_RELATIVE_STEP * np.abs(point.x) + _DEFAULT_ABSOLUTE_STEP
    steps = np.where((steps > 0) & (steps < math.inf), steps, default_steps)
    for index in np.flatnonzero(mask):
        axis, sigma_delta = np.arange(len(steps)) == index, problem.one_sigma_deltas[index]
        for _ in range(_MAX_STEP_ITERATIONS):
            costs = [problem.compute_cost(point.x + sign * steps[index] * axis) for sign in (1, -1)]
            deltas = [delta for cost in costs if (delta := abs(cost - point.value)) < math.inf]
            ratio = sum(deltas) / len(deltas) / sigma_delta if deltas else math.inf
            if _MIN_DELTA_RATIO < ratio < _MAX_DELTA_RATIO:
                break
            steps[index] *= np.clip(ratio, 1 / _MAX_DELTA_CORRECTION, _MAX_DELTA_CORRECTION) ** -0.5
    return steps[mask]


def estimate_hessian(problem: Problem, point: Point, mask: Mask) -> Array:
    """Take second differences over about one standard deviation, which average over the kinks in between.

    A second iteration uses the principal axes of the first, so that correlations cause no cancellation.
    """
    basis = np.eye(len(point.x))[:, mask] * find_sigma_steps(problem, point, mask)
    hessian = np.zeros((len(point.x), len(point.x)))
    for _ in range(2 if mask.any() else 0):
        projected, inverse = estimate_projected_hessian(problem, point.x, basis), np.linalg.inv(basis[mask])
        hessian[np.ix_(mask, mask)] = inverse.T @ projected @ inverse
        curvature = analyse_hessian(Point(point.x, point.value, point.gradient, hessian), _RESOLUTION, mask)
        if not curvature.is_positive_definite:
            break
        basis = curvature.factor * np.sqrt(problem.one_sigma_deltas)[:, None]
    return hessian


def estimate_projected_hessian(problem: Problem, x: Array, basis: Array) -> Array:
    """Return basisᵀ H basis, from second differences for the terms that may have kinks."""
    pairs = zip(problem.terms, problem.smoothness, strict=True)
    smooth = [term for term, kind in pairs if kind is Smoothness.SMOOTH and term.traits.has_exact_derivatives]
    nonsmooth = problem.replace_terms([term for term in problem.terms if term not in smooth])
    centre_cost = nonsmooth.compute_cost(x)

    def compute_difference(step: Array) -> float:
        for fraction in _STEP_FRACTIONS:  # A step with fraction = 1 may be outside the domain.
            total = nonsmooth.compute_cost(x + fraction * step) + nonsmooth.compute_cost(x - fraction * step)
            if math.isfinite(total):
                return (total - 2 * centre_cost) / fraction**2
        return math.nan

    hessian = np.diag([compute_difference(step) for step in basis.T])
    for i, j in itertools.combinations(range(len(hessian)), 2):
        plus, minus = (basis[:, i] + basis[:, j]) / math.sqrt(2), (basis[:, i] - basis[:, j]) / math.sqrt(2)
        hessian[i, j] = hessian[j, i] = (compute_difference(plus) - compute_difference(minus)) / 2
    return hessian + problem.replace_terms(smooth).evaluate_point(x).project_hessian(basis)


def is_hessian_consistent(problem: Problem, point: Point, factor: Array, distances: Sequence[float]) -> bool:
    """Return whether second differences over `distances` times each column of `factor` match the Hessian."""
    # point.value may be a prediction, or from another integration grid.
    centre_cost, sigma_steps = problem.compute_cost(point.x), factor.T * np.sqrt(problem.one_sigma_deltas)
    for step in (distance * step for distance in distances for step in sigma_steps):
        difference = (
            problem.compute_cost(point.x + step) + problem.compute_cost(point.x - step) - 2 * centre_cost
        )
        ratio = difference / (step @ point.apply_hessian(step))
        if math.isfinite(difference) and not abs(ratio - 1) < _HESSIAN_TOLERANCE:
            return False
    return True


def find_implicit_bounds(problem: Problem, point: Point) -> tuple[Array, Array]:
    """Detect active bounds that the model does not declare, such as an end point at the last event.

    Returns
    -------
    outward_steps
        For each parameter, a small step that leaves the domain while the cost decreases towards it, or 0.
    sigma_steps
        The result of `find_sigma_steps`.
    """
    sigma_steps = find_sigma_steps(problem, point, np.ones(len(point.x), dtype=bool))
    outward_steps = np.zeros(len(sigma_steps))
    for index, sign in itertools.product(range(len(sigma_steps)), (1, -1)):
        step = np.where(np.arange(len(sigma_steps)) == index, sign * sigma_steps, 0.0)
        if problem.compute_cost(point.x + _BOUND_PROBE_STEP * step) == math.inf:
            delta_cost = problem.compute_cost(point.x - step) - point.value
            is_active = _MIN_ACTIVE_BOUND_DELTA * problem.one_sigma_deltas[index] < delta_cost < math.inf
            outward_steps[index] = _BOUND_PROBE_STEP * step[index] if is_active else 0.0
    return outward_steps, sigma_steps


def has_independent_bounds(problem: Problem, x: Array, outward_steps: Array, sigma_steps: Array) -> bool:
    """Return whether each implicit bound is unchanged when another parameter moves by its sigma step."""
    return all(
        problem.compute_cost(x + sign * step + outward_step) == math.inf
        for i, outward_step in enumerate(np.diag(outward_steps))
        for j, step in enumerate(np.diag(sigma_steps) if outward_steps[i] else ())
        for sign in (1, -1)
        if j != i
    )


def find_insensitive_parameters(problem: Problem, point: Point) -> Mask:
    """Return the parameters for which a tiny step in either direction leaves the cost exactly unchanged."""
    is_constant, centre_cost = point.gradient == 0, problem.compute_cost(point.x)
    for index in np.flatnonzero(is_constant):
        step = (np.arange(len(point.x)) == index) * (_JUMP_PROBE_STEP * (abs(point.x[index]) or 1.0))
        is_constant[index] = (
            problem.compute_cost(point.x + step) == centre_cost == problem.compute_cost(point.x - step)
        )
    return np.asarray(is_constant)


def scan_coordinate(problem: Problem, x: Array, index: int | np.intp) -> Iterator[tuple[Array, float]]:
    """Yield points that differ from `x` in one parameter, by increasing distance, with the cost change."""
    dependent = problem.replace_terms(
        [t for t in problem.terms if problem.free[index] in set(t.own_parameters)]
    )
    centre_cost, (low, high, _, _) = dependent.compute_cost(x), problem.bounds
    magnitude = max(abs(x[index]), abs(problem.start[index] - x[index])) or 1.0
    values = np.clip(x[index] + magnitude * _COORDINATE_OFFSETS, low[index], high[index])
    for value in dict.fromkeys(values.tolist()):
        trial = np.where(np.arange(len(x)) == index, value, x)
        yield trial, dependent.compute_cost(trial) - centre_cost
