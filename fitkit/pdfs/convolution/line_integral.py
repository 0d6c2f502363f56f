"""Integrals over the real line, for integrands whose features may have any width.

The line is split at the integrand's breakpoints, which depend on the parameters. In each segment the nodes
are uniform in the logarithm of the distance from its bounds, and sparser very close to them. A trapezoidal
rule in that variable converges exponentially, whether a peak is narrow or wide, or a bound has a step.

Next to a narrow peak, the nodes have the derivatives of points that scale with its width. With fixed nodes,
the second derivative by that width would have an error of (quadrature error) / width². A term
that extends beyond the peak would have that error on moving nodes, so each term has its own motion.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fitkit.errors import DomainError
from fitkit.graph import Array, Expression
from fitkit.graph.expression import ZERO
from fitkit.graph.functions import exp, log, maximum, minimum, stop_gradient, where
from fitkit.graph.logarithms import split_exponent
from fitkit.graph.substitution import substitute_nodes
from fitkit.graph.tables import AdaptiveAxis, Axis, Bindings, Column, reduce_max, sum_over
from fitkit.pdfs.convolution.factors import X_TRUE, Region
from fitkit.pdfs.convolution.peak_widths import ConfinedTerm, Peak, collect_shifts
from fitkit.pdfs.integration import Evaluate, substitute_expression
from fitkit.pdfs.integration.moving_steps import MovingSteps
from fitkit.pdfs.integration.segments import merge_segment_bounds

MAX_LEVEL = 10
#: The minimum refinement level of an open range, whose unknown scale may span many orders of magnitude.
_MIN_OPEN_LEVEL = 5
#: The limit on the relative difference from the rule with half the nodes. The true error is about its square.
LINE_TOLERANCE = 1e-3
#: The limit for a single integral with a coarse rule, whose estimate can be small by chance.
_COARSE_RULE_TOLERANCE = 1e-5
#: The limit in tails. The logarithm of the integral needs less, but its second derivatives are variances over
#: the integrand, whose peak the rule must therefore resolve.
_TAIL_TOLERANCE = 0.02
#: The value of -ln(integral) up to which that limit applies. A Gaussian reaches it at 55 standard deviations.
_MAX_RESOLVED_DEPTH = 1500
#: The distance from a peak, in units of its width, within which a segment bound counts as being at the peak.
_PEAK_REACH = 10


class LineIntegrand(NamedTuple):
    """A sum of `terms`, with unsorted symbolic `breakpoints` and sorted `steps`.

    There is at least one of either. The width of `region` scales the two unbounded segments.
    """

    terms: Sequence[ConfinedTerm]
    breakpoints: Sequence[Expression]
    steps: Array | MovingSteps
    region: Region


class ScaledSums(NamedTuple):
    """An integral and its difference from the rule with half the nodes, divided by exp(`log_scale`)."""

    total: Expression
    difference: Expression
    log_scale: Expression

    def build_log_value(self) -> Expression:
        return where(self.total > 0, self.log_scale + log(self.total), -math.inf, smooth=True)

    def build_relative_change(self) -> Expression:
        """Return 0, with the derivatives f'/f and f''/f of the integral f."""
        total = stop_gradient(self.total)
        return where((total > 0) & (total < math.inf), (self.total - total) * (1 / total), 0, smooth=True)

    def build_relative_error(self) -> Expression:
        return where(self.total > 0, abs(self.difference) / self.total, 0)


def rescale_integrand(
    formula: Expression, find_maximum: Callable[[Expression], Expression]
) -> tuple[Expression, Expression]:
    """Return `formula` / exp(log_scale), or 0 where undefined, and log_scale = find_maximum(exponent)."""
    factor, exponent = split_exponent(formula)
    is_regular = (abs(factor) < math.inf) & (factor != 0) & (abs(exponent) < math.inf)
    log_scale = stop_gradient(find_maximum(where(is_regular, exponent, -1e300)))
    return where(is_regular & (exponent - log_scale < 200), factor * exp(exponent - log_scale), 0), log_scale


class LineIntegral:
    """The `sums` of an integral, in which undefined values count as zero.

    The columns in `rule`, along the axis `nodes`, are bound to the arrays of `build_trapezoidal_rule`.
    Binding `segment` to an empty array skips the integral.
    """

    def __init__(self, line: LineIntegrand, nodes: Axis) -> None:
        names = "inside", "rest", "weight", "outside", "weight", "sign", *["node motion"] * 4
        self.rule = [Column(name, nodes) for name in names]
        bounded_node, complement, bounded_weight, open_node, open_weight, sign, *motion = self.rule
        segments, last_index = Axis("segments of the line"), len(line.breakpoints) + len(line.steps)
        self.segment = index = Column("segment", segments, np.arange(last_index + 1))
        low, high = merge_segment_bounds(index, line.steps, line.breakpoints)
        is_first, is_open = index == 0, (index == 0) | (index == last_index)
        start, width = where(is_first, high, low), where(is_open, line.region.width / 8, high - low)

        def build_weighted_term(formula: Expression, peaks: Sequence[Peak]) -> Expression:
            change, is_at_end = _build_width_change(peaks, start, high, width)
            # `change` has the value 0. Only its derivatives move the nodes, and change the weights to match.
            displacement = change * where(is_open, open_node, where(is_at_end, motion[1], motion[0]))
            weight_change = change * where(is_open, open_weight, where(is_at_end, motion[3], motion[2]))
            # Each shift ±X_TRUE + c is interpolated between its values at the bounds of the segment. From a
            # rounded X_TRUE, it would lose all digits inside a peak that is much narrower than |c|.
            start_weight = where(is_open, 1, complement - displacement)
            end_weight = where(is_open, open_node, bounded_node) + displacement
            replacements = {}
            for shift, slope in collect_shifts(formula).items():
                at_start, at_end = (substitute_nodes(shift, {X_TRUE: bound}) for bound in (start, high))
                at_end = where(is_open, slope * where(is_first, -width, width), at_end)
                replacements[shift] = at_start * start_weight + at_end * end_weight
            weight = where(is_open, open_weight, bounded_weight) + weight_change
            return weight * substitute_expression(formula, replacements)

        term, log_scale = rescale_integrand(
            sum(itertools.starmap(build_weighted_term, line.terms), ZERO),
            lambda exponent: reduce_max(segments, where(width > 0, reduce_max(nodes, exponent), -1e300)),
        )
        total, alternating = (sum_over(segments, width * sum_over(nodes, t)) for t in (term, sign * term))
        self.sums = ScaledSums(total, alternating, log_scale)


