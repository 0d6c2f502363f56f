"""Complex formulae, such as amplitudes, as pairs of real ones."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fitkit.errors import InputError
from fitkit.graph.expression import (
    MAX_EXPANDED_POWER,
    ONE,
    ZERO,
    Expression,
    apply,
    convert_to_expression,
    is_complex,
)
from fitkit.graph.functions import (
    arctan2,
    cos,
    cosh,
    exp,
    faddeeva_imag,
    faddeeva_real,
    log,
    sin,
    sinh,
    sqrt,
    where,
)


@attrs.frozen(eq=False, repr=False, slots=False)
class ComplexExpression(NDArrayOperatorsMixin):
    """A formula with a real and an imaginary part. An `Expression` and a complex number give one.

    It supports +, -, *, / and **, NumPy's elementary functions with their branch cuts, and SciPy's error
    functions. `abs`, `np.angle`, `.real` and `.imag` return the real formulae that a PDF or a curve needs.

    >>> import numpy as np, fitkit as fk
    >>> s, phase = fk.Observable("s"), fk.Parameter("phase", np.pi / 2)
    >>> amplitude = 1 / (1 - s - 0.5j) + np.exp(1j * phase)
    >>> (abs(amplitude) ** 2).evaluate([1.0])
    array([9.])
    """

    real: Expression
    imag: Expression

    def evaluate(self, data: Any = None, *, at: Any = None) -> Any:
        """Return a complex scalar, or one complex value per row of `data`; see `Expression.evaluate`."""
        # Adding 0 · (real + imag) makes both parts depend on all observables, so their shapes agree.
        real, imag = (part + 0 * (self.real + self.imag) for part in (self.real, self.imag))
        return real.evaluate(data, at=at) + 1j * imag.evaluate(data, at=at)

    def conjugate(self) -> ComplexExpression:
        return ComplexExpression(self.real, _negate_part(self.imag))

    conj = conjugate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # `total += z` passes out=(total,). Expressions are immutable, so a new object is returned.
        if method != "__call__" or options.get("out", [self])[0] is not self:
            return NotImplemented
        return self.real.__array_ufunc__(ufunc, method, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return self.real.__array_function__(function, types, args, options)

    def __repr__(self) -> str:
        return f"<ComplexExpression ({self.real}) + 1j * ({self.imag})>"


numbers.Complex.register(ComplexExpression)


def dispatch_complex_function(name: str, operands: Sequence[Any]) -> Any:
    """Apply the NumPy function `name` to real or complex scalars and expressions."""
    if name not in _FUNCTIONS:
        raise InputError(
            f"The function {name} cannot take a complex formula, but got {operands!r:.100}. Take abs(z), "
            "z.real or z.imag first, wrap a real-valued calculation in fk.Function, or use one of "
            f"{', '.join(name.lstrip('_') for name in _FUNCTIONS)}."
        )
    return _FUNCTIONS[name](*map(_create_complex_expression, operands))


def _create_complex_expression(value: Any) -> ComplexExpression:
    parts = (value.real, value.imag) if is_complex(value) else (value, 0)
    return ComplexExpression(*map(convert_to_expression, parts))


def _negate_part(part: Expression) -> Expression:
    return ZERO if part is ZERO else -part


def _multiply_parts(a: Expression, b: Expression) -> Expression:
    """Return a · b, or ZERO if either is ZERO, so that a real factor costs two products instead of four."""
    return ZERO if a is ZERO or b is ZERO else a * b


def _compute_squared_modulus(z: ComplexExpression) -> Expression:
    return _multiply_parts(z.real, z.real) + _multiply_parts(z.imag, z.imag)


def _multiply_complex_operands(a: ComplexExpression, b: ComplexExpression) -> ComplexExpression:
    real = _multiply_parts(a.real, b.real) - _multiply_parts(a.imag, b.imag)
    return ComplexExpression(real, _multiply_parts(a.real, b.imag) + _multiply_parts(a.imag, b.real))


def _compute_reciprocal(z: ComplexExpression) -> ComplexExpression:
    return _multiply_complex_operands(
        z.conjugate(), _create_complex_expression(1 / _compute_squared_modulus(z))
    )


def _compute_complex_exp(z: ComplexExpression) -> ComplexExpression:
    return _multiply_complex_operands(
        _create_complex_expression(exp(z.real)), ComplexExpression(cos(z.imag), sin(z.imag))
    )


def _compute_complex_log(z: ComplexExpression) -> ComplexExpression:
    return ComplexExpression(0.5 * log(_compute_squared_modulus(z)), arctan2(z.imag, z.real))


def _compute_complex_sqrt(z: ComplexExpression) -> ComplexExpression:
    """Compute the larger part from a sum and the smaller from a quotient, to avoid cancellation."""
    larger = sqrt(0.5 * (sqrt(_compute_squared_modulus(z)) + abs(z.real)))
    smaller = ZERO if z.imag is ZERO else where(larger == 0, 0, 0.5 * z.imag / larger)
    sign, is_right_half_plane = where(z.imag < 0, -1, 1), z.real >= 0
    return ComplexExpression(
        where(is_right_half_plane, larger, sign * smaller), where(is_right_half_plane, smaller, sign * larger)
    )


def _compute_complex_power(base: ComplexExpression, exponent: ComplexExpression) -> ComplexExpression:
    n = exponent.real.payload if exponent.real.op == "constant" and exponent.imag is ZERO else np.inf
    if n == 0.5:
        return _compute_complex_sqrt(base)
    if not (abs(n) <= MAX_EXPANDED_POWER and n.is_integer()):
        return _compute_complex_exp(_multiply_complex_operands(exponent, _compute_complex_log(base)))
    product = functools.reduce(
        _multiply_complex_operands, [base] * int(abs(n)), _create_complex_expression(ONE)
    )
    return product if n >= 0 else _compute_reciprocal(product)


def _extend_sinusoid(value: Expression, derivative: Expression, y: Expression) -> ComplexExpression:
    """Return the sine or cosine at x + iy, from its `value` and `derivative` at x."""
    return ComplexExpression(value * cosh(y), _multiply_parts(derivative, sinh(y)))


def _select_complex_value(
    condition: Expression, a: Any, b: Any, *, smooth: bool = False
) -> ComplexExpression:
    return ComplexExpression(
        *(where(condition, x, y, smooth=smooth) for x, y in [(a.real, b.real), (a.imag, b.imag)])
    )


def _multiply_by_i(z: ComplexExpression) -> ComplexExpression:
    """Return i z."""
    return ComplexExpression(_negate_part(z.imag), z.real)


def _compute_complex_tanh(z: ComplexExpression) -> ComplexExpression:
    """Return (sinh 2x + i sin 2y) / (cosh 2x + cos 2y), scaled by exp(-2|x|) so that nothing overflows."""
    sign = where(z.real < 0, -1, 1, smooth=True)
    decay, difference = exp(-2 * sign * z.real), apply("expm1", -2 * sign * z.real)
    denominator = difference * difference + 4 * decay * cos(z.imag) ** 2
    return ComplexExpression(
        -sign * difference * (1 + decay) / denominator, 2 * decay * sin(2 * z.imag) / denominator
    )


def _compute_reflected_faddeeva(z: ComplexExpression) -> ComplexExpression:
    """Return w(z) for Im z >= 0, and w(-z) otherwise."""
    z = _select_complex_value(z.imag < 0, -z, z, smooth=True)
    return ComplexExpression(faddeeva_real(z.real, z.imag), faddeeva_imag(z.real, z.imag))


def _compute_gaussian(z: ComplexExpression) -> ComplexExpression:
    """Return exp(-z²), without cancellation in the real part of the exponent."""
    return _compute_complex_exp(
        ComplexExpression((z.imag - z.real) * (z.imag + z.real), -2 * _multiply_parts(z.real, z.imag))
    )


def _compute_complex_faddeeva(z: ComplexExpression) -> ComplexExpression:
    reflected = _compute_reflected_faddeeva(z)
    return _select_complex_value(z.imag < 0, 2 * _compute_gaussian(z) - reflected, reflected, smooth=True)


def _compute_complex_erfc(z: ComplexExpression) -> ComplexExpression:
    tail = _compute_gaussian(z) * _compute_reflected_faddeeva(_multiply_by_i(z))
    return _select_complex_value(z.real < 0, 2 - tail, tail, smooth=True)


def _compute_complex_erf(z: ComplexExpression) -> ComplexExpression:
    """Use the Taylor series near 0, where 1 - erfc(z) cancels."""
    series, square = _create_complex_expression(ZERO), z * z
    for k in reversed(range(7)):
        series = series * square + 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))
    return _select_complex_value(
        _compute_squared_modulus(z) < 0.01, z * series, 1 - _compute_complex_erfc(z), smooth=True
    )


def _compute_complex_erfi(z: ComplexExpression) -> ComplexExpression:
    return _multiply_by_i(_compute_complex_erf(_multiply_by_i(-z)))


def _compute_complex_dawson(z: ComplexExpression) -> ComplexExpression:
    """Return (√π / 2) exp(-z²) erfi(z), from w(z) away from 0 so that erfi cannot overflow."""
    gaussian = _compute_gaussian(z)
    far = where(z.imag < 0, -1, 1, smooth=True) * _multiply_by_i(gaussian - _compute_reflected_faddeeva(z))
    near = gaussian * _compute_complex_erfi(z)
    selected = _select_complex_value(_compute_squared_modulus(z) < 0.01, near, far, smooth=True)
    return 0.5 * math.sqrt(math.pi) * selected  # type: ignore[no-any-return]


def _compute_complex_lambertw(
    z: ComplexExpression, branch: ComplexExpression, _: ComplexExpression
) -> ComplexExpression:
    return ComplexExpression(
        *(apply(f"lambertw_{part}", branch.real, z.real, z.imag) for part in ("real", "imag"))
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: ComplexExpression(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: ComplexExpression(a.real - b.real, a.imag - b.imag),
    "multiply": _multiply_complex_operands,
    "divide": lambda a, b: _multiply_complex_operands(a, _compute_reciprocal(b)),
    "power": _compute_complex_power,
    "square": lambda z: _multiply_complex_operands(z, z),
    "negative": lambda z: ComplexExpression(_negate_part(z.real), _negate_part(z.imag)),
    "positive": lambda z: z,
    "conjugate": ComplexExpression.conjugate,
    "absolute": lambda z: sqrt(_compute_squared_modulus(z)),
    "angle": lambda z: arctan2(z.imag, z.real),
    "exp": _compute_complex_exp,
    "log": _compute_complex_log,
    "sqrt": _compute_complex_sqrt,
    "sin": lambda z: _extend_sinusoid(sin(z.real), cos(z.real), z.imag),
    "cos": lambda z: _extend_sinusoid(cos(z.real), -sin(z.real), z.imag),
    "tan": lambda z: _multiply_by_i(_compute_complex_tanh(_multiply_by_i(-z))),
    "sinh": lambda z: ComplexExpression(sinh(z.real) * cos(z.imag), cosh(z.real) * sin(z.imag)),
    "cosh": lambda z: ComplexExpression(cosh(z.real) * cos(z.imag), sinh(z.real) * sin(z.imag)),
    "tanh": _compute_complex_tanh,
    "reciprocal": _compute_reciprocal,
    "log10": lambda z: _compute_complex_log(z) * (1 / math.log(10)),
    "wofz": _compute_complex_faddeeva,
    "erf": _compute_complex_erf,
    "erfc": _compute_complex_erfc,
    "erfcx": lambda z: _compute_complex_faddeeva(_multiply_by_i(z)),
    "erfi": _compute_complex_erfi,
    "dawsn": _compute_complex_dawson,
    "_lambertw": _compute_complex_lambertw,
    "where": lambda condition, a, b: _select_complex_value(condition.real, a, b),
}
