"""Logarithms of tail probabilities, which stay finite where SciPy's functions underflow."""

import math

lazy from scipy.special import betainc, betaln, log_ndtr

from fitkit.estimates.gamma_tails import compute_gamma_log_tails

#: Below this probability, a series in log space replaces SciPy's value.
_UNDERFLOW_THRESHOLD = 1e-200
#: Below this number of standard deviations, `math.erfc` nears underflow.
_MIN_ERFC_ARGUMENT = -35.0


def compute_poisson_logcdf(count: float, mean: float) -> float:
    """Compute ln P(N <= count), continued to the non-integer counts of Asimov data."""
    return compute_gamma_log_tails(count + 1, mean)[1]


def compute_poisson_log_tail(count: float, mean: float) -> float:
    """Compute ln P(N >= count)."""
    return compute_gamma_log_tails(count, mean)[0] if count else 0.0


def compute_f_log_tail(statistic: float, ndf: int, residual_ndf: float) -> float:
    """Compute ln P(ndf · F >= statistic), where F has (ndf, residual_ndf) degrees of freedom."""
    a, b, x = residual_ndf / 2, ndf / 2, residual_ndf / (residual_ndf + statistic)
    if (tail := float(betainc(a, b, x))) > _UNDERFLOW_THRESHOLD:
        return math.log(tail)
    # In the far tail, the hypergeometric series of the incomplete beta function is nearly geometric.
    series = 1 / (1 - x * (a + b) / (a + 1))
    return float(a * math.log(x) + b * math.log1p(-x) - betaln(a, b) + math.log(series / a))


def compute_student_logcdf(t: float, ndf: float) -> float:
    """Compute ln P(T <= t) for Student's distribution, which is the Gaussian for ndf = inf."""
    if math.isinf(ndf) or math.isinf(t):
        if t < _MIN_ERFC_ARGUMENT:
            return float(log_ndtr(t))
        tail = 0.5 * math.erfc(abs(t) / math.sqrt(2))
        return math.log(tail) if t < 0 else math.log1p(-tail)
    log_tail = compute_f_log_tail(t**2, 1, ndf) - math.log(2)
    return log_tail if t < 0 else math.log1p(-math.exp(log_tail))
