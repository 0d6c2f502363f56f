"""Mathematical functions of expressions, each composed of the operations in the table."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fitkit.errors import InputError
from fitkit.graph.expression import Argument, Expression, apply, convert_to_expression, create_node
from fitkit.graph.python_callbacks import PythonFunction

type _Primitive = Callable[[Argument], Expression]

exp: _Primitive = functools.partial(apply, "exp")
expm1: _Primitive = functools.partial(apply, "expm1")
log: _Primitive = functools.partial(apply, "log")
log1p: _Primitive = functools.partial(apply, "log1p")
sqrt: _Primitive = functools.partial(apply, "sqrt")
sin: _Primitive = functools.partial(apply, "sin")
cos: _Primitive = functools.partial(apply, "cos")
floor: _Primitive = functools.partial(apply, "floor")
stop_gradient: _Primitive = functools.partial(apply, "frozen")
erfc: _Primitive = functools.partial(apply, "erfc")
gammaln: _Primitive = functools.partial(apply, "gammaln")


def where(condition: Argument, a: Argument, b: Argument, *, smooth: bool = False) -> Expression:
    """Select `a` where `condition` is true, else `b`. The inactive branch affects no value or derivative.

    `smooth=True` declares that the branches have equal value and derivative at the boundary, so that
    `has_kinks` ignores the condition.
    """
    condition, a, b = convert_to_expression(condition), convert_to_expression(a), convert_to_expression(b)
    if a is b or condition.op == "constant":
        return a if a is b or condition.payload else b
    return apply("splice" if smooth else "where", condition, a, b)


def propagate_nan(x: Expression, value: Argument) -> Expression:
    """Return `value`, or NaN where `x` is NaN. A comparison alone would discard the NaN."""
    return where(x == x, value, math.nan)


def maximum(a: Argument, b: Argument) -> Expression:
    """Return the larger operand, or `a` if either is NaN."""
    return where(convert_to_expression(a) < b, b, a)


def minimum(a: Argument, b: Argument) -> Expression:
    """Return the smaller operand, or `a` if either is NaN."""
    return where(convert_to_expression(a) > b, b, a)


def clip(x: Argument, low: Argument | None = None, high: Argument | None = None) -> Expression:
    x = convert_to_expression(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def build_polynomial(coefficients: Sequence[float], x: Argument) -> Expression:
    """Return Σ coefficients[k] x^k, for two or more constant coefficients."""
    return apply("polynomial", x, payload=tuple(map(float, coefficients)))


def exprel(x: Expression) -> Expression:
    """Return (exp(x) - 1) / x, with derivatives that are accurate at x = 0."""
    series = build_polynomial([1 / math.factorial(k + 1) for k in range(14)], x)
    return where(abs(x) < 0.25, series, expm1(x) / x, smooth=True)


def arctan2(y: Argument, x: Argument) -> Expression:
    return apply("arctan2", y, x)


def arctan(x: Argument) -> Expression:
    return arctan2(x, 1)


def sinh(x: Expression) -> Expression:
    return 0.5 * (expm1(x) - expm1(-x))


def cosh(x: Expression) -> Expression:
    return 0.5 * (exp(x) + exp(-x))


def tanh(x: Expression) -> Expression:
    sign = where(x < 0, -1, 1, smooth=True)
    decay = expm1(-2 * sign * x)
    return -sign * decay / (2 + decay)


def arcsinh(x: Expression) -> Expression:
    sign = where(x < 0, -1, 1, smooth=True)
    return sign * _select_asymptote(log1p(sign * x + x * x / (1 + sqrt(1 + x * x))), sign * x)


def arccosh(x: Expression) -> Expression:
    return _select_asymptote(log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), x)


def _select_asymptote(value: Expression, x: Expression) -> Expression:
    """Use ln 2x for x > 1e9, where it equals arcsinh and arccosh to rounding and x² could overflow."""
    return where(x > 1e9, log(x) + math.log(2), value, smooth=True)


def hypot(a: Expression, b: Expression) -> Expression:
    """Return √(a² + b²), rescaled so that the squares neither overflow nor underflow."""
    magnitude = stop_gradient(abs(a) + abs(b))
    scale = where(magnitude > 1e100, 2.0**-600, where(magnitude < 1e-100, 2.0**600, 1))
    return sqrt((scale * a) ** 2 + (scale * b) ** 2) / scale


def ndtr(z: Argument) -> Expression:
    """Return the standard normal CDF."""
    return 0.5 * erfc(-math.sqrt(0.5) * z)


def scaled_bessel_k(order: Argument, z: Argument) -> Expression:
    """Return exp(z) K(order, z) for z > 0. Unlike SciPy's `kve`, it compiles and is exact in `order`."""
    return apply("scaled_bessel_k", order, z, payload=(0, 0))


