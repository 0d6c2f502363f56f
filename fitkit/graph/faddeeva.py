"""The Faddeeva function w(z) = exp(-z²) erfc(-iz) and its derivatives, for z = x + iy with y >= 0.

The real part keeps its relative accuracy however small it is, since a Voigt profile is proportional to it.
Derivatives follow from w' = -2zw + 2i/√π. That cancels for large |z|, where each has its own series.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fitkit.graph import elementary
from fitkit.graph.elementary import Lanes, compute_bounded_sin

_ASYMPTOTIC_RADIUS, _SERIES_TERMS = 8.0, 16
_STEP, _NODE_COUNT = 0.5, 13  # the error of the trapezoidal rule is exp(-(π / _STEP)²)
_UNDERFLOW = 28.0  # exp(-x²) underflows to zero for larger |x|

type Select = Callable[[Any, Any, Any], Any]


@attrs.frozen(eq=False)
class _Complex:
    """A pair of arrays, or of vectors in generated code."""

    real: Any
    imag: Any

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: _Complex) -> _Complex:
        real = self.real * other.real - self.imag * other.imag
        return _Complex(real, self.real * other.imag + self.imag * other.real)

    def scale_parts(self, factor: Any) -> _Complex:
        return _Complex(self.real * factor, self.imag * factor)

    def mask_parts(self, condition: Any, select: Select) -> _Complex:
        """Set both parts to zero where `condition` is false, even if they are NaN."""
        return _Complex(select(condition, self.real, 0.0), select(condition, self.imag, 0.0))


class _Primitives(NamedTuple):
    """The functions in which arrays and the vectors of generated code differ."""

    select: Select
    floor: Callable[[Any], Any]
    exp: Callable[[Any], Any]
    sin: Callable[[Any], Any]
    cos: Callable[[Any], Any]


_NUMPY = _Primitives(np.where, np.floor, np.exp, np.sin, np.cos)
_LANES = _Primitives(
    lambda condition, if_true, if_false: condition.select(if_true, if_false),
    lambda x: x.intrinsic("floor"),
    elementary.exp,
    compute_bounded_sin,
    lambda x: compute_bounded_sin(x, 1),
)


@np.errstate(all="ignore")
def evaluate_with_numpy(part: str, payload: tuple[int], x: Any, y: Any) -> Any:
    """Evaluate the "real" or "imag" `part` of the derivative of w whose order is `payload[0]`."""
    z = _Complex(np.float64(x), np.float64(y))
    return _compute_derivative(part, *payload, z, _apply_trapezoidal_rule(z, _NUMPY), np.where)[()]


def emit_lowering(part: str, payload: tuple[int], x: Lanes, y: Lanes) -> Any:
    """Emit the same function. All parts and orders at one point share their instructions."""
    z = _Complex(x, y)
    return _compute_derivative(part, *payload, z, _apply_trapezoidal_rule(z, _LANES), _LANES.select)


def _is_asymptotic(x: Any, y: Any) -> Any:
    return x * x + y * y > _ASYMPTOTIC_RADIUS**2


def _compute_derivative(part: str, order: int, z: _Complex, initial: _Complex, select: Select) -> Any:
    """`initial` is w for small |z|, and otherwise the term exp(-z²) that the asymptotic series omits."""
    is_asymptotic = _is_asymptotic(z.real, z.imag)
    current, source = initial, _Complex(0.0, select(is_asymptotic, 0.0, 2 / math.sqrt(math.pi)))
    for n in range(1, order + 1):
        current, source = (z * current).scale_parts(-2) + source, current.scale_parts(-2 * n)
    series = getattr(_sum_asymptotic_series(order, z, select), part)
    return select(z.imag < 0, math.nan, getattr(current, part) + select(is_asymptotic, series, 0.0))


def _sum_asymptotic_series(order: int, z: _Complex, select: Select) -> _Complex:
    # z is scaled by 1 / magnitude, so that |z|² cannot overflow.
    magnitude = abs(z.real) + z.imag
    scale = 1 / magnitude
    unit = _Complex(z.real * scale, -z.imag * scale)
    inverse = unit.scale_parts(scale / (unit.real * unit.real + unit.imag * unit.imag))
    total = _evaluate_real_polynomial(_compute_series_coefficients(order), inverse * inverse)
    for _ in range(order + 1):
        total = total * inverse
    return _Complex(-total.imag, total.real).mask_parts(magnitude < math.inf, select)


@functools.cache
def _compute_series_coefficients(order: int) -> list[float]:
    """Return the coefficients of w = (i/√π) Σ (2k - 1)!! / (2^k z^(2k + 1)), differentiated termwise."""
    terms = (math.gamma(k + 0.5) / math.pi * math.perm(2 * k + order, order) for k in range(_SERIES_TERMS))
    return [(-1) ** order * term for term in terms]


def _evaluate_real_polynomial(coefficients: Sequence[float], u: _Complex) -> _Complex:
    """Evaluate by a real two-term recurrence, at half the cost of complex Horner evaluation."""
    trace, norm = 2 * u.real, u.real * u.real + u.imag * u.imag
    a, b = coefficients[-1], coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        a, b = b + trace * a, coefficient - norm * a
    return _Complex(u.real * a + b, u.imag * a)


def _apply_trapezoidal_rule(z: _Complex, primitives: _Primitives) -> _Complex:
    """Sum w = (i/π) ∫ exp(-t²) / (z - t) dt and add the pole's residue; for large |z|, only the residue.

    Of two grids, half a step apart, the one whose nodes lie further from x is used.
    """
    x, y, (select, floor, exp, sin, cos) = z.real, z.imag, primitives
    half_steps = floor(x * (2 / _STEP) + 0.5)
    is_staggered = half_steps * 0.5 - floor(half_steps * 0.5) < 0.25
    square = _Complex((x - y) * (x + y), 2 * (x * y))
    weights, moments = [], []
    for k in range(_NODE_COUNT):
        a, b = ((k + 0.5) * _STEP) ** 2, (k * _STEP) ** 2
        distance = square.real - select(is_staggered, a, b)
        height = select(is_staggered, math.exp(-a), math.exp(-b) if k else 0.5)
        weights.append(height / (distance * distance + square.imag * square.imag))
        moments.append(weights[-1] * distance)
    weight, moment = sum(weights[1:], weights[0]), sum(moments[1:], moments[0])
    total = (z * _Complex(square.imag * weight, moment)).scale_parts(2 * _STEP / math.pi)

    phase = math.pi * (x * (2 / _STEP) - half_steps)
    damping = exp(y * (-2 * math.pi / _STEP))
    conjugate = _Complex(damping + cos(phase), sin(phase))
    magnitude = 2 * damping * exp(-square.real)
    magnitude = magnitude / (conjugate.real * conjugate.real + conjugate.imag * conjugate.imag)
    rotation = _Complex(cos(square.imag), -sin(square.imag))
    residue = (rotation * conjugate).scale_parts(magnitude)
    residue = residue.mask_parts((y < math.pi / _STEP) & (abs(x) < _UNDERFLOW), select)
    return total.mask_parts(~_is_asymptotic(x, y), select) + residue
