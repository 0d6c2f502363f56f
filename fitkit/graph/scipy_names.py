"""The ufuncs of scipy.special for real operands, as compositions of the table's operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fitkit.graph import functions
from fitkit.graph.complex import ComplexExpression, dispatch_complex_function
from fitkit.graph.expression import ONE, ZERO, Expression, apply
from fitkit.graph.functions import exp, floor, gammaln, log, log1p, propagate_nan, sin, where
from fitkit.graph.logarithms import build_accurate_log, build_accurate_log1p, log_ndtr
from fitkit.graph.special_functions import OUTPUT_OPERATIONS

_MAX_EXPANDED_DEGREE = 200
#: For each family of polynomials, (k, x) -> (a, b) in the recurrence p[k + 1] = a p[k] - b p[k - 1].
_RECURRENCES: dict[str, Callable[[int, Expression], tuple[Expression, float]]] = {
    "eval_legendre": lambda k, x: ((2 * k + 1) / (k + 1) * x, k / (k + 1)),
    "eval_chebyt": lambda k, x: (2 * x if k else x, 1),
    "eval_chebyu": lambda k, x: (2 * x, 1),
    "eval_hermite": lambda k, x: (2 * x, 2 * k),
    "eval_hermitenorm": lambda k, x: (x, k),
    "eval_laguerre": lambda k, x: ((2 * k + 1 - x) / (k + 1), k / (k + 1)),
}


def _expand_polynomial(name: str, degree: Expression, x: Expression) -> Expression | None:
    """Return the orthogonal polynomial, or None unless `degree` is a small constant integer."""
    if degree.op != "constant" or degree.payload not in range(_MAX_EXPANDED_DEGREE + 1):
        return None
    previous, current = ZERO, ONE
    for k in range(int(degree.payload)):
        a, b = _RECURRENCES[name](k, x)
        previous, current = current, a * current - b * previous
    return current if degree.payload else 1 + 0 * x


def _compute_gamma_sign(x: Expression) -> Expression:
    return where((x < 0) & (x % 2 > 1), -1, 1)


def _split_rgamma(x: Expression) -> tuple[Expression, Expression]:
    """Return (factor, exponent) of 1 / Γ(x). The reflection formula keeps both finite at the poles of Γ."""
    nearest = functions.stop_gradient(floor(x + 0.5))
    sine = (1 - 2 * functions.stop_gradient(nearest % 2)) * sin(math.pi * (x - nearest))
    select = functools.partial(where, x < 0.5, smooth=True)
    return select(sine / math.pi, 1), select(1, -1) * gammaln(select(1 - x, x))


def _compute_rgamma(x: Expression) -> Expression:
    factor, exponent = _split_rgamma(x)
    return factor * exp(exponent)


def _compute_betaln(a: Expression, b: Expression) -> Expression:
    """Return ln |B(a, b)|. For a large argument, Stirling's series avoids the difference of two ln Γ."""
    small, large, total = where(a < b, a, b, smooth=True), where(a < b, b, a, smooth=True), a + b
    series = (1 / large - 1 / total) / 12 - (large**-3 - total**-3) / 360
    asymptotic = small * (1 - log(total)) - (large - 0.5) * log1p(small / large) + series
    is_large = (large > 500) & (total > 500)
    return gammaln(small) + where(is_large, asymptotic, gammaln(large) - gammaln(total), smooth=True)


def _compute_binom(n: Expression, k: Expression) -> Expression:
    (a, log_a), (b, log_b), (c, log_c) = map(_split_rgamma, (k + 1, n - k + 1, n + 1))
    general = where(c == 0, math.nan, a * b / c * exp(log_a + log_b - log_c), smooth=True)
    from_beta = exp(-_compute_betaln(k + 1, n - k + 1)) / (n + 1)
    return where((k >= 0) & (n >= k), from_beta, general, smooth=True)