def _build_width_change(
    peaks: Sequence[Peak], start: Expression, end: Expression, length: Expression
) -> tuple[Expression, Expression]:
    """Return the relative change of the narrowest peak's width at either bound, and whether it is at `end`.

    The change has the value 0. Its derivatives are 0 too unless that peak is much narrower than `length`.
    """
    change, is_at_end, max_reach = ZERO, ZERO, length
    for shift, width in peaks:
        fixed_width = stop_gradient(width)
        reach = _PEAK_REACH * fixed_width
        is_near_start, is_near_end = (abs(substitute_nodes(shift, {X_TRUE: b})) < reach for b in (start, end))
        is_selected = (is_near_start | is_near_end) & (reach < max_reach)
        change = where(is_selected, (width - fixed_width) / fixed_width, change, smooth=True)
        is_at_end = where(is_selected, is_near_end, is_at_end)
        max_reach = where(is_selected, reach, max_reach, smooth=True)
    return change, is_at_end


def build_max_rule_error(limit: Expression, depth: Expression) -> Expression:
    """Return `limit`, relaxed where the integral is exp(-`depth`) with `depth` > `_MAX_RESOLVED_DEPTH`."""
    return limit * (1 + (depth / _MAX_RESOLVED_DEPTH) ** 8)


def get_tail_tolerance(level: int) -> float:
    """Return the `limit` of `build_max_rule_error`, which does not apply to the finest rule."""
    return _TAIL_TOLERANCE if level < MAX_LEVEL else 1e9


@functools.cache
def build_trapezoidal_rule(level: int) -> tuple[Array, ...]:
    """Return nodes t, 1 - t and weights on (0, 1), nodes and weights on (0, ∞), and alternating signs.

    Four more arrays hold the derivatives of t, then those of its weights, by the relative widths of peaks at
    0 and at 1. The motion t (1 - t²)² is a pure scaling near 0, and vanishes at 1.
    """
    step, cutoff = 0.35 / 1.3**level, min(2.5 + 1.5 * level, 18)
    k = np.arange(-(count := int((cutoff + math.log(42 - cutoff)) / step)), count + 1)
    scale = 2 * math.exp(-cutoff)
    ratio, weight = np.exp(k * step + scale * np.sinh(k * step)), step * (1 + scale * np.cosh(k * step))
    complement, weight = 1 / (1 + ratio), weight * ratio
    node, bounded_weight = ratio * complement, weight * complement**2
    envelope = complement * (1 + node)
    motion, stretch = node * envelope**2, bounded_weight * envelope * (1 - 5 * node**2)
    rule = node, complement, bounded_weight, ratio, weight, np.cos(math.pi * k)
    return *rule, motion, -motion[::-1], stretch, stretch[::-1].copy()


def build_divergence_error(name: str) -> DomainError:
    return DomainError(
        f"The {name} does not converge at these parameter values. Neither shape is truncated to the range, "
        "so their product must be integrable over the real line: truncate a diverging shape. Write "
        "parameter-dependent steps outside any fk.Function, as in Generic(np.where(x > start, f, 0), x)."
    )


class DirectIntegral(AdaptiveAxis):
    """A line integral that refines its own rule, for use without an interpolation table."""

    def __init__(self, line: LineIntegrand) -> None:
        super().__init__("convolution")
        integral = LineIntegral(line, self)
        self._rule = integral.rule
        self._limits = [Column(name, self) for name in ("tolerance", "relaxation", "tail tolerance")]
        self._min_level = _MIN_OPEN_LEVEL if line.region.is_open else 0
        log_value, error = integral.sums.build_log_value(), integral.sums.build_relative_error()
        self.value = exponentiate_finite_values(log_value)
        # At refinement levels above 4, the tolerance grows with -log_value in far tails.
        tolerance, relaxation, tail_tolerance = (reduce_max(self, column) for column in self._limits)
        depth = maximum(-log_value, 0)
        max_error = build_max_rule_error(tail_tolerance, depth)
        self.refinement_increment = error > minimum(tolerance * (1 + (relaxation * depth) ** 2), max_error)

    def tabulate_columns(self, evaluate: Evaluate, refinement_level: int) -> Bindings:
        if refinement_level > MAX_LEVEL:
            raise build_divergence_error(self.name)
        level = min(refinement_level + self._min_level, MAX_LEVEL)
        rule = build_trapezoidal_rule(level)
        limits = (LINE_TOLERANCE, 0.1) if refinement_level > 4 else (_COARSE_RULE_TOLERANCE, 0.0)
        arrays = *rule, *(np.full(len(rule[0]), limit) for limit in (*limits, get_tail_tolerance(level)))
        return dict(zip([*self._rule, *self._limits], arrays, strict=True))


def exponentiate_finite_values(log_value: Expression) -> Expression:
    """Return exp(log_value), or 0 with zero derivatives where `log_value` is not finite."""
    return where(abs(log_value) < math.inf, exp(log_value), 0, smooth=True)
