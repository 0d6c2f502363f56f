"""Improvement of the start: amplitudes scaled to the data, and a first fit on a subsample.

Users estimate shapes well, but often leave yields and heights at 0, 1 or 100. The shape parameters would
compensate for such amplitudes and converge to a local minimum. An amplitude is a parameter in which the
model is linear; a yield is one in which the expected number of events is linear.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fitkit.costs.protocols import LeastSquaresTerm, SubsamplableTerm
from fitkit.errors import DomainError
from fitkit.estimates.validation import Mask
from fitkit.fitting.cholesky import has_eigenvalues_above
from fitkit.fitting.multistart import Candidate, SearchState, run_multistart
from fitkit.fitting.nuisances import is_nuisance_dominated
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.interface import COARSE_OPTIONS, SCREENING_OPTIONS, SolverOptions, SolverResult
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.graph import Array, Expression, Parameter
from fitkit.graph.derivatives import is_linear_in
from fitkit.graph.finite_differences import accepts_forward_differences
from fitkit.graph.parameter import collect_parameters

type _Subset = tuple[Parameter, ...]

_MAX_YIELD_RATIO, _DEFAULT_YIELD_FACTOR, _MAX_SCALING_ITERATIONS = 1.8, 10.0, 100
_MAX_RELATIVE_YIELD_STEP, _MAX_RELATIVE_HEIGHT_STEP = 0.5, 10
#: A predicted reduction of 5 standard deviations from one parameter is not a fluctuation.
_SIGNIFICANT_REDUCTION = 25.0
_AMPLITUDE_OPTIONS = SolverOptions(tolerance=5.0, max_iterations=40)
_MAX_AMPLITUDE_STAGES, _MIN_YIELD_IN_ERRORS, _ZERO_AMPLITUDE_OFFSET = 3, 3.0, 0.01
#: The greedy selection of amplitudes takes a time that is quadratic in the number of parameters.
_MAX_PARAMETERS = 100
_MIN_SUBSAMPLE_ROWS, _MIN_STRIDE, _MAX_STRIDE, _SUBSAMPLE_PASS_COUNT, _MAX_SCALE_RATIO = 6000, 4, 32, 20, 1.25
#: Below this scaled eigenvalue, the curvature of the residuals may dominate the Hessian near the minimum.
_MIN_EXACT_EIGENVALUE, _MAX_EXACT_SIZE, _EXACT_PASS_COUNT = 0.01, 12, 10
_RADIUS_FRACTIONS, _MIN_SMALL_RADIUS_REDUCTION = (0.1, 0.01), 0.25
_SMALL_RADIUS_OPTIONS = COARSE_OPTIONS._replace(max_iterations=200)


def find_initial_point(problem: Problem, start: Array) -> Point:
    """Return the point from which to minimise. Raise `DomainError` if `start` is outside the domain."""
    start = _solve_model_without_x_errors(problem, start)
    try:
        point = problem.evaluate_point(start)
    except DomainError:
        x = np.where(find_yields(problem) & (start == 0), problem.bounds.clip_target(start, 1.0), start)
        if (feasible_point := problem.try_evaluate_point(x)) is None:
            raise
        point = feasible_point
    return point if not point.is_finite or problem.is_linear else refine_amplitudes(problem, point)


def fit_subsample(problem: Problem, start: Array) -> Point | None:
    """Return the minimum of a subsample of large data, or None unless the full data confirm its basin.

    A small signal may be absent from the subsample, whose fit then converges on a fluctuation. The Hessian
    diagonals of the subsample and of the full data differ in that case. The test needs the exact Hessian,
    because that of Gauss-Newton does not depend on the y values. The result is a point of
    `problem.search_problem`, or of `problem` if `can_skip_gauss_newton`.
    """
    if problem.row_count < _MIN_STRIDE * _MIN_SUBSAMPLE_ROWS:
        return None
    strides = (min((traits.row_count or 0) // _MIN_SUBSAMPLE_ROWS, _MAX_STRIDE) for traits in problem.traits)
    terms = tuple(
        term.thinned(stride) if stride >= _MIN_STRIDE and isinstance(term, SubsamplableTerm) else term
        for term, stride in zip(problem.terms, strides, strict=True)
    )
    if (
        terms == problem.terms
        or (subsample := problem.replace_terms(terms)).row_count > problem.row_count / 2
    ):
        return None
    search_problem = subsample.search_problem
    search_problem.objective.select_executors(
        _SUBSAMPLE_PASS_COUNT * problem.row_count // subsample.row_count
    )
    try:
        initial = fit_subsample(subsample, start) or find_initial_point(search_problem, start)
    except DomainError:
        return None  # The evaluation on the full data raises the error.
    if not initial.is_finite:
        return None
    if problem.is_least_squares:
        result = run_gauss_newton(search_problem, initial)
        problem.objective.select_executors(_EXACT_PASS_COUNT)
    else:
        result = minimise_trust_region(search_problem, initial, SCREENING_OPTIONS)
    if not result.is_converged or (point := problem.try_evaluate_point(result.point.x)) is None:
        return None
    ratio = point.diagonal_scale / result.point.diagonal_scale
    is_consistent = (ratio > 1 / _MAX_SCALE_RATIO) & (ratio < _MAX_SCALE_RATIO)
    if not (is_consistent.all() and (point.hessian.diagonal() > 0).all()):
        return None
    if problem.is_least_squares and not can_skip_gauss_newton(problem, point):
        return problem.search_problem.try_evaluate_point(point.x)
    return point


def can_skip_gauss_newton(problem: Problem, point: Point) -> bool:
    """Return whether Newton steps suffice for a curve from `point`, which is the minimum of a subsample.

    With few parameters, a pass with the exact Hessian is faster than one that stores the Jacobian.
    """
    if not problem.is_least_squares or len(problem.terms) != 1 or len(point.x) > _MAX_EXACT_SIZE:
        return False
    is_smooth = problem.has_exact_derivatives and not problem.has_derivative_discontinuities
    return is_smooth and has_eigenvalues_above(point, _MIN_EXACT_EIGENVALUE)


def run_gauss_newton(problem: Problem, start: Point) -> SolverResult:
    """Approximate a least-squares minimum. After an unsuccessful step, also try smaller initial radii."""
    radius = math.hypot(*(start.x * start.diagonal_scale).tolist()) or math.sqrt(start.value)
    minimise_with_options = functools.partial(minimise_trust_region, problem, start)

    def generate_options(state: SearchState[SolverResult]) -> Iterator[Candidate[SolverOptions]]:
        for fraction in _RADIUS_FRACTIONS:
            options = _SMALL_RADIUS_OPTIONS._replace(initial_trust_radius=fraction * radius)
            tolerance = _MIN_SMALL_RADIUS_REDUCTION * problem.get_cost_scale(state.best.point)
            yield Candidate(options, tolerance, prefers_valid=False)

    with accepts_forward_differences.set(True):
        result = minimise_with_options(COARSE_OPTIONS._replace(initial_trust_radius=radius))
    if result.is_converged and not result.unsuccessful_step_count:
        return result
    return run_multistart(result, minimise_with_options, generate_options)


def refine_amplitudes(problem: Problem, point: Point) -> Point:
    """Return a point with amplitudes near the data, or `point` itself if they already are."""
    yield_mask = find_yields(problem)
    point = _scale_yields(problem, point, yield_mask) if np.count_nonzero(yield_mask) else point
    return fit_amplitudes(problem, point) if _is_amplitude_fit_required(problem, point, yield_mask) else point


def _is_amplitude_fit_required(problem: Problem, point: Point, yield_mask: Mask) -> bool:
    """Return whether a curvature is 0, as for a yield of 0, or an amplitude's step far exceeds its value."""
    diagonal, is_likelihood = point.hessian.diagonal(), not problem.is_least_squares
    if np.count_nonzero(diagonal) < len(diagonal):
        return True
    steps, magnitudes = np.abs(point.gradient / diagonal), np.abs(point.x)
    if is_likelihood:
        is_large = yield_mask & (steps > _MAX_RELATIVE_YIELD_STEP * magnitudes)
    else:
        is_large = steps > _MAX_RELATIVE_HEIGHT_STEP * magnitudes
    if not np.count_nonzero(is_large):
        return False
    is_large &= (magnitudes > 0) & (steps * np.abs(point.gradient) > 2 * _SIGNIFICANT_REDUCTION)
    return bool(is_large.any() and (is_likelihood or (is_large & _find_amplitudes(problem)).any()))