def _compute_dawsn(x: Expression) -> Expression:
    return 0.5 * math.sqrt(math.pi) * functions.faddeeva_imag(x, 0)


def _compute_boxcox(log_x: Expression, power: Expression) -> Expression:
    return where(
        log_x == -math.inf, where(power > 0, -1 / power, -math.inf), log_x * functions.exprel(power * log_x)
    )


def _compute_rel_entr(x: Expression, y: Expression) -> Expression:
    value = where(x == 0, propagate_nan(y, 0), x * log(x / y))
    return where((x < 0) | (y < 0), math.inf, value)


def _apply_outputs(operations: tuple[str, ...], x: Expression) -> tuple[Expression, ...]:
    return tuple(apply(op, x) for op in operations)


def _dispatch_complex_operands(name: str, *operands: Expression) -> ComplexExpression:
    return dispatch_complex_function(name, operands)  # type: ignore[no-any-return]


#: An entry returns None for operands that it cannot trace. Names that start with "_" are the ufuncs behind
#: SciPy's Python wrappers.
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {
    "ndtr": functions.ndtr,
    "log_ndtr": log_ndtr,
    "erfcinv": lambda x: -math.sqrt(0.5) * apply("ndtri", 0.5 * x),
    "dawsn": _compute_dawsn,
    "erfi": lambda x: exp(x * x) * functions.faddeeva_imag(x, 0),
    "voigt_profile": functions.voigt_profile,
    "expit": functions.expit,
    "log_expit": lambda x: -functions.logaddexp(ZERO, -x),
    "logit": lambda x: build_accurate_log(x) - build_accurate_log1p(-x),
    "exprel": functions.exprel,
    "exp10": lambda x: 10**x,
    "cosm1": lambda x: -2 * sin(0.5 * x) ** 2,
    "xlogy": lambda x, y: where(x == 0, propagate_nan(y, 0), x * build_accurate_log(y)),
    "xlog1py": lambda x, y: where(x == 0, propagate_nan(y, 0), x * build_accurate_log1p(y)),
    "entr": lambda x: -_compute_rel_entr(x, ONE),
    "rel_entr": _compute_rel_entr,
    "boxcox": lambda x, power: _compute_boxcox(log(x), power),
    "boxcox1p": lambda x, power: _compute_boxcox(log1p(x), power),
    "gamma": lambda x: _compute_gamma_sign(x) * exp(gammaln(x)),
    "rgamma": _compute_rgamma,
    "loggamma": lambda x: where(x < 0, math.nan, gammaln(x), smooth=True),
    "psi": lambda x: apply("polygamma", 0, x),
    "betaln": _compute_betaln,
    "binom": _compute_binom,
    "betaincc": lambda a, b, x: apply("betainc", b, a, 1 - x),
    "chdtr": lambda dof, x: apply("gammainc", 0.5 * dof, 0.5 * x),
    "chdtrc": lambda dof, x: apply("gammaincc", 0.5 * dof, 0.5 * x),
    "pdtr": lambda k, mean: apply("gammaincc", floor(k) + 1, mean),
    "pdtrc": lambda k, mean: apply("gammainc", floor(k) + 1, mean),
    "yn": lambda n, x: apply("yv", n, x),
    "kn": lambda n, x: apply("kv", n, x),
    "_zeta": functools.partial(apply, "zeta"),
    "_riemann_zeta": functools.partial(apply, "riemann_zeta"),
    **{name: functools.partial(_dispatch_complex_operands, name) for name in ("wofz", "_lambertw")},
    **{name: functools.partial(_expand_polynomial, name) for name in _RECURRENCES},
    **{name: functools.partial(_apply_outputs, outputs) for name, outputs in OUTPUT_OPERATIONS.items()},
    **{
        op.replace("v", str(order)): functools.partial(apply, op, order)
        for op in ("jv", "yv", "iv", "kv", "ive", "kve")
        for order in (0, 1)
    },
}
