"""The variance of the gradient that is due to estimated event weights, such as sWeights."""

import numpy as np

from fitkit.costs.unbinned import UnbinnedCost
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
lazy from fitkit.data.sweighted import get_weight_variation

#: The correction is omitted unless it changes the error of some parameter by more than this fraction. That
#: changes the coverage of one standard deviation by one percentage point.
_MIN_ERROR_CHANGE = 0.02


def add_weight_variance(problem: Problem, x: Array, basis: Array, variance: Array) -> Array:
    """Add the effect of estimated weights to `variance`, which is basisᵀ Var(gradient) basis.

    `basis` is a factor of 2 H⁻¹.
    """
    if (correction := _compute_correction(problem, x)) is None:
        return variance
    corrected = variance + basis.T @ np.nan_to_num(correction) @ basis
    old, new = (np.sqrt(np.abs((basis @ matrix * basis).sum(axis=1))) for matrix in (variance, corrected))
    return corrected if (np.abs(new - old) > _MIN_ERROR_CHANGE * old).any() else variance


def _compute_correction(problem: Problem, x: Array) -> Array | None:
    """Return 4 (A Aᵀ + A Bᵀ + B Aᵀ), which corrects the variance 4 Σ w² s sᵀ for the scores s of the events.

    A = Σ s ∂w/∂φ is the dependence of Σ w s on the estimates φ behind the weights, and B = Σ w s influenceᵀ
    is its covariance with them. Both sums include all terms whose events are from one weighted sample.
    """
    sums: dict[str, Array] = {}
    for term in problem.terms:
        if isinstance(term, UnbinnedCost) and term.weights is not None:
            if (variation := get_weight_variation(term.data)) is None:
                continue
            rows = slice(None) if term.selection is None else term.selection
            derivatives, influences = variation.derivatives[rows], variation.influences[rows]
            total = sums.setdefault(variation.identity, np.zeros((2, len(x), derivatives.shape[1])))
            free, indices = problem.select_free_parameters(term), problem.get_free_indices(term)
            for chunk, scores in term.generate_scores(free, problem.get_term_values(term, x), term.weights):
                total[0, indices] += scores @ derivatives[chunk]
                total[1, indices] += (scores * term.weights[chunk]) @ influences[chunk]
    blocks = [a @ a.T + a @ b.T + b @ a.T for a, b in sums.values()]
    return 4 * np.sum(blocks, axis=0) if blocks else None
