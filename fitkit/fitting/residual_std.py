"""Fits to points without errors, whose standard deviation `residual_std` is estimated from the residuals."""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.curves.chi2 import Chi2
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.local_minimisation import resume_minimisation
from fitkit.fitting.minimisation import minimise_problem
from fitkit.fitting.problem import Problem
from fitkit.fitting.solvers.interface import SolverOptions
from fitkit.fitting.solvers.trust_region import minimise_trust_region
from fitkit.fitting.term_stds import apply_ndfs, compute_influences

_MAX_ITERATIONS, _RELATIVE_TOLERANCE, _MIN_INVERSE_NDF = 30, 1e-6, 1e-12
_WEIGHT_OPTIONS = SolverOptions(tolerance=1e-9, max_iterations=30)


def minimise_problem_with_residual_std(
    problem: Problem, minimise: Callable[..., Minimum] = minimise_problem
) -> tuple[Problem, Minimum]:
    """Alternate minimisation and estimation, because `residual_std` sets the relative weight of a term."""
    if not problem.residual_stds:
        return problem, minimise(problem)
    problem = apply_ndfs(problem, {term: term.traits.row_count or 0 for term in problem.residual_stds})
    problem = problem.replace_terms(list(map(_limit_residual_std, problem.terms)))
    first = minimum = minimise(problem)
    for _ in range(_MAX_ITERATIONS):
        if _has_unit_reduced_chi2(problem, minimum):
            break
        updated = estimate_residual_stds(problem.replace_start(minimum.point.x))
        if _has_equal_stds(updated, problem):
            break
        has_relative_weights = len(problem.terms) > 1 and minimum.is_valid and not minimum.is_from_minuit
        problem = _iterate_relative_weights(updated) if has_relative_weights else updated
        minimum = _refine_minimum(problem, minimum) or minimise(problem, is_warm_start=True)
    if minimum is not first:
        methods = tuple(dict.fromkeys(first.methods + minimum.methods))
        minimum = attrs.evolve(minimum, notes=first.notes, methods=methods)
    return problem, minimum


def _has_equal_stds(first: Problem, second: Problem) -> bool:
    pairs = zip(first.residual_stds.values(), second.residual_stds.values(), strict=True)
    return all(abs((new or 1) / (old or 1) - 1) < _RELATIVE_TOLERANCE for new, old in pairs)


def _has_unit_reduced_chi2(problem: Problem, minimum: Minimum) -> bool:
    """Return whether the cost is one sum of squares that equals its ndf, so that no estimate is needed."""
    term, ndf = problem.terms[0], problem.row_count - len(problem.free)
    is_sum_of_squares = len(problem.terms) == 1 and isinstance(term, Chi2) and term.loss is None
    return is_sum_of_squares and bool(abs(minimum.point.value - ndf) < _RELATIVE_TOLERANCE * ndf)


@np.errstate(all="ignore")
def _iterate_relative_weights(problem: Problem) -> Problem:
    """Alternate bare Gauss-Newton steps and estimation, so that one full minimisation remains."""
    for _ in range(_MAX_ITERATIONS if problem.is_least_squares else 0):
        if (start := problem.gauss_newton_problem.try_evaluate_point(problem.start)) is None:
            break
        result = minimise_trust_region(problem.gauss_newton_problem, start, _WEIGHT_OPTIONS)
        if not result.is_converged:
            break
        previous, problem = problem, estimate_residual_stds(problem.replace_start(result.point.x))
        if _has_equal_stds(problem, previous):
            break
    return problem


def _refine_minimum(problem: Problem, previous: Minimum) -> Minimum | None:
    """Resume the last solver of `previous` at the start of `problem`. Return None unless both are valid."""
    is_smooth = previous.is_valid and not (previous.is_nonsmooth or previous.is_from_minuit)
    minimum = resume_minimisation(problem) if is_smooth and previous.point.hessian_factor is None else None
    return minimum if minimum and minimum.is_valid else None


def _limit_residual_std(term: CostFunction) -> CostFunction:
    """Cap the first estimate at the largest |y|, so that costs near the minimum do not underflow."""
    if (
        isinstance(term, Chi2)
        and (term.residual_std or 0) > (limit := float(np.abs(term.points.y).max())) > 0
    ):
        return term.replace_residual_std(limit)
    return term


def estimate_residual_stds(problem: Problem) -> Problem:
    """Return the problem with σ² = Σ r² / ndf at its start, for each term without errors."""
    return apply_ndfs(problem, {term: ndf for term, (ndf, _) in compute_influences(problem, ()).items()})


def compute_residual_std_ndf(problem: Problem, indices: Sequence[int]) -> float:
    """Return the least degrees of freedom among the errors of the free parameters at `indices`.

    If fractions s of a variance come from estimates with ν degrees of freedom, the Welch-Satterthwaite
    formula gives it 1 / Σ (s² / ν). This is infinite if all terms have errors.
    """
    influences = compute_influences(problem, indices).values()
    max_inverse = float(np.max(sum(fractions**2 / ndf for ndf, fractions in influences)))
    return 1 / max_inverse if max_inverse > _MIN_INVERSE_NDF else math.inf
