"""Corrections to the covariance 2 H⁻¹: the Cramér-Rao bound and the sandwich formula."""

import attrs
import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.evaluation import factorise_hessian
from fitkit.costs.pdf_cost import PDFCost
from fitkit.costs.protocols import CovarianceTerm, LeastSquaresTerm, compute_expected_hessian
from fitkit.errors import FitError
from fitkit.fitting.curvature import analyse_bounded_hessian
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.point import Point
from fitkit.fitting.problem import Problem
from fitkit.fitting.sample_errors import add_sample_variance
from fitkit.fitting.template_errors import compute_template_variance
from fitkit.fitting.weight_errors import add_weight_variance
from fitkit.graph import Array
lazy from fitkit.fitting.finite_differences import estimate_projected_hessian

_MIN_FISHER_ERROR_RATIO = 0.3


def apply_fisher_information(problem: Problem, minimum: Minimum) -> Minimum:
    """Return `minimum` with the curvature of the expected Hessian, which for least squares is 2 JᵀV⁻¹J.

    The information on an end point is infinite. Its numerical integral is finite, and shows as an error far
    below the observed one.
    """
    expected = analyse_bounded_hessian(
        problem, compute_expected_point(problem, minimum.point.x), minimum.at_limit
    )
    if problem.has_derivative_discontinuities and not problem.is_least_squares:
        for index in np.flatnonzero(expected.errors < _MIN_FISHER_ERROR_RATIO * minimum.curvature.errors):
            raise FitError(
                f"{problem.free[index].name!r} moves an end point or a step of the model, so the Cramér-Rao "
                'bound of errors="fisher" does not apply to it. Use errors="hesse", or MINOS.'
            )
    return attrs.evolve(minimum, curvature=expected)


def compute_expected_point(problem: Problem, x: Array) -> Point:
    """Return a point with a zero gradient and the expectation of the Hessian at the true values `x`.

    Least-squares terms keep their Hessian factor for precision, unless any of them has a robust loss.
    """
    is_robust = any(isinstance(term, LeastSquaresTerm) and term.loss for term in problem.terms)
    linearised_terms, hessian = [], np.zeros((len(x), len(x)))
    for term in problem.terms:
        if not is_robust and isinstance(term, LeastSquaresTerm):
            linearised_terms.append(term.linearise_residuals())
        else:
            expected = compute_expected_hessian(
                term, problem.select_free_parameters(term), problem.get_term_values(term, x)
            )
            hessian[problem.get_hessian_block(term)] += expected
    if not linearised_terms:
        return Point(x, 0.0, np.zeros(len(x)), hessian)
    point = problem.replace_terms(linearised_terms).factored_problem.evaluate_point(x)
    assert point.hessian_factor is not None
    hessian_factor = np.vstack([point.hessian_factor, factorise_hessian(hessian)])
    return Point(x, 0.0, np.zeros(len(x)), point.dense_hessian + hessian, hessian_factor)


def compute_sandwich_factor(problem: Problem, minimum: Minimum, *, is_fisher: bool) -> Array | None:
    """Return the factor of H⁻¹ Var(gradient) H⁻¹, or None if all terms are true likelihoods.

    A true likelihood has Var(gradient) = 2 H, with H computed by the same method as for `minimum`.
    """
    x, has_templates = minimum.point.x, any(traits.uncertain_templates for traits in problem.traits)
    has_samples = any(isinstance(term, PDFCost) and term.model.all_sample_rules for term in problem.terms)
    factor = minimum.curvature.factor if has_templates or has_samples else None
    variance, likelihood_terms = compute_gradient_variance(problem, x, factor)
    if variance is None:
        return None
    factor = minimum.curvature.factor
    likelihood, basis = problem.replace_terms(likelihood_terms), np.nan_to_num(factor)
    if is_fisher:
        hessian = compute_expected_point(likelihood, x).project_hessian(basis)
    elif minimum.is_nonsmooth:
        hessian = estimate_projected_hessian(likelihood, x, basis)
    elif len(likelihood_terms) == len(problem.terms):
        hessian = minimum.point.project_hessian(basis)
    else:
        likelihood = likelihood if minimum.point.hessian_factor is None else likelihood.factored_problem
        hessian = likelihood.evaluate_point(x).project_hessian(basis)
    total_variance = basis.T @ np.nan_to_num(variance) @ basis + 2 * np.nan_to_num(hessian)
    eigenvalues, vectors = np.linalg.eigh(add_weight_variance(problem, x, basis, total_variance))
    return np.asarray(factor @ (vectors * np.sqrt(np.maximum(eigenvalues / 4, 0))))


def compute_gradient_variance(
    problem: Problem, x: Array, factor: Array | None = None
) -> tuple[Array | None, list[CostFunction]]:
    """Return Var(gradient) of the terms that are not true likelihoods, or None, and the other terms.

    `factor` is as for `compute_template_variance`.
    """
    (variance, template_terms), likelihood_terms = compute_template_variance(problem, x, factor), []
    for term in (term for term in problem.terms if term not in template_terms):
        block = None
        if isinstance(term, CovarianceTerm) and not (
            isinstance(term, LeastSquaresTerm) and term.loss is None
        ):
            free, values = problem.select_free_parameters(term), problem.get_term_values(term, x)
            block = term.compute_gradient_variance(free, values)
        if block is not None:
            variance = np.zeros((len(x), len(x))) if variance is None else variance
            variance[problem.get_hessian_block(term)] += block
        else:
            likelihood_terms.append(term)
    return add_sample_variance(problem, x, factor, variance), likelihood_terms
