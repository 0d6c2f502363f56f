"""Verification of Hessian errors against the profile of the cost.

On a plateau the cost is locally flat in a parameter, such as the mean of a peak inside one bin or the
position of a step between two points. The curvature is then 0, or a residue that gives a spurious error.
"""

import math

import attrs
import numpy as np

from fitkit.costs.curves.chi2 import Chi2
from fitkit.estimates.block_factor import BlockFactor
from fitkit.estimates.validation import Mask
from fitkit.fitting.diagnostics import Minimum, classify_result, find_large_errors
from fitkit.fitting.multistart import run_refit
from fitkit.fitting.problem import EQUAL_COST_TOLERANCE, Problem
from fitkit.fitting.solvers.interface import SolverOptions, SolverResult, Status
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array
lazy from fitkit.fitting.finite_differences import find_insensitive_parameters

#: The fractions of an error at which the profile is tested. A refit may not converge at the larger ones.
_PROFILE_TEST_FRACTION, _STEP_SCALES = 0.01, 0.1 ** np.arange(16)
_MAX_ERROR_PER_RANGE, _JUMP_TEST_DISTANCE, _MIN_STAIRCASE_DELTA, _MIN_DELTA = 1000, 3, 4.0, 1e-6
_MIN_DIVERGENT_ERROR, _MIN_DIVERGENCE_RATIO, _MAX_ASYMPTOTE_DELTA = 0.5, 100, 0.02
_MAX_DIVERGENCE_TESTS, _MAX_DIVERGENCE_ITERATIONS = 4, 30
#: An estimated scatter counts as at least this fraction of the largest |y|, far above the rounding errors.
_MIN_RELATIVE_SCATTER = 1e-10


def reject_residual_curvature(problem: Problem, minimum: Minimum) -> Minimum:
    """Set the curvature to 0 for the parameters with large errors that do not change the cost.

    If an amplitude converges to 0, its remainder gives the shape parameters a tiny positive curvature. A step
    in one of them for which that predicts an increase of 1 then changes the cost by less than `_MIN_DELTA`.
    """
    point = minimum.point
    unit = max(problem.get_cost_unit(point), _compute_min_cost_unit(problem))
    mask = find_large_errors(problem, point.x, minimum.curvature.errors * unit**0.5)
    if not np.count_nonzero(mask):
        return minimum
    mask &= ~minimum.at_limit
    cost, steps = problem.compute_cost(point.x), unit**0.5 / point.diagonal_scale
    for index in np.flatnonzero(mask):
        step = np.where(np.arange(len(steps)) == index, steps, 0.0)
        targets = (problem.bounds.clip_target(point.x, point.x + sign * step) for sign in (1, -1))
        deltas = [abs(value - cost) for value in map(problem.compute_cost, targets) if value < math.inf]
        mask[index] = max(deltas, default=math.inf) < _MIN_DELTA * unit
    return _clear_errors(problem, minimum, mask) if mask.any() else minimum


def _compute_min_cost_unit(problem: Problem) -> float:
    """Return the cost of a residual of `_MIN_RELATIVE_SCATTER`, if all data are points without errors."""
    terms = problem.residual_stds.items() if problem.has_unknown_errors else ()
    ratios = (float(np.abs(term.points.y).max()) / std for term, std in terms if isinstance(term, Chi2))
    return (_MIN_RELATIVE_SCATTER * min(ratios, default=0.0)) ** 2


def remove_spurious_errors(problem: Problem, minimum: Minimum, suspect_mask: Mask) -> Minimum:
    """Set the curvature to 0 for the parameters in `suspect_mask` whose errors the cost values contradict.

    A valid minimum's errors on a bound are exempt, because the curvature there does not give the interval.
    """
    while np.count_nonzero(suspect_mask):
        is_spurious = suspect_mask & (minimum.curvature.errors > 0) & ~(minimum.at_limit & minimum.is_valid)
        for index in np.flatnonzero(is_spurious).tolist():
            is_spurious[index] = _is_error_spurious(problem, minimum, index)
        if not is_spurious.any():
            break
        minimum, suspect_mask = _clear_errors(problem, minimum, is_spurious), suspect_mask & ~is_spurious
    return minimum


def find_divergence_suspects(problem: Problem, x: Array, errors: Array, is_start_reliable: bool) -> Mask:
    """Return the parameters that `reject_divergence` tests, for one fit or a batch."""
    start = np.abs(problem.start)
    mask: Mask = np.abs(x) > (_MIN_DIVERGENCE_RATIO * start if is_start_reliable else start)
    if np.count_nonzero(mask):
        mask &= (errors > _MIN_DIVERGENT_ERROR * np.abs(x)) & ((start > 0) | (not is_start_reliable))
        mask &= np.isinf(np.where(x > 0, problem.bounds.high, problem.bounds.low))
    return mask


