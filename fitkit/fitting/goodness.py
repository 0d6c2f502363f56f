"""The chi-square goodness of fit."""

import math

import attrs
import numpy as np

from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.gamma_tails import compute_chi2_log_tail
from fitkit.fitting.problem import Problem
from fitkit.graph import Array
lazy from fitkit.fitting.joint_residuals import compute_term_residuals


@attrs.frozen(eq=False, repr=False)
class GoodnessOfFit:
    """The chi-square or deviance of a fit, as returned by `FitResult.goodness_of_fit`.

    The statistic is Σ r² over the normalised residuals r of all terms, constraints included.

    Parameters
    ----------
    statistic : float
        The chi-square or deviance.
    ndf : int
        The number of bins, points and constraints, minus the number of free parameters.
    p_value : float or None
        P(χ²(ndf) > statistic). None without degrees of freedom or errors, or with a robust loss.
    residuals : ndarray
        Data minus model in standard deviations, term by term, decorrelated where the data are correlated.

    Examples
    --------
    >>> import fitkit as fk
    >>> fk.fit(fk.Parameter("a"), fk.Points([0, 1, 2], [2, 3, 4], error=1)).goodness_of_fit()
    chi2 / ndf = 2 / 2, p = 0.368
    """

    statistic: float
    ndf: int
    p_value: float | None
    residuals: Array

    def __repr__(self) -> str:
        p_value = "no p-value" if self.p_value is None else f"p = {self.p_value:.3g}"
        return f"chi2 / ndf = {self.statistic:.6g} / {self.ndf}, {p_value}"


def compute_goodness_of_fit(problem: Problem) -> GoodnessOfFit:
    """Evaluate the statistic at `problem.start`. A term without `measurements` counts its residuals."""
    terms, parts = problem.terms, compute_term_residuals(problem)
    counts = (len(r) if t.measurements is None else t.measurements for t, r in zip(terms, parts, strict=True))
    residuals, ndf = set_read_only(np.concatenate(parts)), sum(counts) - len(problem.free)
    statistic = float(residuals @ residuals)
    is_testable = ndf > 0 and all(traits.follows_chi_square for traits in problem.traits)
    p_value = math.exp(compute_chi2_log_tail(statistic, ndf)) if is_testable else None
    return GoodnessOfFit(statistic, ndf, p_value, residuals)
