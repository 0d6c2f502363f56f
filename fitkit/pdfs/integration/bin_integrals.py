"""The integrals of one shape over many intervals, such as bins or the arguments of a cdf.

The full range is subdivided into panels once, with the same scan for narrow features as a normalisation.
Each integral is the sum of the panels that it covers, plus a partial panel at each bound.
"""

import math

import numpy as np

from fitkit.graph import Expression, Observable
from fitkit.graph.functions import exp, floor, maximum, sqrt, stop_gradient, where
from fitkit.graph.logarithms import build_stable_log, split_exponent, stabilise_value
from fitkit.graph.tables import AdaptiveAxis, Axis, Bindings, Column, locate_row, sum_over, take
from fitkit.pdfs.integration.cubature import Cubature, Evaluate
from fitkit.pdfs.integration.endpoint_poles import build_pole_exponent, map_integration_bound
from fitkit.pdfs.integration.gauss_panels import Panels, get_gauss_rule
from fitkit.pdfs.integration.substitution import substitute_expression

type IntegralAndError = tuple[Expression, Expression]

_TOLERANCE, _MIN_PANEL_WIDTH, _MAX_PANELS, _MAX_LEVEL = 1e-6, 1e-8, 20_000, 30
#: The substitution x = u^power needs this power to make a logarithmic pole smooth enough for one Gauss rule.
_MIN_POLE_POWER = 5


class RunningIntegral(AdaptiveAxis):
    """`value` is the integral from `low` to `high`, which lie in the range of `cubature`."""

    def __init__(self, cubature: Cubature, x: Observable, low: Expression, high: Expression) -> None:
        super().__init__(cubature.name)
        self._cubature, self._x, (direction,) = cubature, x, cubature.directions
        self._columns = [Column(name, self) for name in ("panel", "segment", "low", "high")]
        index, segment, panel_low, panel_high = self._columns
        start, end = (
            substitute_expression(b, {direction.segment: segment}) for b in (direction.start, direction.end)
        )
        self._left = start + (end - start) * panel_low
        self._right = where(panel_high < 1, start + (end - start) * panel_high, end)
        # +1 or -1 if the panel's left or right bound is a segment bound, and so may be a pole; otherwise 0.
        self._pole_side = where(panel_low == 0, 1, where(panel_high == 1, -1, 0))
        self._zero_exponent = build_pole_exponent(cubature.integrand, x)
        integrals, errors = self._integrate_interval(self._left, self._right, self._pole_side)
        self._total = sum_over(self, where(self._right > self._left, integrals, 0, smooth=True))
        self._panel_errors = self._scale_error(errors, integrals)

        low, high = (map_integration_bound(cubature.integrand, x, bound) for bound in (low, high))
        first, last = (locate_row(stop_gradient(self._left), stop_gradient(bound)) for bound in (low, high))
        has_tail, is_covered = first < last, (index > first) & (index < last)
        heads = self._integrate_partial_panel(
            first, low, where(has_tail, take(self._right, first), high, smooth=True)
        )
        tails = self._integrate_partial_panel(last, take(self._left, last), high)
        self.value, error = (
            head
            + sum_over(self, where(is_covered, body, 0, smooth=True))
            + where(has_tail, tail, 0, smooth=True)
            for head, body, tail in zip(heads, (integrals, errors), tails, strict=True)
        )
        self.refinement_increment = self._scale_error(error, self.value) > 1

    def _integrate_interval(self, low: Expression, high: Expression, skew: Expression) -> IntegralAndError:
        """Apply one Gauss rule. A `skew` towards +1 or -1 concentrates the nodes at `low` or `high`."""
        nodes = Axis("points of a panel")
        u, weight, null_rule = (Column("rule", nodes, values) for values in get_gauss_rule())
        fraction, slope = u * (1 - skew * (1 - u)), 1 + skew * (2 * u - 1)
        if (exponent := self._zero_exponent) is not None:
            # Near a pole at 0, the nodes are uniform in x^(1 / power), in which the pole is a polynomial.
            ratio, power = stop_gradient(low / high), exponent * (floor(_MIN_POLE_POWER / exponent) + 1)
            is_near, start = (ratio < 0.5) & (exponent > 1), ratio ** (1 / power)
            root = start + (1 - start) * u
            fraction = where(is_near, (root**power - ratio) / (1 - ratio), fraction, smooth=True)
            slope = where(
                is_near, power * root ** (power - 1) * (1 - start) / (1 - ratio), slope, smooth=True
            )
        value = substitute_expression(self._cubature.integrand, {self._x: low + (high - low) * fraction})
        factor, exponent = split_exponent(value)
        # An empty interval still has derivatives by low and high, unless it is at a pole or a zero.
        is_regular = (abs(factor) < math.inf) & (factor != 0) & (abs(exponent) < math.inf)
        term = weight * slope * where((high > low) | is_regular, value, 0, smooth=True)
        error = split_exponent((high - low) * sum_over(nodes, null_rule * term))
        return (high - low) * sum_over(nodes, term), abs(error.factor) * exp(error.exponent)

    def _integrate_partial_panel(
        self, panel: Expression, low: Expression, high: Expression
    ) -> IntegralAndError:
        """Integrate a subinterval of `panel`, in the square root of the distance from a possible pole."""
        side = take(self._pole_side, panel)
        pole = where(side > 0, take(self._left, panel), take(self._right, panel))
        t_low, t_high = sqrt(abs(low - pole)), sqrt(abs(high - pole))
        skew = where((side != 0) & (high > low), (t_high - t_low) / (t_high + t_low), 0)
        return self._integrate_interval(low, high, stop_gradient(skew))

    def _scale_error(self, error: Expression, integral: Expression) -> Expression:
        """Divide the relative error by its tolerance, which grows with ln(total / integral) in far tails."""
        log_ratio = maximum(-build_stable_log(integral / self._total), 0)
        return abs(stabilise_value(error / integral)) / (
            _TOLERANCE * (1 + (log_ratio / 20) ** 2 + (log_ratio / 100) ** 4)
        )

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        """Refine the layout of the total, since small intervals need their own relative accuracy."""
        (panels,) = self._cubature.adapt_layout(evaluate)
        for _ in range(4 * refinement_level):
            needs_split = evaluate([self._panel_errors], self._bind_panels(panels))[0] > 0.1
            needs_split &= panels.high - panels.low > _MIN_PANEL_WIDTH
            if not needs_split.any() or len(needs_split) > _MAX_PANELS:
                break
            panels = panels.split_panels(1 + needs_split)
        if refinement_level > _MAX_LEVEL or len(panels.low) > _MAX_PANELS:
            raise self._cubature.build_convergence_error()
        return self._bind_panels(panels)

    def _bind_panels(self, panels: Panels) -> Bindings:
        arrays = np.arange(len(panels.low)), *panels
        return {column: array.astype(float) for column, array in zip(self._columns, arrays, strict=True)}
