"""The interpolation codes: a response as a function of α, from its values at α = -1, 0 and +1."""

from collections.abc import Callable

import numpy as np

from fitkit.graph import Argument, Array, Expression, convert_to_expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import build_polynomial, exp, log, stop_gradient, where
from fitkit.graph.tables import Column

#: (α, down, up) -> (ln |factor|, whether the factor is negative), with one row of α per array element.
type NormInterpolation = Callable[[Expression, Array, Array], tuple[Expression, Argument]]

#: Replaces a factor of exactly 0, whose logarithm has no derivative.
_ZERO_FACTOR = 1e-10
#: Maps the value - 1, slope and curvature at α = +1, then at -1, to the coefficients of α, α², ..., α⁶.
_SEXTIC_MATRIX = np.array(
    [
        [15, -7, 1, -15, -7, -1],
        [24, -9, 1, 24, 9, 1],
        [-10, 10, -2, 10, 10, 2],
        [-24, 14, -2, -24, -14, -2],
        [3, -3, 1, -3, -3, -1],
        [8, -5, 1, 8, 5, 1],
    ]
) / 16  # fmt: skip
#: α, α², ..., α⁶ at the points where the sign of the sextic is tested.
_PROBE_POWERS = np.vander(np.linspace(-1, 1, 33), 7, increasing=True)[:, 1:]


def _build_linear_even_part(alpha: Expression) -> Expression:
    return abs(alpha)


def _build_quadratic_even_part(alpha: Expression) -> Expression:
    magnitude = where(alpha < 0, -alpha, alpha, smooth=True)
    return where(magnitude > 1, 2 * magnitude - 1, alpha * alpha, smooth=True)


def build_smooth_magnitude(alpha: Expression) -> Expression:
    """Build the sextic that joins |α| at ±1 with two continuous derivatives."""
    magnitude = where(alpha < 0, -alpha, alpha, smooth=True)
    sextic = build_polynomial([0, 0, 15 / 8, 0, -10 / 8, 0, 3 / 8], alpha)
    return where(magnitude > 1, magnitude, sextic, smooth=True)


#: The even function p of each code for shifts: shift = α (up - down) / 2 + p(α) (up + down - 2 nominal) / 2.
SHIFT_INTERPOLATIONS: frozendict[str, Callable[[Expression], Expression]] = frozendict(
    code4p=build_smooth_magnitude, code0=_build_linear_even_part, code2=_build_quadratic_even_part
)
#: The codes whose derivative is discontinuous at α = 0, or where a bin is clipped.
NONSMOOTH_INTERPOLATIONS = frozenset(["code0", "code1", "shape"])


def _create_coefficient(alpha: Expression, values: Array) -> Argument:
    """Return a column with one of `values` per row of `alpha`, or the number for a scalar `alpha`."""
    return Column("coefficient", next(iter(alpha.axes)), values) if alpha.axes else float(values)


def _build_shift(alpha: Expression, even_part: Expression, down: Array, up: Array) -> Expression:
    odd, even = _create_coefficient(alpha, (up - down) / 2), _create_coefficient(alpha, (up + down) / 2)
    return alpha * odd + even_part * even


def _define_additive_code(code: str) -> NormInterpolation:
    def interpolate_factor(alpha: Expression, down: Array, up: Array) -> tuple[Expression, Argument]:
        factor = 1 + _build_shift(alpha, SHIFT_INTERPOLATIONS[code](alpha), down - 1, up - 1)
        return log(abs(factor + stop_gradient(where(factor == 0, _ZERO_FACTOR, 0)))), factor < 0

    return interpolate_factor


def _interpolate_exponentially(alpha: Expression, down: Array, up: Array) -> tuple[Expression, Argument]:
    return _build_shift(alpha, abs(alpha), np.log(down), np.log(up)), ZERO


def _interpolate_log_normally(alpha: Expression, down: Array, up: Array) -> tuple[Expression, Argument]:
    return _build_shift(alpha, build_smooth_magnitude(2 * alpha) / 2, np.log(down), np.log(up)), ZERO


def _interpolate_sextically(alpha: Expression, down: Array, up: Array) -> tuple[Expression, Argument]:
    log_down, log_up = np.log(down), np.log(up)
    conditions = [up - 1, up * log_up, up * log_up**2, down - 1, -down * log_down, down * log_down**2]
    polynomial = ZERO
    for coefficients in (table := _SEXTIC_MATRIX @ np.array(conditions))[::-1]:
        polynomial = (polynomial + _create_coefficient(alpha, coefficients)) * alpha
    factor, is_inside = polynomial + 1, alpha * alpha < 1
    slopes = _create_coefficient(alpha, -log_down), _create_coefficient(alpha, log_up)
    slope = where(alpha < 0, *slopes, smooth=True)
    # The margin exceeds the error of the linear interpolation between the probes.
    if (1 + _PROBE_POWERS @ table > 0.02 * np.abs(table).sum(axis=0)).all():
        return where(is_inside, log(factor), alpha * slope, smooth=True), ZERO
    # The sextic is negative near 0 if `down` or `up` is above about 40.
    magnitude = where(factor < 0, -factor, factor, smooth=True)
    return where(is_inside, log(magnitude), alpha * slope, smooth=True), is_inside & (factor < 0)


NORM_INTERPOLATIONS: frozendict[str, NormInterpolation] = frozendict(
    code4=_interpolate_sextically,
    code0=_define_additive_code("code0"),
    code1=_interpolate_exponentially,
    code2=_define_additive_code("code2"),
    lnN=_interpolate_log_normally,
)
#: The codes that take no logarithm of `down` and `up`, which may therefore be 0 or negative.
ADDITIVE_INTERPOLATIONS = frozenset(["code0", "code2"])


def build_norm_response(alpha: Argument, down: float, up: float, interpolation: str) -> Expression:
    """Build the factor of one `NormSys` as a scalar formula."""
    interpolate_factor = NORM_INTERPOLATIONS[interpolation]
    logarithm, is_negative = interpolate_factor(convert_to_expression(alpha), np.array(down), np.array(up))
    return where(is_negative, -1, 1, smooth=True) * exp(logarithm)
