"""The tails of the gamma distribution, for the p-values of chi-squares and of counts.

They are logarithms, which stay finite where SciPy's functions underflow. The import of those would also take
ten times as long as a small fit. The relative error is below 1e-10, apart from the effect of rounding x.
"""

import itertools
import math

from fitkit.graph.operations import get_operation

_TOLERANCE, _MIN_STIRLING_ORDER = 1e-16, 3000
#: Below this |x - a| / a, the series and the continued fraction would need of the order of √a terms.
_MAX_UNIFORM_EXCESS = 0.02


def compute_gamma_log_tails(a: float, x: float) -> tuple[float, float]:
    """Compute ln P(a, x) and ln Q(a, x), the regularised incomplete gamma functions, for `a` > 0."""
    if math.isnan(a + x):
        return math.nan, math.nan
    if x <= 0 or a == math.inf:
        return -math.inf, 0.0
    if x == math.inf:
        return 0.0, -math.inf
    if a >= _MIN_STIRLING_ORDER and abs(x - a) < _MAX_UNIFORM_EXCESS * a:
        is_lower, log_tail = x < a, _evaluate_uniform_expansion(a, x)
    else:
        is_lower = x < a + 1
        factor = _sum_lower_series(a, x) if is_lower else _evaluate_upper_fraction(a, x)
        log_tail = min(_compute_log_prefactor(a, x) + math.log(factor), -_TOLERANCE)
    log_complement = math.log1p(-math.exp(log_tail)) if log_tail < -1 else math.log(-math.expm1(log_tail))
    return (log_tail, log_complement) if is_lower else (log_complement, log_tail)


def compute_chi2_log_tail(statistic: float, ndf: float) -> float:
    """Compute ln P(χ² >= `statistic`)."""
    return compute_gamma_log_tails(ndf / 2, statistic / 2)[1]


def _compute_log_prefactor(a: float, x: float) -> float:
    """Compute ln(xᵃ e⁻ˣ / Γ(a)). For a large `a`, Stirling's series avoids the cancellation near x = a."""
    if a < _MIN_STIRLING_ORDER or abs(excess := (x - a) / a) > 0.5:
        return a * math.log(x) - x - math.lgamma(a)
    return a * (math.log1p(excess) - excess) + 0.5 * math.log(a / math.tau) - 1 / (12 * a)


def _evaluate_uniform_expansion(a: float, x: float) -> float:
    """Compute ln P(a, x) if `x` < `a`, and else ln Q(a, x), by Temme's expansion in η and 1 / a."""
    excess, sign = (x - a) / a, -1 if x < a else 1
    eta = sign * math.sqrt(2 * abs(excess - math.log1p(excess)))
    correction = -1 / 3 + eta / 12 - 2 * eta**2 / 135 + eta**3 / 864 + eta**4 / 2835
    correction += (-1 / 540 - eta / 288 + eta**2 / 378) / a + 25 / 6048 / a / a
    scaled_erfc = get_operation("erfcx").numpy(abs(eta) * math.sqrt(a / 2))
    return math.log(scaled_erfc / 2 + sign * correction / math.sqrt(math.tau * a)) - a * eta**2 / 2


def _sum_lower_series(a: float, x: float) -> float:
    """Sum xⁿ / (a (a + 1) ... (a + n)) over n >= 0."""
    total = term = 1 / a
    for n in itertools.count(1):
        total += (term := term * x / (a + n))
        if term < _TOLERANCE * total:
            break
    return total


def _evaluate_upper_fraction(a: float, x: float) -> float:
    """Evaluate Legendre's continued fraction for Γ(a, x) eˣ / xᵃ, as a series of the changes per term."""
    total = change = ratio = 1 / (x + 1 - a)
    for n in itertools.count(1):
        denominator = x + 2 * n + 1 - a
        numerator = n * (a - n) * ratio
        ratio = 1 / (denominator + numerator)
        total += (change := -change * numerator * ratio)
        if abs(change) <= _TOLERANCE * total:
            break
    return total