def reject_divergence(problem: Problem, minimum: Minimum, is_start_reliable: bool = True) -> Minimum:
    """Set the curvature to 0 for a parameter in which the cost has only approached an asymptote.

    Such a parameter has a large relative error and, if `is_start_reliable`, is far beyond its start. Its
    profile is flat out to a distance at which the error predicts an increase of at least 9.
    """
    x, errors, unit = minimum.point.x, minimum.curvature.errors, problem.get_cost_unit(minimum.point)
    is_suspect = find_divergence_suspects(problem, x, errors * unit**0.5, is_start_reliable)
    if not np.count_nonzero(is_suspect) or problem.is_linear or not minimum.is_valid:
        return minimum
    for index in np.flatnonzero(is_suspect)[:_MAX_DIVERGENCE_TESTS].tolist():
        mask = np.arange(len(x)) == index
        distance = np.copysign(max(_JUMP_TEST_DISTANCE * errors[index] * unit**0.5, abs(x[index])), x[index])
        direction = _compute_covariances(minimum, index) / errors[index] ** 2
        # `targets` extrapolates the other parameters linearly in x[index], or as a power of x[index].
        powers = np.round(np.nan_to_num(direction * x[index] / x))
        targets = x + distance * direction, x * (1 + distance / x[index]) ** powers, x + distance * mask
        points = (
            problem.search_problem.try_evaluate_point(t)
            for t in targets
            if problem.bounds.is_within_bounds(t)
        )
        if start_point := min(filter(None, points), key=lambda point: point.value, default=None):
            options = SolverOptions(EQUAL_COST_TOLERANCE * unit, max_iterations=_MAX_DIVERGENCE_ITERATIONS)
            profile = minimise_trust_region(problem.search_problem, start_point, options, mask).point
            if abs(profile.value - minimum.point.value) < _MAX_ASYMPTOTE_DELTA * unit:
                return _clear_errors(problem, minimum, mask)
    return minimum


def _compute_covariances(minimum: Minimum, index: int) -> Array:
    """Return one column of the covariance, with 0 for an unknown error, without forming a dense factor."""
    factor = BlockFactor.from_dense(minimum.curvature.stored_factor)
    sparse_row = np.bincount(factor.columns[index], factor.values[index], factor.columns.max(initial=0) + 1)
    covariances = factor.dense @ factor.dense[index] + np.vecdot(factor.values, sparse_row[factor.columns])
    return np.asarray(np.nan_to_num(covariances))


def _clear_errors(problem: Problem, minimum: Minimum, mask: Mask) -> Minimum:
    point = minimum.point.clear_curvature(mask)
    point = point._replace(gradient=np.where(mask, 0, point.gradient))
    status = Status.CONVERGED_ON_BOUNDARY if minimum.is_on_boundary else Status.CONVERGED
    updated = classify_result(problem, SolverResult(point, status))
    return attrs.evolve(
        updated, is_nonsmooth=minimum.is_nonsmooth, methods=minimum.methods, notes=minimum.notes
    )


def _is_error_spurious(problem: Problem, minimum: Minimum, index: int) -> bool:
    """Return whether the profile reaches the 1σ level within `_PROFILE_TEST_FRACTION` of the error.

    Finite differences across a jump show a curvature even if the cost is flat beyond it. Many small jumps
    count as a parabola only if their sum is near the parabola's 9 at three errors.
    """
    point, sigma_delta = minimum.point, problem.one_sigma_deltas[index]
    fixed_mask = np.arange(len(point.x)) == index
    error = minimum.curvature.errors[index] * math.sqrt(sigma_delta)
    if error > _MAX_ERROR_PER_RANGE * (problem.bounds.high[index] - problem.bounds.low[index]):
        return True
    if minimum.is_nonsmooth:
        min_delta = _MIN_STAIRCASE_DELTA if find_insensitive_parameters(problem, point)[index] else _MIN_DELTA
        costs = (
            problem.compute_cost(point.x + sign * _JUMP_TEST_DISTANCE * error * fixed_mask)
            for sign in (1, -1)
        )
        if any(abs(cost - point.value) < min_delta * sigma_delta for cost in costs):
            return True
    threshold = problem.compute_cost(point.x) + sigma_delta  # point.value is a prediction.
    options = SolverOptions(EQUAL_COST_TOLERANCE * sigma_delta)
    for sign in (1, -1):
        step = sign * _PROFILE_TEST_FRACTION * sigma_delta / error * _compute_covariances(minimum, index)
        targets = (problem.bounds.clip_target(point.x, point.x + scale * step) for scale in _STEP_SCALES)
        for start in filter(None, map(problem.try_evaluate_point, targets)):
            if start.value < threshold:
                break
            profile = run_refit(problem, [start], options, fixed_mask)
            if profile.is_converged and profile.point.value > threshold:
                return True
    return False