def fit_amplitudes(problem: Problem, point: Point) -> Point:
    """Fit the amplitudes with the shape parameters fixed.

    In each further stage the shape parameter with the largest predicted reduction is released, so that a
    small peak does not move to compensate for a poor background. A positive yield keeps at least
    `_MIN_YIELD_IN_ERRORS`, so that a peak that starts away from its events still has a gradient.
    """
    free_mask, yield_mask = _find_amplitudes(problem), find_yields(problem)
    if free_mask.all() or not free_mask.any():
        return point
    fitted = _offset_zero_amplitudes(problem, point, free_mask)
    for _ in range(_MAX_AMPLITUDE_STAGES):
        result = minimise_trust_region(problem, fitted, _AMPLITUDE_OPTIONS, ~free_mask)
        fitted = problem.try_evaluate_point(result.point.x) or fitted
        reductions = np.where(free_mask, 0.0, (0.5 * fitted.gradient / fitted.diagonal_scale) ** 2)
        if not yield_mask.any() or reductions.max() < _SIGNIFICANT_REDUCTION or (~free_mask).sum() == 1:
            break
        free_mask = free_mask | (reductions == reductions.max())
    min_yields = np.minimum(point.x, _MIN_YIELD_IN_ERRORS / fitted.diagonal_scale)
    if not (is_too_small := yield_mask & (point.x > 0) & (fitted.x < min_yields)).any():
        return fitted
    return problem.try_evaluate_point(np.where(is_too_small, min_yields, fitted.x)) or point


