"""Batched minimisation of a group of datasets, with the conditions under which a minimum is final."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.batch import find_interior_minima
from fitkit.fitting.batched_linalg import Indices, assign_rows, dot, select, take
from fitkit.fitting.cholesky import solve_batch_systems
from fitkit.fitting.diagnostics import find_errors_to_verify, find_parameters_near_bounds
from fitkit.fitting.plateaus import find_divergence_suspects
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.search.candidate_table import CandidateTable
from fitkit.fitting.search.equivalence import can_have_nearer_equivalent_point
from fitkit.fitting.search.policy import (
    find_weak_amplitudes,
    has_component_at_start,
    has_inconclusive_component,
)
from fitkit.fitting.search.roles import Kind
from fitkit.fitting.search.setup import get_problem_structure
from fitkit.fitting.solvers.interface import SolverOptions
from fitkit.fitting.solvers.trust_region import minimise_trust_region_batch
from fitkit.graph import Array
from fitkit.studies.many_fits.groups import CurveGroup, Group, LikelihoodGroup

CONVERGED = "Converged."
_POOR_FIT = "Converged. The goodness of fit is poor or cannot be tested. Check the model and the errors."
#: The variance of points without errors may fall to this fraction of its estimate in the last stage.
_MIN_VARIANCE_RATIO = 0.1
_MIN_RELATIVE_REDUCTION = 0.01
#: The final step of this stage is applied too, so it ends much nearer the minimum than one error. The next
#: stage evaluates its target, so it needs no pass for verification.
_APPROACH_OPTIONS = SolverOptions(
    tolerance=1.0, max_iterations=30, max_infeasible_steps=4, max_unverified_step=np.inf
)


class _Minima(NamedTuple):
    rows: Indices
    starts: Array
    x: Array
    costs: Array
    errors: Array
    status: Indices


class FitRow(NamedTuple):
    """The outcome of one fit. `values` and `errors` are those of the free parameters."""

    values: Array
    errors: Array
    valid: bool
    message: str
    minimum: float
    is_batched: bool = False


@np.errstate(all="ignore")
def fit_group(
    group: Group,
    rows: Indices,
    candidates: Array,
    search: Literal["local", "auto", "derived"],
    get_table: Callable[[], CandidateTable | None],
) -> tuple[dict[int, FitRow], list[int]]:
    """Fit each of `rows` from its best start in `candidates`, of shape (starts, rows, free parameters).

    Return, by dataset index, the minima that `fit` would accept from that start. Those for which it
    would search must be confirmed by the table from `get_table`. Also return the indices of the other
    datasets with a component at their start, whose minimum `fit` may prefer to a lower one.

    With `search="derived"`, the candidates are not the user's starts, so `fit` would search in any case. Only
    a good fit with conclusive components then needs no confirmation.
    """
    problem = group.problem
    rows, starts, x, costs, errors, status = (
        _fit_curves(group, rows, candidates)
        if isinstance(group, CurveGroup)
        else _fit_likelihoods(group, rows, candidates)
    )
    # The rules below read the signs of the start from the problem, but each row has its own.
    signs = np.copysign(1.0, starts)
    unsigned = problem.replace_start(np.abs(problem.start))
    is_final = ~find_errors_to_verify(unsigned, status, x, errors).any(axis=1)
    if not problem.is_linear:
        is_final &= ~_find_ambiguous_minima(problem, x, starts, group.values[rows][:, problem.is_free])
    is_misfit = np.zeros(len(rows), dtype=bool)
    is_misfit[is_final] = group.find_misfits(x[is_final], costs[is_final], rows[is_final])
    is_final &= ~is_misfit | problem.is_least_squares
    if not (search == "local" or problem.is_linear):
        is_doubtful = is_misfit | find_parameters_near_bounds(problem, x, errors).any(axis=1)
        is_doubtful |= find_weak_amplitudes(unsigned, x * signs, errors).any(axis=1)
        if search == "derived":
            # In a doubtful case `fit` may prefer the minimum from the user's start to the lowest one.
            is_final &= ~is_doubtful | problem.missing_starts.issuperset(problem.free)
            is_doubtful |= has_inconclusive_component(problem, x, errors, group.test_row_counts[rows])
        is_searched = (
            is_doubtful & is_final & ~find_divergence_suspects(problem, x, errors, False).any(axis=1)
        )
        is_final &= ~is_doubtful
        if is_searched.any() and (table := get_table()):
            is_final[is_searched] = _confirm_minima(group, table, *take((rows, x, costs), is_searched))
    messages = [_POOR_FIT if is_poor else CONVERGED for is_poor in is_misfit[is_final].tolist()]
    flags = [True] * len(messages)
    fields = zip(x[is_final], errors[is_final], flags, messages, costs[is_final].tolist(), flags, strict=True)
    fit_rows = map(tuple.__new__, itertools.repeat(FitRow), fields)  # The constructor is 3 times slower.
    outcomes = dict(zip(group.indices[rows[is_final]].tolist(), fit_rows, strict=True))
    is_at_start = has_component_at_start(problem, *take((x, errors, starts), ~is_final))
    return outcomes, group.indices[rows[~is_final][is_at_start]].tolist()


def _confirm_minima(group: Group, table: CandidateTable, rows: Indices, x: Array, costs: Array) -> Mask:
    """Return the minima at `x` that a global search leaves unchanged."""
    ndfs = group.residual_std_ndfs if isinstance(group, CurveGroup) else None
    weights = np.ones(len(rows)) if ndfs is None else ndfs[rows] / costs
    evaluate = (
        partial(group.evaluate_points, is_exact=False)
        if isinstance(group, CurveGroup)
        else group.evaluate_points
    )

    def evaluate_points(x: Array, indices: Indices) -> Point:
        return _scale_points(evaluate(x, rows[indices]), weights[indices])

    return table.confirm_minima(
        group.problem, (rows, group.collect_samples), x, weights * costs, evaluate_points
    )


def _fit_likelihoods(group: LikelihoodGroup, rows: Indices, candidates: Array) -> _Minima:
    def evaluate_points(x: Array, indices: Indices) -> Point:
        return group.evaluate_points(x, rows[indices])

    points = _evaluate_candidates(group.evaluate_points, rows, candidates)
    starts = take(points, _find_lowest_candidates(points.value, len(rows)))
    indices, results, errors = find_interior_minima(group.problem, starts, evaluate_points)
    return _Minima(rows[indices], starts.x[indices], *results.point[:2], errors, results.status)


def _fit_curves(group: CurveGroup, rows: Indices, candidates: Array) -> _Minima:
    """Take Gauss-Newton steps, and then Newton steps, as a single fit does.

    In each stage, the cost of points without errors is divided by their variance as estimated at its start.
    """
    problem, ndfs, weights = group.problem, group.residual_std_ndfs, np.ones(len(rows))

    def evaluate_points(is_exact: bool, x: Array, indices: Indices) -> Point:
        points = group.evaluate_points(x, rows[indices], is_exact)
        return points if ndfs is None else _scale_points(points, weights[indices])

    def scale_starts(points: Point) -> Point:
        points.gradient[np.isinf(points.value)] = np.nan
        if ndfs is not None:
            weights[:] = ndfs[rows] / points.value
        return _scale_points(points, weights)

    points = _evaluate_candidates(partial(group.evaluate_points, is_exact=False), rows, candidates)
    x, costs = _solve_linear_parameters(problem, points)
    best, fixed_mask = _find_lowest_candidates(costs, len(rows)), np.zeros(len(problem.free), dtype=bool)
    # A start that already has its best linear parameters needs no second evaluation.
    starts = take(points, best)
    moved = np.flatnonzero(starts.value - costs[best] > _MIN_RELATIVE_REDUCTION * starts.value)
    assign_rows(starts, moved, group.evaluate_points(x[best[moved]], rows[moved], False))
    options = _APPROACH_OPTIONS if ndfs is None else _APPROACH_OPTIONS._replace(tolerance=1e-3)
    coarse = minimise_trust_region_batch(
        problem, scale_starts(starts), options, fixed_mask, partial(evaluate_points, False)
    )
    starts = scale_starts(group.evaluate_points(coarse.point.x, rows))
    starts.gradient[~coarse.is_converged] = np.nan  # The solver omits starts that are not finite.
    indices, results, errors = find_interior_minima(problem, starts, partial(evaluate_points, True))
    x, costs = results.point[:2]
    minima = _Minima(
        rows[indices], points.x[best[indices]], x, costs / weights[indices], errors, results.status
    )
    if ndfs is None:
        return minima
    ratios = costs / ndfs[minima.rows]
    return take(minima._replace(errors=errors * np.sqrt(ratios)[:, None]), ratios > _MIN_VARIANCE_RATIO)


def _evaluate_candidates(
    evaluate: Callable[[Array, Indices], Point], rows: Indices, candidates: Array
) -> Point:
    return evaluate(np.concatenate(candidates), np.tile(rows, len(candidates)))


def _find_lowest_candidates(costs: Array, row_count: int) -> Indices:
    return np.fmin(costs, np.inf).reshape(-1, row_count).argmin(axis=0) * row_count + np.arange(row_count)


def _scale_points(points: Point, weights: Array) -> Point:
    gradients, hessians = weights[:, None] * points.gradient, weights[:, None, None] * points.dense_hessian
    return Point(points.x, weights * points.value, gradients, hessians)


def _solve_linear_parameters(problem: Problem, points: Point) -> tuple[Array, Array]:
    """Return x and the cost with the linear parameters solved, unless one leaves its sign or its bounds."""
    structure = get_problem_structure(problem)
    linear, x = structure.linear, points.x.copy()
    scale, gradient = points.diagonal_scale[:, linear], points.gradient[:, linear]
    matrices = points.dense_hessian[:, linear][:, :, linear] / scale[:, None, :] / scale[:, :, None]
    steps, is_usable = solve_batch_systems(matrices, -gradient / scale)
    x[:, linear] += steps / scale
    is_usable &= (problem.bounds.compute_distances(x) > 0).all(axis=1)
    is_usable &= (x * points.x >= 0)[:, structure.amplitudes].all(axis=1)
    costs = points.value + 0.5 * dot(gradient, steps / scale)
    return select(is_usable, x, points.x), select(is_usable, costs, points.value)


def _find_ambiguous_minima(problem: Problem, x: Array, starts: Array, user_starts: Array) -> Mask:
    """Return the minima that may have an equivalent point nearer their start, such as a positive width."""
    structure, is_missing = get_problem_structure(problem), np.zeros(x.shape[1], dtype=bool)
    periodic = [index for index, (role, _) in structure.roles.items() if role.sinusoid_argument is not None]
    phases = [index for index in periodic if structure.get_kind(index) != Kind.FREQUENCY]
    signed = [*structure.roles, *structure.sign_ambiguous_indices, *structure.shape_coefficient_indices]
    mask: Mask = (x * np.copysign(1.0, starts) < 0)[:, signed].any(axis=1)
    for row in np.flatnonzero(mask | bool(periodic or structure.similar_components)):
        mask[row] = can_have_nearer_equivalent_point(structure, x[row], starts[row], is_missing)
    return mask | (np.abs(x - user_starts)[:, phases] > np.pi).any(axis=1)
