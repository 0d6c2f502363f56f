"""Closed-form integrals that several shapes share, in forms that avoid cancellation and underflow."""

import math

from fitkit.graph import Argument, Expression, convert_to_expression
from fitkit.graph.expression import apply
from fitkit.graph.functions import arctan2, clip, exp, exprel, minimum, stop_gradient, where


def integrate_gaussian(low: Expression, high: Expression) -> Expression:
    """Return ∫ exp(-t²/2) dt, computed relative to the integrand's maximum between `low` and `high`.

    The derivatives are set to the integrand at the bounds, which is much cheaper than differentiating erfcx.
    """
    log_scale = minimum(0.5 * clip(0, low, high) ** 2, 1e300)
    at_low, at_high = (exp(stop_gradient(log_scale) - 0.5 * bound**2) for bound in (low, high))
    tail_low, tail_high = (
        height * apply("erfcx_positive", math.sqrt(0.5) * abs(bound))
        for height, bound in ((at_low, low), (at_high, high))
    )
    is_one_sided = (low > 0) | (high < 0)
    tails = where(is_one_sided, abs(tail_low - tail_high), 2 - tail_low - tail_high, smooth=True)
    # In a narrow interval, as for a very large sigma, the tails cancel; the corrected trapezoid is exact.
    width = high - low
    trapezoid = width * (0.5 * (at_low + at_high) + width * (high * at_high - low * at_low) * (1 / 12))
    area = where(width * (1 + abs(low)) < 1e-3, trapezoid, math.sqrt(math.pi / 2) * tails, smooth=True)
    area = apply("known_slope", apply("known_slope", stop_gradient(area), high, at_high), low, -at_low)
    return area * exp(stop_gradient(-log_scale))


def integrate_exponential(slope: Argument, low: Expression, high: Expression) -> Expression:
    """Return ∫ exp(slope·x) dx, relative to the bound with the larger integrand; smooth at slope = 0."""
    slope = convert_to_expression(slope)
    is_rising, width = slope > 0, high - low
    peak_bound, decay = where(is_rising, high, low, smooth=True), where(is_rising, -slope, slope, smooth=True)
    return exp(slope * peak_bound) * (width * exprel(decay * width))


def integrate_cauchy(low: Expression, high: Expression, half_width: Argument) -> Expression:
    """Return ∫ h / (t² + h²) dt for h = `half_width`, as one arctan2 instead of a difference of two."""
    return arctan2(half_width * (high - low), half_width * half_width + low * high)
