"""The variance of the gradient that is due to the finite samples on which models are normalised."""

import numpy as np

from fitkit.costs.pdf_cost import PDFCost
from fitkit.fitting.problem import Problem
from fitkit.graph import Array

#: The variance is omitted unless it increases the variance of some parameter by more than this fraction.
_MIN_VARIANCE_INCREASE = 0.02


def collect_gradient_shifts(problem: Problem, x: Array) -> dict[object, Array]:
    """Map each sample's identity to the derivatives of the gradient by the log weights of its events."""
    shifts: dict[object, Array] = {}
    for term in problem.terms:
        if isinstance(term, PDFCost) and term.model.all_sample_rules:
            free, values = problem.select_free_parameters(term), problem.get_term_values(term, x)
            for identity, block in term.compute_sample_shifts(free, values) if free else ():
                total = shifts.setdefault(identity, np.zeros((len(x), len(block))))
                total[problem.get_free_indices(term)] += block.T
    return shifts


def add_sample_variance(
    problem: Problem, x: Array, factor: Array | None, variance: Array | None
) -> Array | None:
    """Add the variance due to simulated samples to `variance`, of which None means that there is none.

    Terms that share a sample are correlated. With `factor`, the root of 2 H⁻¹, a negligible variance is
    omitted, so that the cost remains a true likelihood.
    """
    if not (shifts := collect_gradient_shifts(problem, x)):
        return variance
    sample_variance = np.sum([total @ total.T for total in shifts.values()], axis=0)
    if factor is not None:
        covariance = np.nan_to_num(factor) @ np.nan_to_num(factor).T
        increase = np.einsum("ij,ji->i", covariance @ sample_variance, covariance) / 4
        if not (increase > _MIN_VARIANCE_INCREASE * covariance.diagonal()).any():
            return variance
    return np.asarray(sample_variance if variance is None else variance + sample_variance)
