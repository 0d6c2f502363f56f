"""The factor that restores the chi-square distribution of cost differences for shared or sparse templates.

The cost of such a fit has Var(gradient) ≠ 2 H. For n tested parameters with the covariances C = 2 H⁻¹ and
S from the sandwich formula, a cost difference times n / trace(C⁻¹ S) has the mean n of a chi-square. For
one parameter it has its asymptotic distribution too.
"""

from collections.abc import Sequence

import numpy as np

from fitkit.errors import FitError
from fitkit.fitting import FitResult
from fitkit.fitting.covariances import compute_gradient_variance
from fitkit.fitting.problem import Problem
from fitkit.fitting.template_errors import find_terms_with_shared_simulations
from fitkit.graph import Array
from fitkit.studies.pseudo_experiments import get_named_values, resample_terms

#: The largest ratio between the variance factors of two directions that one common factor approximates.
_MAX_ANISOTROPY = 1.5


def compute_total_variance(problem: Problem, x: Array) -> Array:
    """Compute Var(gradient) of all terms at `x`."""
    variance, likelihood_terms = compute_gradient_variance(problem, x)
    hessian = problem.replace_terms(likelihood_terms).evaluate_point(x).dense_hessian
    return 2 * hessian if variance is None else variance + 2 * hessian


def compute_variance_ratios(problem: Problem, x: Array, indices: Sequence[int]) -> Array:
    """Compute the eigenvalues of C⁻¹ S at `x` for the free parameters at `indices`; 1 if C is undefined."""
    if (point := problem.try_evaluate_point(x)) is None:
        return np.ones(len(indices))
    variance = compute_total_variance(problem, x)
    scales = np.outer(point.diagonal_scale, point.diagonal_scale)
    rows = (np.linalg.pinv(point.dense_hessian / scales, hermitian=True) / scales)[list(indices)]
    ratios = np.linalg.eigvals(np.linalg.pinv(2 * rows[:, list(indices)]) @ rows @ variance @ rows.T).real
    return np.where(ratios > 0, ratios, 1.0)


def compute_statistic_scale(problem: Problem, x: Array, indices: Sequence[int]) -> float:
    """Compute the factor for a test of the hypothesis `x` for the free parameters of `problem`.

    The effect of shared templates depends on the hypothesis, so it is evaluated on Asimov data for `x`. That
    of sparse templates vanishes on Asimov data, so it is evaluated at `problem.start`, the fitted values.
    """
    if find_terms_with_shared_simulations(problem.terms):
        problem = problem.replace_terms(resample_terms(problem.terms, get_named_values(problem, x), None))
    else:
        x = problem.start
    return 1 / float(compute_variance_ratios(problem, x, indices).mean())


def compute_likelihood_power(result: FitResult) -> float:
    """Compute the power of the likelihood that gives a posterior the width of the sandwich covariance."""
    problem = result.problem
    if not result.is_weighted or not problem.free:
        return 1.0
    ratios = compute_variance_ratios(problem, problem.start, range(len(problem.free)))
    if find_terms_with_shared_simulations(problem.terms) and ratios.max() > _MAX_ANISOTROPY * ratios.min():
        raise FitError(
            f"A posterior requires a true likelihood, but a template that channels share correlates "
            f"{result.free}. Use result.covariance, MINOS or fk.bootstrap."
        )
    return 1 / float(ratios.mean())
