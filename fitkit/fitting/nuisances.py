"""The constrained parameters of a problem."""

import numpy as np

from fitkit.estimates.validation import Mask
from fitkit.fitting.problem import Problem

_MAX_ANALYSED_NUISANCES = 20


def get_constrained_mask(problem: Problem) -> Mask:
    """Return the free parameters that occur in a constraint."""
    mask = np.zeros(len(problem.free), dtype=bool)
    for term in problem.terms:
        if term.is_constraint:
            mask[problem.get_free_indices(term)] = True
    return mask


def is_nuisance_dominated(problem: Problem) -> bool:
    """Return whether the free parameters are many, mostly constrained, and otherwise all have starts.

    The constraints then determine the basin, up to signs, and a graph analysis would cost many fits.
    """
    if len(problem.free) <= _MAX_ANALYSED_NUISANCES:
        return False
    mask = get_constrained_mask(problem)
    has_starts = problem.missing_starts.isdisjoint(problem.free[index] for index in np.flatnonzero(~mask))
    return has_starts and bool(mask.sum() > max(_MAX_ANALYSED_NUISANCES, len(mask) / 2))
