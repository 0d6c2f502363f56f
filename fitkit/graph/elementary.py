"""Lowerings of the elementary functions to basic vector instructions.

LLVM would scalarise a vector exp or log into one library call per lane, so they are implemented here.
Each is accurate to a few units in the last place, and follows IEEE 754 at 0, infinity and NaN.
"""

import math
from collections.abc import Sequence
from typing import Protocol, Self


class Lanes(Protocol):
    """A vector of doubles or of booleans in generated code."""

    def __add__(self, other: Self | float) -> Self: ...
    def __radd__(self, other: float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __rsub__(self, other: float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __rmul__(self, other: float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __rtruediv__(self, other: float) -> Self: ...
    def __neg__(self) -> Self: ...
    def __abs__(self) -> Self: ...
    def __lt__(self, other: Self | float) -> Self: ...
    def __gt__(self, other: Self | float) -> Self: ...
    def __and__(self, other: Self) -> Self: ...
    def __or__(self, other: Self) -> Self: ...
    def equals(self, other: Self | float) -> Self: ...
    def select(self, if_true: Self | float, if_false: Self | float) -> Self: ...

    def intrinsic(self, name: str, *others: Self | float) -> Self:
        """Call an LLVM intrinsic that maps to one instruction: sqrt, floor, fma or copysign."""

    def bits(self, *steps: tuple[str, int]) -> Self:
        """Apply integer instructions, given as (opcode, constant), to the bit pattern of each double."""

    def fall_back_to_library(self, condition: Self, name: str, operand: Self) -> Self:
        """Replace the lanes where the rare `condition` is true by the C library's `name(operand)`."""


_ROUNDING_BIAS = 1.5 * 2.0**52  # x + _ROUNDING_BIAS holds round(x) in its low mantissa bits
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10
_HALF_PI_PARTS = (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33)
_MAX_REDUCIBLE_ANGLE = 1e14  # for larger |x|, the reduced angle can exceed the Taylor series' range
_BITS_OF_ONE, _BITS_OF_SQRT_HALF, _BITS_OF_2_TO_52 = 0x3FF << 52, 0x3FE6A09E667F3BCD, 0x433 << 52
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# (exp(r) - 1 - r) / r²: mpmath.chebyfit on [-0.35, 0.35] with 10 terms.
_EXPM1 = (
    0.5000000000000001, 0.16666666666666669, 0.04166666666662068, 0.008333333333329796,
    0.0013888888918918907, 0.00019841269864364933, 2.4801518672268355e-05, 2.7557266442353424e-06,
    2.7621324269313687e-07, 2.5101335854788522e-08,
)  # fmt: skip
# (1 + 2x) erfcx(x) in powers of (x - 4) / (x + 4): mpmath.chebyfit on [-1, 1] with 25 terms.
_ERFCX = (
    1.2329951186255526, -0.13962111684056228, 0.015379652102619974, 0.06809705425466839,
    -0.10103906603631811, 0.09373283499911264, -0.06633036581186058, 0.037167515526338006,
    -0.01619773406293477, 0.005031970069102256, -0.0007577732435942576, -0.0001992571524726518,
    0.00015062142608651945, -2.4397731143023292e-05, -1.1221135665965907e-05, 5.70657829924074e-06,
    2.9173425573089733e-07, -8.210647933297337e-07, 7.771943241086912e-08, 1.0631817593818149e-07,
    -2.0725802488181963e-08, -1.2338731403798444e-08, 3.2323973445082033e-09, 9.297625263709659e-10,
    -2.764120233734578e-10,
)  # fmt: skip


def evaluate_polynomial[L: Lanes](coefficients: Sequence[float], x: L) -> L:
    """Return Σ c[k] x^k. Above 7 terms, even and odd powers form two chains that execute in parallel."""
    if len(coefficients) > 7:
        square = x * x
        return _evaluate_horner(coefficients[0::2], square) + x * _evaluate_horner(coefficients[1::2], square)
    return _evaluate_horner(coefficients, x)


def _evaluate_horner[L: Lanes](coefficients: Sequence[float], x: L) -> L:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _compute_small_expm1(r: Lanes) -> Lanes:
    return r + r * r * evaluate_polynomial(_EXPM1, r)


def exp(x: Lanes) -> Lanes:
    # 2^n is applied as two factors, so that overflow and subnormal results need no special case.
    is_negative = x < 0
    bias = is_negative.select(_ROUNDING_BIAS + 1023 + 512, _ROUNDING_BIAS + 1023 - 512)
    x = (x < -750.0).select(-750.0, x)
    x = (x > 710.0).select(710.0, x)
    biased = x * (1 / math.log(2)) + bias
    n = biased - bias
    mantissa = 1 + _compute_small_expm1(x - n * _LN2_HIGH - n * _LN2_LOW)
    return mantissa * (biased.bits(("shl", 52))) * is_negative.select(2.0**-512, 2.0**512)


def expm1(x: Lanes) -> Lanes:
    return (abs(x) < 0.35).select(_compute_small_expm1(x), exp(x) - 1)


def _split_mantissa[L: Lanes](x: L) -> tuple[L, L]:
    """Return (n, m) with x = m 2ⁿ and √½ <= m < √2, for positive finite x."""
    is_subnormal = x < 2.0**-1022
    # This offset makes the exponent change at sqrt(1/2), which centres the mantissa on 1.
    offset = ("add", _BITS_OF_ONE - _BITS_OF_SQRT_HALF)
    scaled = is_subnormal.select(x * 2.0**54, x)
    biased = scaled.bits(offset, ("lshr", 52), ("or", _BITS_OF_2_TO_52))
    n = biased - is_subnormal.select(2.0**52 + 1023 + 54, 2.0**52 + 1023)
    return n, scaled.bits(offset, ("and", 2**52 - 1), ("add", _BITS_OF_SQRT_HALF))


def log[L: Lanes](x: L) -> L:
    n, mantissa = _split_mantissa(x)
    f = mantissa - 1
    s = f / (2 + f)
    square = s * s
    series = square * evaluate_polynomial([2 / (2 * k + 3) for k in range(10)], square)  # 2 artanh(s) / s - 2
    result = n * _LN2_HIGH + (f - s * (f - series) + n * _LN2_LOW)
    special = (x < 0).select(math.nan, x.equals(0).select(-math.inf, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def split_log[L: Lanes](x: L) -> tuple[L, L]:
    """Return (a, m) with ln x = a + ln m. A product of many m neither overflows nor changes sign."""
    n, mantissa = _split_mantissa(x)
    return n * math.log(2), ((x > 0) & (x < math.inf)).select(mantissa, (x < 0).select(math.nan, x))


def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    rounding_error = (x - (rounded - 1)) / rounded
    return log(rounded) + (abs(rounding_error) < 1).select(rounding_error, 0)


def power(base: Lanes, exponent: Lanes) -> Lanes:
    magnitude = (exponent.equals(0) | abs(base).equals(1)).select(1, exp(exponent * log(abs(base))))
    is_integer = exponent.intrinsic("floor").equals(exponent)
    even = is_integer & (exponent * 0.5).intrinsic("floor").equals(exponent * 0.5)
    real_result = (base < 0).select(base.equals(-math.inf).select(magnitude, math.nan), magnitude)
    return even.select(magnitude, is_integer.select(magnitude.intrinsic("copysign", base), real_result))


def sin(x: Lanes) -> Lanes:
    return compute_bounded_sin(x).fall_back_to_library(abs(x) > _MAX_REDUCIBLE_ANGLE, "sin", x)


def cos(x: Lanes) -> Lanes:
    return compute_bounded_sin(x, 1).fall_back_to_library(abs(x) > _MAX_REDUCIBLE_ANGLE, "cos", x)


def compute_bounded_sin(x: Lanes, quarter_turns: int = 0) -> Lanes:
    """Return sin(x + quarter_turns π/2) for |x| <= `_MAX_REDUCIBLE_ANGLE`."""
    # Only the last instructions depend on `quarter_turns`, so the sine and the cosine of x share the others.
    biased = x * (2 / math.pi) + _ROUNDING_BIAS
    n, r = biased - _ROUNDING_BIAS, x
    for part in _HALF_PI_PARTS:
        r = n.intrinsic("fma", -part, r)
    square = r * r
    odd = r + r * square * evaluate_polynomial(
        [-((-1) ** k) / math.factorial(2 * k + 3) for k in range(8)], square
    )
    even = evaluate_polynomial([(-1) ** k / math.factorial(2 * k) for k in range(9)], square)
    # The two lowest bits of `biased` are the quadrant. Each becomes the sign bit of 1.0.
    is_odd_quadrant = biased.bits(("shl", 63), ("or", _BITS_OF_ONE)) < 0
    sign = biased.bits(("add", quarter_turns), ("shl", 62), ("and", -(2**63)), ("or", _BITS_OF_ONE))
    return sign * is_odd_quadrant.select(*((odd, even) if quarter_turns % 2 else (even, odd)))


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = small.equals(large).select(small.equals(0).select(0, 1), small / large)
    is_reduced = ratio > math.tan(math.pi / 8)
    z = is_reduced.select((ratio - 1) / (ratio + 1), ratio)
    angle = z * evaluate_polynomial([(-1) ** k / (2 * k + 1) for k in range(21)], z * z)
    angle = is_reduced.select(math.pi / 4 + angle, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    has_negative_x = x.bits(("and", -(2**63)), ("or", _BITS_OF_ONE)) < 0  # the sign bit, so true for -0.0 too
    return has_negative_x.select(math.pi - angle, angle).intrinsic("copysign", y)


def erfcx_abs(x: Lanes) -> Lanes:
    """Return erfcx(|x|), which needs no exponential."""
    magnitude = abs(x)
    return 0.5 * evaluate_polynomial(_ERFCX, 1 - 8 / (magnitude + 4)) / (0.5 + magnitude)


def _compute_exp_square(x: Lanes, sign: int) -> Lanes:
    """Return exp(sign · x²), corrected for the rounding error of x²."""
    x = (abs(x) > 30).select(30, x)
    head = x.bits(("and", -(2**27)))  # 26 bits, so that its square is exact
    tail = sign * ((x - head) * (x + head))
    return exp(sign * (head * head)) * evaluate_polynomial([1, 1, 1 / 2, 1 / 6], tail)


def erfcx(x: Lanes) -> Lanes:
    reflected = erfcx_abs(x)
    return (x < 0).select(2 * _compute_exp_square(x, 1) - reflected, reflected)


def erfc(x: Lanes) -> Lanes:
    tail = erfcx_abs(x) * _compute_exp_square(x, -1)
    return (x < 0).select(2 - tail, tail)


def erf(x: Lanes) -> Lanes:
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(13)]
    return (abs(x) < 0.5).select(
        x * evaluate_polynomial(series, x * x), (1 - erfc(abs(x))).intrinsic("copysign", x)
    )


def gammaln(x: Lanes) -> Lanes:
    """Return ln |Γ(x)| from Stirling's series. Near its zeros the error is absolute, about 1e-14."""
    is_negative = x < -1e-300  # for |x| <= 1e-300 the result is -ln|x| on both sides of the pole
    z = is_negative.select(1 - x, abs(x))
    small = z < 8
    rising_factorial = z
    for k in range(1, 8):
        rising_factorial = rising_factorial * (z + k)
    z = small.select(z + 8, z)
    inverse = 1 / z
    stirling = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    series = inverse * evaluate_polynomial(stirling, inverse * inverse)
    direct = (z - 0.5) * (log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5) + series
    direct = direct - log(small.select(rising_factorial, 1))
    offset = x - (x + 0.5).intrinsic("floor")
    sine = compute_bounded_sin(math.pi * offset)
    reflected = math.log(math.pi) - log(abs(sine)) - offset.equals(0).select(0, direct)
    return is_negative.select(reflected, (x.equals(1) | x.equals(2)).select(0, direct))
