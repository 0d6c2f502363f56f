import math

import mpmath
import pytest
from scipy import special

from fitkit.estimates.gamma_tails import compute_gamma_log_tails


@pytest.mark.parametrize("a", [1e-3, 0.5, 1, 1.5, 7, 33.3, 500, 3000, 20_000.5])
@pytest.mark.parametrize("ratio", [1e-200, 1e-5, 0.3, 0.9, 0.981, 0.99, 1, 1.01, 1.019, 1.1, 3, 100])
def test_tails_match_mpmath(a, ratio):
    x = ratio * (a + 1)
    with mpmath.workdps(60):
        log_prefactor = a * mpmath.log(x) - x - mpmath.loggamma(a + 1)
        if ratio <= 1.1:
            lower = mpmath.exp(log_prefactor) * mpmath.hyp1f1(1, a + 1, x, maxterms=10**6)
            expected = mpmath.log(lower), mpmath.log1p(-lower)
        else:
            upper = mpmath.gammainc(a, x, regularized=True)
            expected = mpmath.log1p(-upper), mpmath.log(upper)
    assert compute_gamma_log_tails(a, x) == pytest.approx(list(map(float, expected)), rel=1e-10, abs=1e-300)


@pytest.mark.parametrize("pull", [-4, -0.5, 0, 2, 4])
def test_tails_of_large_order_match_scipy(pull):
    a, x = 1e8, 1e8 + pull * 1e4
    expected = math.log(special.gammainc(a, x)), math.log(special.gammaincc(a, x))
    assert compute_gamma_log_tails(a, x) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("a", [1e10, 1e14, 1e17])
@pytest.mark.parametrize("pull", [-100, -6, -1, 0, 0.5, 6, 100])
def test_tails_of_huge_order_match_quadrature(a, pull):
    x, index = a + pull * math.sqrt(a), int(pull >= 0)
    with mpmath.workdps(40):
        order, step = mpmath.mpf(a), (1 if index else -1) * mpmath.sqrt(a) / max(abs(pull), 1)
        log_density = (order - 1) * mpmath.log(x) - x - mpmath.loggamma(order)
        integral = mpmath.quad(
            lambda u: mpmath.exp((order - 1) * mpmath.log1p(u * step / x) - u * step), [0, 3, 10, 50]
        )
        expected = float(log_density + mpmath.log(abs(step) * integral))
    assert compute_gamma_log_tails(a, x)[index] == pytest.approx(expected, rel=1e-15 * math.sqrt(a))


def test_tails_at_ends_of_range():
    assert compute_gamma_log_tails(2, 0) == compute_gamma_log_tails(math.inf, 5) == (-math.inf, 0)
    assert compute_gamma_log_tails(2, math.inf) == (0, -math.inf)
    assert all(map(math.isnan, compute_gamma_log_tails(2, math.nan)))
