"""Akaike's and the Bayesian information criterion, for costs that are -2 ln L."""

import math

from fitkit.costs import CostFunction
from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.costs.protocols import LeastSquaresTerm
from fitkit.errors import FitError
from fitkit.fitting.problem import Problem


def compute_likelihood_cost(problem: Problem, caller_name: str) -> float:
    """Return -2 ln L at `problem.start`, up to a constant that depends only on the data.

    The likelihood of n points without errors is also maximised over their variance, to n ln(RSS / n).
    """
    total = 0.0
    for term in problem.terms:
        if isinstance(term, BinnedCost) and term.variance == "pearson":
            raise FitError(
                f'{caller_name} needs a likelihood, but a chi-square with variance="pearson" is not one. '
                "Omit variance=."
            )
        if isinstance(term, LeastSquaresTerm) and term.loss:
            raise FitError(
                f"{caller_name} needs a likelihood, but loss={term.loss!r} is not one. Omit loss=."
            )
        cost = problem.replace_terms([term]).compute_cost(problem.start)
        if (std := problem.residual_stds.get(term)) is not None:
            row_count = term.traits.row_count or 0
            cost = row_count * math.log(cost * std**2 / row_count) if cost > 0 else -math.inf
        total += cost
    return total


def count_observations(problem: Problem) -> float:
    """Return the sample size of the BIC: events, binned or not, and points and constraints."""
    total = sum(map(_count_term_observations, problem.terms))
    if total < 1:
        raise FitError(
            f"bic needs at least 1 event, point or constraint, but the fit has {total:g}. Use aic."
        )
    return total


def _count_term_observations(term: CostFunction) -> float:
    if isinstance(term, BinnedCost):
        return float(term.contents.counts.sum())
    count = term.traits.row_count if term.measurements is None else term.measurements
    if count is None:
        raise FitError(
            f"bic needs the number n of observations, which {term!r:.60} does not state. "
            "Compute result.minimum + len(result.free) * log(n)."
        )
    return count
