"""The result of a hypothesis test: its statistic, p-value and significance."""

import math
lazy import statistics

import attrs
import numpy as np
lazy from scipy.special import ndtri_exp

from fitkit.errors import FitError
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.validation import Mask
from fitkit.graph import Array

#: Statistics within this tolerance are tied. Equal counts give equal statistics up to the fit precision.
TIE_TOLERANCE = 2e-4
_MAX_FAILURE_FRACTION = 0.05
#: If delta_cost < -_MAX_NEGATIVE_DELTA_COST, the unrestricted fit is not at the global minimum.
_MAX_NEGATIVE_DELTA_COST = 0.01
#: Below this logarithm, a p-value nears underflow.
_MIN_LOG_P = -700


@attrs.frozen(eq=False, repr=False)
class Significance:
    """The p-value of the data under a null hypothesis, and the equivalent z = Φ⁻¹(1 - p).

    Attributes
    ----------
    statistic : float
        The observed test statistic. For a likelihood ratio, the increase of the cost under the hypothesis.
    log_p : float
        ln p, which stays finite where p underflows.
    method : {"asymptotic", "exact", "toys"}
        The source of the distribution of the statistic.
    is_bound : bool
        Whether no toy reached `statistic`. p is then an upper bound at 95%, and z a lower bound.
    p_error : float
        The statistical error of a p-value from toys.
    ndf : int or None
        The degrees of freedom of a likelihood-ratio test.
    toy_statistics, toy_weights : ndarray or None
        The statistic of each toy and its weight under the null hypothesis.

    Examples
    --------
    >>> import fitkit as fk
    >>> test = fk.significance(fk.fit(fk.Constraint(fk.Parameter("excess"), 6, 2)), "excess")
    >>> round(test.statistic, 6), round(test.z, 6), round(test.p_value, 5)
    (9.0, 3.0, 0.00135)
    """

    statistic: float
    log_p: float
    method: str
    is_bound: bool = False
    p_error: float = 0.0
    ndf: int | None = None
    toy_statistics: Array | None = None
    toy_weights: Array | None = None

    @classmethod
    def estimate_toy_significance(
        cls, statistic: float, toy_statistics: Array, ndf: int | None = None
    ) -> Significance:
        """Estimate the p-value from equally weighted toys. The statistic of a failed toy is NaN."""
        is_valid = ~np.isnan(toy_statistics)
        validate_failure_fraction(is_valid)
        statistics, count = set_read_only(toy_statistics[is_valid]), int(is_valid.sum())
        fraction = float(np.mean(statistics >= statistic - TIE_TOLERANCE))
        p_value = fraction or -math.expm1(math.log(0.05) / count)
        error, weights = (
            math.sqrt(fraction * (1 - fraction) / count),
            set_read_only(np.full(count, 1 / count)),
        )
        return cls(statistic, math.log(p_value), "toys", not fraction, error, ndf, statistics, weights)

    @property
    def p_value(self) -> float:
        """The probability of a statistic at least as large as the observed one."""
        return math.exp(self.log_p)

    @property
    def log10_p(self) -> float:
        """The base-10 logarithm of the p-value."""
        return self.log_p / math.log(10)

    @property
    def z(self) -> float:
        """The one-sided Gaussian significance in standard deviations; 0 for p >= 0.5."""
        if self.log_p <= _MIN_LOG_P:  # SciPy takes longer to import than most tests, so it comes last.
            return -float(ndtri_exp(self.log_p))
        return -statistics.NormalDist().inv_cdf(self.p_value) if self.p_value < 0.5 else 0.0

    def __repr__(self) -> str:
        p_value = f"10^{self.log10_p:.2f}" if -math.inf < self.log_p <= _MIN_LOG_P else f"{self.p_value:.3g}"
        error = f" ± {self.p_error:.2g}" if self.p_error else ""
        z_relation, p_relation = "><" if self.is_bound else "=="
        return f"z {z_relation} {self.z:.2f}, p {p_relation} {p_value}{error} ({self.method})"


def compute_delta_cost(restricted_cost: float, full_cost: float) -> float:
    """Compute the likelihood-ratio statistic from the minima with and without the null hypothesis."""
    if restricted_cost < full_cost - _MAX_NEGATIVE_DELTA_COST:
        raise FitError(
            f"The cost under the null hypothesis is {full_cost - restricted_cost:.3g} below that of result, "
            "so result is a local minimum or the models are not nested. Fit again from other start values."
        )
    return max(restricted_cost - full_cost, 0.0)


def validate_failure_fraction(is_valid: Mask) -> None:
    if (~is_valid).mean() > _MAX_FAILURE_FRACTION:
        raise FitError(
            f"The fits of {(~is_valid).sum()} of {len(is_valid)} toys failed, more than "
            f"{_MAX_FAILURE_FRACTION:.0%}. Inspect them with fk.toys, and limit or fix diverging parameters."
        )