def faddeeva_real(x: Argument, y: Argument) -> Expression:
    """Return Re w(x + iy), where w(z) = exp(-z²) erfc(-iz). It is NaN for y < 0."""
    return apply("faddeeva_real", x, y, payload=(0,))


def faddeeva_imag(x: Argument, y: Argument) -> Expression:
    """Return Im w(x + iy). It is NaN for y < 0."""
    return apply("faddeeva_imag", x, y, payload=(0,))


def voigt_profile(x: Argument, sigma: Argument, gamma: Argument) -> Expression:
    """Return a Cauchy density of half width `gamma`, convolved with a Gaussian. Either width may be 0."""
    x, sigma, gamma = map(convert_to_expression, (x, sigma, gamma))
    scale = math.sqrt(0.5) / sigma
    convolved = scale / math.sqrt(math.pi) * faddeeva_real(scale * x, scale * gamma)
    return where(sigma == 0, gamma / math.pi / (x * x + gamma * gamma), convolved)


def convert_log_base(base: float, natural_log: Expression) -> Expression:
    """Convert to a logarithm to `base` that is exact at the powers of `base`: floor(log10(1000)) is 3."""
    logarithm = natural_log / math.log(base)
    correction = floor(logarithm + 0.5) - logarithm
    return logarithm + stop_gradient(where(abs(correction) < 2.0**-51 * abs(logarithm), correction, 0))


def logaddexp(a: Expression, b: Expression) -> Expression:
    """Return ln(exp(a) + exp(b)) without overflow."""
    larger, smaller = where(a < b, b, a, smooth=True), where(a < b, a, b, smooth=True)
    difference = where(abs(stop_gradient(larger)) == math.inf, -math.inf, smaller - larger)
    return larger + log1p(exp(difference))


def expit(x: Expression) -> Expression:
    """Return 1 / (1 + exp(-x))."""
    return exp(-logaddexp(convert_to_expression(0), -x))


def Function(function: Callable[..., Any], *arguments: Argument) -> Expression:
    """Wrap a Python function that cannot be traced as an expression.

    Its derivatives are finite differences and it is not compiled, so prefer NumPy's functions applied to
    parameters where they suffice.

    Parameters
    ----------
    function : callable
        Receives a 1-D array for each argument that depends on an observable, and a float for each other
        argument, and returns one real number per row. In a curve, it receives all rows in one call and in
        order. In a PDF or an integral, it must treat the rows independently.
    *arguments : float or Expression
        The arguments of `function`; at least one.

    Returns
    -------
    Expression
        The formula `function(*arguments)`.

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> x, gain = fk.Observable("x"), fk.Parameter("gain", 2.0)
    >>> response = fk.Function(lambda x, gain: gain * np.interp(x, [0, 1], [1, 3]), x, gain)
    >>> response.evaluate([0.5])
    array([4.])
    """
    if not callable(function) or not arguments:
        raise InputError(f"Write fk.Function(f, x, a, ...), a callable and its arguments; got {function!r}.")
    callback = PythonFunction(function, getattr(function, "__name__", type(function).__name__))
    return create_node("call", tuple(map(convert_to_expression, arguments)), (callback, ()))
