"""The covariance and the bias of fits whose templates are shared between terms, or have few entries.

In both cases Var(gradient) differs from 2 H. It is then computed by propagating the variance of every data
bin and of every simulated bin to the gradient.
"""

import collections
from collections.abc import Sequence

import numpy as np

from fitkit.costs import CostFunction
from fitkit.costs.pdf_cost import PDFCost
from fitkit.fitting.diagnostics import Minimum
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
lazy from fitkit.costs.templates.simulations import group_templates_by_simulation

#: The correction for sparse templates is applied if it increases some variance by more than this fraction.
_MIN_VARIANCE_INCREASE = 0.1
#: A bias invalidates a fit if it exceeds this many errors of the parameter, and of the bias estimate.
_MAX_BIAS, _MIN_BIAS_SIGNIFICANCE = 0.7, 3
_REBIN_ADVICE = "Merge their bins and those of the data, using rebin(), until most hold ten entries or more."


def find_template_terms(terms: Sequence[CostFunction]) -> list[PDFCost]:
    """Return the terms that include the statistical errors of templates."""
    return [term for term in terms if isinstance(term, PDFCost) and term.templates.uncertain_templates]


def find_terms_with_shared_simulations(terms: Sequence[CostFunction]) -> list[PDFCost]:
    """Return the terms that have a simulation in common with another term."""
    if len(candidates := find_template_terms(terms)) < 2:
        return []
    simulations = group_templates_by_simulation(
        t for c in candidates for t in c.templates.uncertain_templates
    )
    by_template = {template: simulation for simulation in simulations for template in simulation.templates}
    used = [{by_template[template] for template in term.templates.uncertain_templates} for term in candidates]
    use_counts = collections.Counter(simulation for group in used for simulation in group)
    pairs = zip(candidates, used, strict=True)
    return [term for term, group in pairs if any(use_counts[simulation] > 1 for simulation in group)]


def compute_template_variance(
    problem: Problem, x: Array, factor: Array | None
) -> tuple[Array | None, list[PDFCost]]:
    """Return Var(gradient) of the terms with shared or sparse templates, or None, and those terms.

    The variance includes the squared bias. With `factor`, the root of 2 H⁻¹, sparse terms are omitted if
    their correction is negligible, so that the cost remains a true likelihood.
    """
    if not (candidates := find_template_terms(problem.terms)):
        return None, []
    shared = find_terms_with_shared_simulations(candidates)
    sparse = [term for term in candidates if term.has_sparse_templates(problem.get_term_values(term, x))]
    variance = _propagate_variances(problem, x, shared)
    if not sparse:
        return (variance if shared else None), shared
    unshared = [term for term in sparse if term not in shared]
    bias = _compute_bias_columns(problem, x, sparse).sum(axis=1)
    correction = _propagate_variances(problem, x, unshared) + np.outer(bias, bias)
    if factor is not None and not shared:
        covariance = np.nan_to_num(factor) @ np.nan_to_num(factor).T
        excess = correction - sum(_compute_default_variance(problem, x, term) for term in unshared)
        increase = np.einsum("ij,ji->i", covariance @ excess, covariance) / 4
        if not (increase > _MIN_VARIANCE_INCREASE * covariance.diagonal()).any():
            return None, []
    return variance + correction, shared + unshared


def _compute_default_variance(problem: Problem, x: Array, term: PDFCost) -> Array:
    free, values, variance = (
        problem.select_free_parameters(term),
        problem.get_term_values(term, x),
        np.zeros((len(x),) * 2),
    )
    block = term.compute_gradient_variance(free, values)
    variance[problem.get_hessian_block(term)] = (
        2 * term.bind(free).expand(values, 2).dense_hessian if block is None else block
    )
    return variance


def _propagate_variances(problem: Problem, x: Array, terms: Sequence[PDFCost]) -> Array:
    variance, jacobians = np.zeros((len(x), len(x))), []
    contents = {t: c for term in terms for t, c in term.templates.get_uncertain_contents().items()}
    for term in terms:
        data_variance, blocks = term.linearise_gradient(
            problem.select_free_parameters(term), problem.get_term_values(term, x)
        )
        variance[problem.get_hessian_block(term)] += data_variance
        for template, block in blocks.items():
            jacobian = np.zeros((len(block), len(x)))
            jacobian[:, problem.get_free_indices(term)] = block
            jacobians.append((template, jacobian))
    for simulation in group_templates_by_simulation(contents):
        shifts = simulation.compute_shifts(jacobians, contents)
        variance += shifts.T @ shifts
    return variance


def _compute_bias_columns(problem: Problem, x: Array, terms: Sequence[PDFCost]) -> Array:
    """Compute independent columns whose sum estimates the mean gradient at the true values."""
    blocks = [np.zeros((len(x), 0))]
    for term in terms:
        block = term.compute_gradient_bias(
            problem.select_free_parameters(term), problem.get_term_values(term, x)
        )
        if block is not None:
            blocks.append(np.zeros((len(x), block.shape[1])))
            blocks[-1][problem.get_free_indices(term)] = block
    return np.hstack(blocks)


def diagnose_template_sparsity(problem: Problem, minimum: Minimum, sandwich_factor: Array | None) -> str:
    """Return a failure reason if the templates are too sparse for the corrected errors to cover."""
    x, terms = minimum.point.x, find_template_terms(problem.terms)
    sparse = [term for term in terms if term.has_sparse_templates(problem.get_term_values(term, x))]
    if not sparse:
        return ""
    for term in sparse:
        if reason := term.diagnose_sparse_templates(problem.get_term_values(term, x)):
            return f"The templates have too few entries: {reason}. {_REBIN_ADVICE}"
    factor = minimum.curvature.factor
    steps = -0.5 * factor @ (factor.T @ _compute_bias_columns(problem, x, sparse))
    errors = np.linalg.norm(factor if sandwich_factor is None else sandwich_factor, axis=1)
    bias, bias_error = steps.sum(axis=1), np.linalg.norm(steps, axis=1)
    is_biased = np.abs(bias) > np.maximum(_MAX_BIAS * errors, _MIN_BIAS_SIGNIFICANCE * bias_error)
    # `errors` includes `bias` in quadrature, so the message gives `bias` in units of `spreads`.
    spreads = np.sqrt(np.maximum(errors**2 - bias**2, 1e-6 * errors**2))
    biases = ", ".join(
        f"{problem.free[i].name!r} by {bias[i] / spreads[i]:+.1f}" for i in np.flatnonzero(is_biased)
    )
    return biases and (
        f"The templates have few entries in many bins, which biases {biases} standard deviations. "
        f"{_REBIN_ADVICE}"
    )
