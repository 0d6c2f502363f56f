"""Detection of weighted histograms that were fitted as expected counts, because they have no variances."""

from fitkit.costs.binned.likelihood import BinnedCost
from fitkit.data.sampling_noise import VARIANCE_ADVICE, has_sampling_noise
from fitkit.fitting.problem import Problem
from fitkit.graph import Array


def diagnose_missing_variances(problem: Problem, x: Array) -> str:
    """Return a failure reason if contents that are not counts fluctuate about the model at `x`."""
    for term in problem.terms:
        if isinstance(term, BinnedCost) and term.data.has_assumed_variances:
            at = dict(zip(term.own_parameters, problem.get_term_values(term, x).tolist(), strict=True))
            if has_sampling_noise(term.data.values(), term.expected_counts(at=at)):
                return (
                    f"The contents of {term.data} fluctuate like sums of weights, but it has no variances, "
                    f"so the errors are unknown. {VARIANCE_ADVICE}"
                )
    return ""
