"""Integrable singularities at a bound of the range, which rounding keeps quadrature nodes from resolving."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fitkit.graph import Expression, Observable, convert_to_expression
from fitkit.graph.expression import sort_nodes_topologically
from fitkit.graph.functions import maximum, stop_gradient, where
from fitkit.graph.logarithms import build_stable_log
from fitkit.pdfs.integration.substitution import substitute_expression

_RELATIVE_WIDTH, _MIN_POWER, _POWER_TOLERANCE = 3e-8, -0.999, 0.2
#: The distance from 0 at which a pole's power is measured, and the limit that keeps u^m from underflowing.
_MIN_DISTANCE, _MAX_POLE_EXPONENT = 1e-45, 10
_UNARY_FACTORS = ("divide", "power", "sqrt", "absolute", "negative")


class _Pole(NamedTuple):
    """Within the signed distance `width` of `bound`, the integrand is value · (distance / width)^power."""

    bound: float
    width: float
    value: Expression
    power: Expression


def regularise_poles(integrand: Expression, x: Observable) -> Expression:
    """Replace `integrand` by its mean within a distance `width` of each bound of `x` that may be a pole."""
    result = integrand
    for bound, width, value, power in _find_poles(integrand, x):
        mean = value * where(power > _MIN_POWER, 1 / (1 + power), math.inf, smooth=True)
        result = where(x < bound + width if width > 0 else x > bound + width, mean, result)
    return result


def map_integration_bound(integrand: Expression, x: Observable, point: Expression) -> Expression:
    """Return the point up to which the regularised `integrand` has the original's integral up to `point`."""
    for bound, width, _, power in _find_poles(integrand, x):
        fraction = (point - bound) / width
        point = where(
            (fraction > 0) & (fraction < 1), bound + width * fraction ** (1 + power), point, smooth=True
        )
    return point


def _find_poles(integrand: Expression, x: Observable) -> Iterator[_Pole]:
    """Fit a power law at each bound that may be a pole, through the values at `width` and `2 * width`."""
    for bound, sign in ((x.low, 1), (x.high, -1)):
        # If bound is 0, distances from it have full floating-point precision.
        if bound == 0 or math.isinf(bound) or not _can_have_pole(integrand, x, bound):
            continue
        span = x.high - x.low if math.isfinite(x.high - x.low) else 1e-3 * abs(bound)
        width = sign * 2.0 ** round(math.log2(_RELATIVE_WIDTH * math.sqrt(abs(bound) * span)))
        inner, outer, far = (
            substitute_expression(integrand, {x: convert_to_expression(bound + k * width)})
            for k in (1, 2, 256)
        )
        power = build_stable_log(outer / inner) / math.log(2)
        # A zero or a boundary in another observable can lie between the points, and be misdetected as a pole.
        far_power = build_stable_log(far / inner) / math.log(256)
        yield _Pole(
            bound, width, inner, where(abs(power - far_power) < _POWER_TOLERANCE, power, 0, smooth=True)
        )


def build_pole_exponent(integrand: Expression, x: Observable) -> Expression | None:
    """Return the m for which x = u^m removes a pole x^(1/m - 1) at x.low = 0, or None if there is no pole."""
    if x.low != 0 or not _can_have_pole(integrand, x, 0.0):
        return None
    inner, outer = (
        substitute_expression(integrand, {x: convert_to_expression(k * _MIN_DISTANCE)}) for k in (1, 2)
    )
    power = build_stable_log(outer / inner) / math.log(2)
    return stop_gradient(where(power < 0, 1 / maximum(1 + power, 1 / _MAX_POLE_EXPONENT), 1))


def _can_have_pole(integrand: Expression, x: Observable, bound: float) -> bool:
    """Return whether a logarithm, or a power other than ±0.5, has an operand that vanishes at `bound`."""
    divisors = [n.args[1] for n in sort_nodes_topologically([integrand]) if n.op == "divide"]
    divisor_factors = set(sort_nodes_topologically(divisors, operands=_get_factors))
    for node in sort_nodes_topologically([integrand]):
        is_root = node.op == "power" and node.args[1].op == "constant" and abs(node.args[1].payload) == 0.5
        is_zero = node.op == "power" and node.args[1].op == "constant" and node.args[1].payload > 0
        if node.op in ("power", "log", "log1p") and not is_root and (not is_zero or node in divisor_factors):
            base = 1 + node.args[0] if node.op == "log1p" else node.args[0]
            variables = {
                leaf for leaf in sort_nodes_topologically([base]) if not leaf.args and leaf.op != "constant"
            }
            if variables == {x} and abs(base.evaluate(bound)) < 1e-15:
                return True
    return False


def _get_factors(node: Expression) -> tuple[Expression, ...]:
    return node.args if node.op == "multiply" else node.args[:1] if node.op in _UNARY_FACTORS else ()