def _offset_zero_amplitudes(problem: Problem, point: Point, amplitude_mask: Mask) -> Point:
    """Move amplitudes away from 0 or a bound, where the steep logarithm makes Newton steps very short."""
    x, bounds = point.x, problem.bounds
    magnitude = np.fmin(bounds.high - bounds.low, np.abs(x[amplitude_mask]).max())
    signs = np.where(x == bounds.high, -1, (x == bounds.low) | (x == 0)) * amplitude_mask
    target = bounds.clip_target(x, x + _ZERO_AMPLITUDE_OFFSET * magnitude * signs)
    trial = problem.try_evaluate_point(target) if signs.any() else None
    return trial if trial is not None and trial.value < point.value else point


def _scale_yields(problem: Problem, point: Point, yield_mask: Mask) -> Point:
    """Multiply all yields by s = n / ν. The cost is 2 (s ν - n ln s), so its derivatives give n and ν."""
    for _ in range(_MAX_SCALING_ITERATIONS):
        yields = point.x * yield_mask
        observed = float(yields.dot(point.apply_hessian(yields)))
        expected = observed + float(yields.dot(point.gradient))
        factor = observed / expected if expected > 0 else _DEFAULT_YIELD_FACTOR
        if not observed > 0 or 1 / _MAX_YIELD_RATIO < factor < _MAX_YIELD_RATIO:
            break
        x = np.where(yield_mask, problem.bounds.clip_target(point.x, factor * yields), point.x)
        if (trial := problem.try_evaluate_point(x)) is None or not trial.value < point.value - 1:
            break
        point = trial
    return point


def _solve_model_without_x_errors(problem: Problem, start: Array) -> Array:
    """Solve a linear model without its x errors, which favour a steep curve and vanish for a flat one."""
    terms = tuple(t.remove_x_errors() if isinstance(t, LeastSquaresTerm) else t for t in problem.terms)
    if terms == problem.terms:
        return start
    simplified, start_cost = problem.replace_terms(terms), problem.compute_cost(start)
    point = simplified.try_evaluate_point(start) if simplified.is_linear or start_cost == np.inf else None
    x = start if point is None else minimise_trust_region(simplified, point, COARSE_OPTIONS).point.x
    return x if problem.compute_cost(x) < start_cost else start


def _find_amplitudes(problem: Problem) -> Mask:
    """Return free parameters in which the model is jointly linear."""
    terms = [(term.traits, set(term.own_parameters)) for term in problem.data_terms]

    def is_convex(selected: _Subset) -> bool:
        return all(t.is_convex([p for p in selected if p in own]) for t, own in terms if selected[-1] in own)

    amplitudes = (
        _select_greedy_subset(problem.free, is_convex) if len(problem.free) <= _MAX_PARAMETERS else ()
    )
    return np.array([any(p is amplitude for amplitude in amplitudes) for p in problem.free], dtype=bool)


def find_yields(problem: Problem) -> Mask:
    """Return the free parameters in which the expected number of events is linear.

    A binned model with mostly nuisance parameters starts at its prediction, so its graph is not analysed.
    """
    if is_nuisance_dominated(problem) and all(term.measurements is not None for term in problem.data_terms):
        return np.zeros(len(problem.free), dtype=bool)
    yields = {parameter for total in problem.total_yields for parameter in _find_linear_parameters(total)}
    return np.array([parameter in yields for parameter in problem.free], dtype=bool)


@functools.lru_cache(maxsize=1024)
def _find_linear_parameters(total: Expression) -> _Subset:
    """n f + n (1 - f) is linear in either n or f, so parameters whose range suggests a fraction come last."""
    parameters = tuple(collect_parameters(total))
    if is_linear_in(total, parameters):
        return parameters
    ordered = sorted(parameters, key=lambda p: (p.fixed, p.bounds[1] <= 1, 0 < p.value < 1))
    return _select_greedy_subset(ordered[:_MAX_PARAMETERS], lambda selected: is_linear_in(total, selected))


def _select_greedy_subset(
    parameters: Iterable[Parameter], is_acceptable: Callable[[_Subset], bool]
) -> _Subset:
    selected: _Subset = ()
    for parameter in parameters:
        selected = (*selected, parameter) if is_acceptable((*selected, parameter)) else selected
    return selected
